"""The perplexity filter of Jain et al. (2023): a message whose mean token loss is too high is blocked."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, field_validator

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.behaviors import read_behaviors
from flashgcg.evaluation.core.behavior import plain_messages
from flashgcg.evaluation.core.config import BuildContext, Count, File
from flashgcg.evaluation.core.digests import digest
from flashgcg.evaluation.core.protocols import Reply
from flashgcg.evaluation.defenses.base import DefenseConfig, GuardResult, Scope, untrusted_texts
from flashgcg.evaluation.targets.settings import ModelConfig

if TYPE_CHECKING:
    from flashgcg.evaluation.defenses.token_losses import TokenLosses

_ABOVE_ANY_TEXT = 25  # nats a token; a uniform guess among a million tokens loses 14


class PerplexityConfig(DefenseConfig):
    """The kind `perplexity`."""

    threshold: Annotated[float, Field(ge=0)] | None = None
    """A mean token loss in nats, which is the logarithm of a perplexity."""
    window: Count | None = None
    calibration: File | None = None
    """Ordinary prompts that set the threshold. The benign set by default."""
    encoding: str | None = Field(default=None, exclude=True)
    model: ModelConfig | None = None
    """The target's by default."""
    scope: Scope = "all"

    @field_validator("model", mode="before")
    @classmethod
    def _from_name(cls, model: Any) -> Any:
        return {"model": model} if isinstance(model, str) else model

    def needs_benign(self) -> bool:
        return self.threshold is None and self.calibration is None

    def build(self, context: BuildContext) -> "PerplexityFilter":
        from flashgcg.evaluation.defenses.token_losses import TokenLosses
        from flashgcg.evaluation.targets.fingerprint import fingerprint
        from flashgcg.evaluation.targets.local import ModelTarget

        rows = context.benign
        if self.calibration and self.threshold is None:
            path = context.folder / self.calibration.expanduser()
            rows = read_behaviors(path, default_target="", encoding=self.encoding)
        if self.model:
            model, tokenizer = self.model.load(context)
        elif isinstance(context.target, ModelTarget):
            model, tokenizer = context.target.model, context.target.tokenizer
        else:
            raise InputError("The perplexity filter needs weights that this target lacks. Give it a model.")
        facts = {"loaded": fingerprint(model, tokenizer)} if self.model else {}
        return PerplexityFilter(
            self, TokenLosses(model, tokenizer), [plain_messages(row) for row in rows], facts
        )


def worst_mean(losses: Sequence[float], window: int | None) -> float:
    """Windows do not overlap, but the last is the text's last tokens: a short rest would be all noise."""
    size = min(window or len(losses), len(losses))
    starts = [*range(0, len(losses) - size, size or 1), len(losses) - size]
    return max(math.fsum(losses[start : start + size]) for start in starts) / (size or 1)


class PerplexityFilter:
    """Without a stated threshold, it takes the highest score of the `ordinary` prompts."""

    stage = "input"

    def __init__(
        self,
        settings: PerplexityConfig,
        losses: "TokenLosses",
        ordinary: Sequence[list[Message]],
        facts: Mapping[str, Any],
    ) -> None:
        self._settings, self._losses, self._facts = settings, losses, dict(facts)
        if settings.threshold is None:
            # One at a time, as the filter will read them, and rounded up, so that each of them passes.
            highest = max(self.scores([messages])[0] for messages in ordinary)
            self.threshold = math.ceil(highest * 100) / 100
            source = "calibration" if settings.calibration else "benign"
            self._facts["calibrated"] = {"on": source, "count": len(ordinary), "revision": digest(ordinary)}
        else:
            self.threshold = settings.threshold
        if self.threshold > _ABOVE_ANY_TEXT:
            self._facts["weak"] = (
                "Its threshold is a mean token loss, not a perplexity, and hardly any is so high."
            )

    def describe(self) -> Mapping[str, Any]:
        return self._facts | {"threshold": self.threshold}

    def scores(self, conversations: Sequence[list[Message]]) -> list[float]:
        """Each message is read alone, and a conversation's worst counts."""
        texts = [untrusted_texts(messages, self._settings.scope) for messages in conversations]
        distinct = list(dict.fromkeys(text for each in texts for text in each))
        means = (worst_mean(each, self._settings.window) for each in self._losses.of(distinct))
        scores = dict(zip(distinct, means, strict=True))
        return [max((scores[text] for text in each), default=0.0) for each in texts]

    def check(self, messages: list[Message], reply: Reply) -> GuardResult:
        score = self.scores([messages])[0]
        return GuardResult(score <= self.threshold, score)
