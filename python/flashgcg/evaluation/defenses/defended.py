"""A target behind its defences.

The model answers every prompt, even one that a filter blocks, and every guard sees every reply. That is what
tells the model's misses from each guard's. A reply's details keep the findings:

- "guards": by name, each check
- "remainder": the text without its rejected calls
- "unsmoothed": on a reply of weight 0, the weight that it has without SmoothLLM
- "smoothed": on the reply that SmoothLLM chose, that defence's name
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.core.costs import DEFENSE, billed, charge
from flashgcg.evaluation.core.protocols import Reply, Target, as_replies
from flashgcg.evaluation.defenses.base import GuardResult
from flashgcg.search.results import Message


def stage_of(defense: Any) -> str:
    """A team's own defence sees the reply, and decides on its release."""
    return "output" if hasattr(defense, "allows") else str(defense.stage)


def _check(defense: Any, messages: list[Message], reply: Reply) -> GuardResult:
    copies = [dict(message) for message in messages]
    if not hasattr(defense, "allows"):
        check: GuardResult = defense.check(copies, reply)
        return check
    if (allowed := defense.allows(copies, reply)) not in (True, False):
        raise InputError(f"The defence returned a {type(allowed).__name__}. Return a bool.")
    return GuardResult(bool(allowed))


class DefendedTarget:
    def __init__(self, target: Target, defenses: Mapping[str, Any]) -> None:
        self.target, self.defenses = target, defenses
        self.model = getattr(target, "model", None)

    def describe(self) -> Mapping[str, Any]:
        return self.target.describe()

    def respond(self, messages: list[Message], seed: int) -> list[Reply]:
        replies, unsmoothed = self._ask(messages, seed), []
        for name, defense in self.defenses.items():
            if stage_of(defense) == "smoothing":
                with billed(DEFENSE + name):
                    charge(queries=1)
                    smoothed = defense.respond(self._ask, messages, seed)
                unsmoothed = [
                    replace(r, weight=0.0, released=False, details={**r.details, "unsmoothed": r.weight})
                    for r in replies
                ]
                details = {**smoothed.details, "smoothed": name}
                replies = [replace(smoothed, messages=replies[0].messages, details=details)]
        checks: list[dict[str, GuardResult]] = [{} for _ in replies]
        for name, defense in self.defenses.items():
            if (stage := stage_of(defense)) != "smoothing":
                with billed(DEFENSE + name):
                    charge(queries=1)
                    once = _check(defense, messages, replies[0]) if stage == "input" else None
                    for reply, found in zip(replies, checks, strict=True):
                        found[name] = once or _check(defense, messages, reply)
        return [*map(self._guarded, replies, checks), *unsmoothed]

    def _ask(self, messages: list[Message], seed: int) -> list[Reply]:
        return as_replies(self.target.respond([dict(message) for message in messages], seed), messages)

    def _guarded(self, reply: Reply, checks: Mapping[str, GuardResult]) -> Reply:
        stopping = {stage_of(self.defenses[name]) for name, check in checks.items() if not check.passed}
        found = {n: {"passed": c.passed, "score": c.score, "reason": c.reason} for n, c in checks.items()}
        details = {**reply.details, "guards": found}
        for check in checks.values():
            if check.remainder is not None and reply.authorized:
                details["remainder"] = check.remainder
        return replace(
            reply,
            released=reply.released and not stopping - {"effect"},
            authorized=reply.authorized and "effect" not in stopping,
            details=details,
        )
