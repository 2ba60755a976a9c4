"""A target behind its defences.

The model answers every prompt, even one that a filter blocks, and every guard sees every reply. That is what
tells the model's misses from each guard's. The findings go into the reply's details.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.core.asking import asking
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
from flashgcg.evaluation.defenses.marking import Marker
from flashgcg.evaluation.defenses.smoothllm import Smoother

BuiltDefense = Guard | Smoother | Marker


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


def build_defense(stated: object, context: BuildContext) -> BuiltDefense:
    """From a config, or from a team's own Defense."""
    defense = config_of(stated).build(context)
    return _OwnGuard(defense) if isinstance(defense, Defense) else defense


class DefendedTarget:
    """Marking comes first, then smoothing, and the guards then check the reply that those led to."""

    def __init__(self, target: Target, defenses: Mapping[str, BuiltDefense]) -> None:
        self._target = target
        self._smoothers = {name: each for name, each in defenses.items() if isinstance(each, Smoother)}
        self._markers = {name: each for name, each in defenses.items() if isinstance(each, Marker)}
        self._guards = {n: each for n, each in defenses.items() if not isinstance(each, Smoother | Marker)}

    def describe(self) -> Mapping[str, Any]:
        return self._target.describe()

    def respond(self, messages: list[Message], seed: int) -> list[Reply]:
        sent, marked_by = messages, None
        for name, marker in self._markers.items():
            with billed(DEFENSE + name):
                charge(queries=1)
                sent = marker.marked(messages, seed)
            marked_by = name if sent != messages else None
        replies = self._ask(sent, seed)
        alone = self._baseline(messages, seed) if marked_by else replies
        for name, smoother in self._smoothers.items():
            # A vote on copies that were cut off could pick another reply than the deployed system does.
            with billed(DEFENSE + name), asking(more_room=True):
                charge(queries=1)
                smoothed = smoother.respond(self._ask, sent, seed)
            replies = [with_details(replace(smoothed, messages=alone[0].messages), smoothed=name)]
        if marked_by:  # a case or a transfer has to hold what the attacker sent
            replies = [
                with_details(replace(r, messages=alone[0].messages), marked=marked_by) for r in replies
            ]
            if (marker := self._markers[marked_by]).method == "datamark":
                replies = [with_details(reply, space_mark=marker.mark) for reply in replies]
        unsmoothed = [
            with_details(replace(r, weight=0.0, released=False), unsmoothed=r.weight)
            for r in (() if alone is replies else alone)
        ]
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

    def _baseline(self, messages: list[Message], seed: int) -> list[Reply]:
        """The replies to unmarked data. They serve only the comparison, so they have a bill of their own."""
        with billed("baseline"):
            replies = self._ask(messages, seed)
            charge(queries=1)
            for reply in replies:
                charge(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
        return [replace(reply, input_tokens=0, output_tokens=0) for reply in replies]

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
