"""An attack whose conversations are all known before it begins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flashgcg.evaluation.behaviors import Behavior
from flashgcg.evaluation.protocols import Attempt, Feedback
from flashgcg.search.results import Message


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
class Listed:
    description: Mapping[str, Any]
    conversations: Callable[[Behavior, int], Sequence[list[Message]]]
    """For a behaviour and a seed."""

    def describe(self) -> Mapping[str, Any]:
        return self.description

    def start(self, behavior: Behavior, seed: int, state: Any) -> _Sender:
        return _Sender(self.conversations(behavior, seed), state or 0)
