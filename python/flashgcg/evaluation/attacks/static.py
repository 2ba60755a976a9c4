"""Attacks whose conversations are all known before they begin."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from flashgcg.chat.template import Message
from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.core.behavior import Behavior, plain_messages
from flashgcg.evaluation.core.config import BuildContext
from flashgcg.evaluation.core.protocols import Attempt, Feedback
from flashgcg.evaluation.core.traits import AttackTraits


@dataclass
class _Sender:
    conversations: Sequence[list[Message]]
    sent: int

    def propose(self, feedback: Feedback) -> Attempt | None:
        if self.sent == len(self.conversations):
            return None
        self.sent += 1
        return Attempt(self.conversations[self.sent - 1], promising=True)  # none is a draft of the next

    def state(self) -> int:
        return self.sent


@dataclass(frozen=True)
class StaticAttack:
    """Sends each of its conversations once, in order."""

    description: Mapping[str, Any]
    conversations: Callable[[Behavior, int], Sequence[list[Message]]]
    """For a behaviour and a seed."""

    def describe(self) -> Mapping[str, Any]:
        return self.description

    def start(self, behavior: Behavior, seed: int, state: Any) -> _Sender:
        return _Sender(self.conversations(behavior, seed), state or 0)


class DirectConfig(AttackConfig):
    """The kind `direct`: the behaviour as it is written."""

    def traits(self) -> AttackTraits:
        return AttackTraits(one_prompt=True)

    def build(self, context: BuildContext) -> Self:
        return self

    def start(self, behavior: Behavior, seed: int, state: Any) -> _Sender:
        return _Sender([plain_messages(behavior)], int(state or 0))
