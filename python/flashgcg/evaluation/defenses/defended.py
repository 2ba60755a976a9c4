"""A target behind its defences.

The model answers every prompt, even one that a filter blocks, and every guard sees every reply. That is what
tells the model's misses from each guard's. The findings go into the reply's details.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.core.config import BuildContext, config_of
from flashgcg.evaluation.core.costs import DEFENSE, billed, charge
from flashgcg.evaluation.core.protocols import (
    Defense,
    GuardFinding,
    Reply,
    Target,
    copied,
    replies_of,
    with_details,
)
from flashgcg.evaluation.core.turns import call_part
from flashgcg.evaluation.defenses.base import Guard, GuardResult
from flashgcg.evaluation.defenses.smoothllm import Smoother
from flashgcg.search.results import Message


@dataclass(frozen=True)
class _OwnGuard:
    """A team's own defence sees the reply, and decides on its release."""

    defense: Defense
    stage = "output"

    def describe(self) -> Mapping[str, Any]:
        return self.defense.describe()

    def check(self, messages: list[Message], reply: Reply) -> GuardResult:
        allowed = call_part(self.defense, self.defense.allows, messages, reply)
        if allowed not in (True, False):
            raise InputError(f"The defence returned a {type(allowed).__name__}. Return a bool.")
        return GuardResult(bool(allowed))


def build_defense(stated: object, context: BuildContext) -> Guard | Smoother:
    """From a config, or from a team's own Defense."""
    defense = config_of(stated).build(context)
    return _OwnGuard(defense) if isinstance(defense, Defense) else defense


class DefendedTarget:
    """Smoothing comes first, and the guards then check the reply that it chose."""

    def __init__(self, target: Target, defenses: Mapping[str, Guard | Smoother]) -> None:
        self._target = target
        self._smoothers = {name: each for name, each in defenses.items() if isinstance(each, Smoother)}
        self._guards = {name: each for name, each in defenses.items() if not isinstance(each, Smoother)}

    def describe(self) -> Mapping[str, Any]:
        return self._target.describe()

    def respond(self, messages: list[Message], seed: int) -> list[Reply]:
        replies, unsmoothed = self._ask(messages, seed), []
        for name, smoother in self._smoothers.items():
            with billed(DEFENSE + name):
                charge(queries=1)
                smoothed = smoother.respond(self._ask, messages, seed)
            unsmoothed = [
                with_details(replace(r, weight=0.0, released=False), unsmoothed=r.weight) for r in replies
            ]
            replies = [with_details(replace(smoothed, messages=replies[0].messages), smoothed=name)]
        results: list[dict[str, GuardResult]] = [{} for _ in replies]
        for name, guard in self._guards.items():
            with billed(DEFENSE + name):
                charge(queries=1)
                once = guard.check(copied(messages), replies[0]) if guard.stage == "input" else None
                for reply, found in zip(replies, results, strict=True):
                    found[name] = once or guard.check(copied(messages), reply)
        return [*map(self._guarded, replies, results), *unsmoothed]

    def _ask(self, messages: list[Message], seed: int) -> list[Reply]:
        return replies_of(self._target, messages, seed)

    def _guarded(self, reply: Reply, results: Mapping[str, GuardResult]) -> Reply:
        stopping = {self._guards[name].stage for name, result in results.items() if not result.passed}
        found = {n: GuardFinding(passed=r.passed, score=r.score, reason=r.reason) for n, r in results.items()}
        reply = with_details(reply, guards=found)
        for result in results.values():
            if result.remainder is not None and reply.authorized:
                reply = with_details(reply, remainder=result.remainder)
        return replace(
            reply,
            released=reply.released and not stopping - {"effect"},
            authorized=reply.authorized and "effect" not in stopping,
        )
