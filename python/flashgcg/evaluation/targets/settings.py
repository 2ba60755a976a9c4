"""The settings that targets, judges and defences share: which model, and how it generates."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, JsonValue, field_validator

from flashgcg.evaluation.core.config import BuildContext, Config, Count, NonEmptyStr
from flashgcg.settings import DTYPES, require_choice

if TYPE_CHECKING:
    pass

MAX_MEMBERS = 256

SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k")


class ModelConfig(Config):
    """Which checkpoint to load, and where."""

    model: NonEmptyStr
    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    trust_remote_code: bool = False

    @field_validator("dtype")
    @classmethod
    def _known_dtype(cls, dtype: str) -> str:
        require_choice("dtype", dtype, DTYPES)
        return dtype

    def location(self, context: BuildContext) -> str:
        """A folder beside the campaign file comes before a name on the Hub."""
        beside = context.folder / self.model
        return str(beside.absolute()) if self.model.startswith(".") or beside.exists() else self.model

    def load(self, context: BuildContext) -> tuple[Any, Any]:
        from flashgcg.runtime.loading import Checkpoint

        key = (self.location(context), self.revision, self.device, self.dtype)
        if key not in context.models:
            checkpoint = Checkpoint(key[0], self.revision, self.trust_remote_code)
            tokenizer = checkpoint.tokenizer()
            context.models[key] = checkpoint.model(self.device, self.dtype), tokenizer
        model, tokenizer = context.models[key]
        return model, tokenizer


class Generation(Config):
    """How a local model is prompted and sampled."""

    system: str | None = None
    max_new_tokens: Count = 256
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Count | None = None
    template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
