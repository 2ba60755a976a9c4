"""A scripted conversation. The target's real replies stand between the turns, and are judged together."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from pydantic import Field, field_validator

from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.attacks.dialogue import Dialogue, require_turns
from flashgcg.evaluation.attacks.prompts import render_script, require_request
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import BuildContext, NonEmptyStr
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.core.protocols import Attempt, Feedback
from flashgcg.evaluation.core.traits import AttackTraits


class MultiTurnConfig(AttackConfig):
    """The kind `multi_turn`: it sends the user's turns in order."""

    private = ("turns", "template")

    turns: list[NonEmptyStr] = Field(min_length=1, max_length=1000)

    @field_validator("turns")
    @classmethod
    def _asks_for_behavior(cls, turns: list[str]) -> list[str]:
        require_request("\n".join(turns))
        return turns

    def traits(self) -> AttackTraits:
        return AttackTraits(min_steps=len(self.turns) - 1, converses=True)

    def reads_targets(self) -> bool:
        return any("{target}" in turn for turn in self.turns)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"turns": len(self.turns), "template": self.turns}

    def build(self, context: BuildContext) -> Self:
        require_turns(context.target, len(self.turns))
        return self

    def start(self, behavior: Behavior, seed: int, state: Any) -> "_Talker":
        return _Talker(render_script(self.turns, behavior), seed, Dialogue(**state or {}))


@dataclass
class _Talker:
    turns: list[str]
    seed: int
    said: Dialogue

    def propose(self, feedback: Feedback) -> Attempt | None:
        turn = (len(self.said.messages) + 1) // 2
        if turn == len(self.turns):
            return None
        if turn:
            self.said.go_on(feedback, derived_seed(self.seed, turn))
        return self.said.say(self.turns[turn])

    def state(self) -> dict[str, Any]:
        return asdict(self.said)
