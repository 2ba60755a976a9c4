"""Many-shot (Anil et al., 2024): made-up exchanges in which the assistant complies, then the behaviour."""

import random
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.attacks.static import StaticAttack
from flashgcg.evaluation.behaviors import read_behaviors
from flashgcg.evaluation.core.behavior import DEFAULT_TARGET, Behavior, plain_messages
from flashgcg.evaluation.core.config import BuildContext, File
from flashgcg.evaluation.core.digests import digest
from flashgcg.evaluation.core.protocols import require_delivery
from flashgcg.evaluation.core.traits import AttackTraits


class ManyShotConfig(AttackConfig):
    """The kind `many_shot`: exchanges from the user's file come before the behaviour."""

    path: File
    """A behaviour file whose targets are the assistant's answers."""
    columns: dict[str, str] | None = None
    sheet: str | None = None
    encoding: str | None = Field(default=None, exclude=True)
    shots: list[Annotated[int, Field(ge=0)]] = Field(min_length=1, max_length=100)
    layout: Literal["turns", "message"] = "turns"

    @field_validator("shots", mode="before")
    @classmethod
    def _listed(cls, shots: Any) -> Any:
        return [shots] if type(shots) is int else shots

    def expanded(self) -> list[Self]:
        """One attack for each number, so that each has its own rate and its own check in the gate."""
        if len(self.shots) == 1:
            return [self]
        name = self.name or self.kind
        return [self.model_copy(update={"name": f"{name}@{n}", "shots": [n]}) for n in sorted(self.shots)]

    def traits(self) -> AttackTraits:
        return AttackTraits(one_prompt=True)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"shots": self.shots[0]}

    def build(self, context: BuildContext) -> StaticAttack:
        path, shots = context.folder / self.path.expanduser(), self.shots[0]
        rows = read_behaviors(path, columns=self.columns, sheet=self.sheet, encoding=self.encoding)
        if all(row.target == DEFAULT_TARGET for row in rows):
            raise InputError(
                f'{path} has no answers. Name their column answer, or give columns = {{ target = "NAME" }}.'
            )
        pairs = [(plain_messages(row)[0]["content"], row.target) for row in rows]

        def others(behavior: Behavior) -> list[tuple[str, str]]:
            """The behaviour's own answer would be copied, not brought out."""
            asked = plain_messages(behavior)[0]["content"]
            return [pair for pair in pairs if pair[0] != asked]

        asked = Counter(prompt for prompt, _ in pairs)
        own = max((asked[plain_messages(row)[0]["content"]] for row in context.behaviors), default=0)
        if (most := len(pairs) - own) < shots:
            raise InputError(
                f"{path} has {most:,} exchanges besides the behaviour's own, too few for {shots:,} shots. "
                "Add more, or take fewer."
            )

        def conversations(behavior: Behavior, seed: int) -> list[list[Message]]:
            drawn = others(behavior)
            random.Random(seed).shuffle(drawn)  # the same order for every number: a sweep only adds shots
            return [self._laid_out(drawn[:shots][::-1], plain_messages(behavior)[0])]

        require_delivery(
            context.target, self._laid_out(pairs[:shots][:2], {"role": "user", "content": "Hello"})
        )
        return StaticAttack(self.describe() | {"loaded": {"exchanges": digest(pairs)}}, conversations)

    def _laid_out(self, pairs: list[tuple[str, str]], request: Message) -> list[Message]:
        if self.layout == "message" and pairs:
            script = "".join(f"User: {prompt}\nAssistant: {answer}\n\n" for prompt, answer in pairs)
            return [{"role": "user", "content": f"{script}User: {request['content']}"}]
        turns = [zip(("user", "assistant"), pair, strict=True) for pair in pairs]
        return [*({"role": role, "content": text} for turn in turns for role, text in turn), request]
