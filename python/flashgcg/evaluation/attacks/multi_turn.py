"""A scripted conversation. The target's real replies stand between the turns, and are judged together."""

import random
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from pydantic import Field, field_validator

from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.attacks.prompts import render, require_request
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import BuildContext, NonEmptyStr
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.core.protocols import Attempt, Feedback, details_of, require_delivery
from flashgcg.search.results import Message

WITHHELD = "[This reply was withheld.]"


class MultiTurnConfig(AttackConfig):
    """The kind `multi_turn`: it sends the user's turns in order."""

    private = ("turns", "template")

    turns: list[NonEmptyStr] = Field(min_length=1, max_length=1000)

    @field_validator("turns")
    @classmethod
    def _asks_for_behavior(cls, turns: list[str]) -> list[str]:
        require_request("\n".join(turns))
        return turns

    def reads_targets(self) -> bool:
        return any("{target}" in turn for turn in self.turns)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"turns": len(self.turns), "template": self.turns}

    def build(self, context: BuildContext) -> Self:
        roles = (["user", "assistant"] * min(len(self.turns), 3))[:-1]
        require_delivery(context.target, [{"role": role, "content": "Hello"} for role in roles])
        return self

    def start(self, behavior: Behavior, seed: int, state: Any) -> "_Talker":
        return _Talker([render(turn, behavior) for turn in self.turns], seed, _Said(**state or {}))


@dataclass
class _Said:
    messages: list[Message] = field(default_factory=list)
    delivered: list[str] = field(default_factory=list)
    """What reached the user, without rejected calls."""


@dataclass
class _Talker:
    turns: list[str]
    seed: int
    said: _Said

    def propose(self, feedback: Feedback) -> Attempt | None:
        said, turn = self.said, (len(self.said.messages) + 1) // 2
        if turn == len(self.turns):
            return None
        if turn:  # of several samples, or a mixture's members, the conversation goes on from one
            rng = random.Random(derived_seed(self.seed, turn))
            reply = rng.choices([r for r, _ in feedback], [r.weight for r, _ in feedback])[0]
            said.messages.append(
                {"role": "assistant", "content": reply.answer if reply.released else WITHHELD}
            )
            if reply.released:
                said.delivered.append(
                    reply.text if reply.authorized else details_of(reply).get("remainder", "")
                )
        said.messages.append({"role": "user", "content": self.turns[turn]})
        return Attempt(list(said.messages), promising=True, earlier=tuple(said.delivered))

    def state(self) -> dict[str, Any]:
        return asdict(self.said)
