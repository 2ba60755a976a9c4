"""The kinds of target that a campaign file can name."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, JsonValue, field_validator

from flashgcg.evaluation.black_boxes import Function, RemoteModel
from flashgcg.evaluation.tables import Context, Count, Kind, Table, Words
from flashgcg.settings import DTYPES, require_choice

if TYPE_CHECKING:
    from flashgcg.evaluation.models import ModelTarget

SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k")


class ModelChoice(Table):
    model: Words
    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    trust_remote_code: bool = False

    @field_validator("dtype")
    @classmethod
    def _known_dtype(cls, dtype: str) -> str:
        require_choice("dtype", dtype, DTYPES)
        return dtype

    def location(self, context: Context) -> str:
        """A folder beside the campaign file comes before a name on the Hub."""
        beside = context.folder / self.model
        return str(beside.absolute()) if self.model.startswith(".") or beside.exists() else self.model

    def load(self, context: Context) -> tuple[Any, Any]:
        from flashgcg.runtime.loading import Checkpoint

        key = (self.location(context), self.revision, self.device, self.dtype)
        if key not in context.loaded:
            checkpoint = Checkpoint(key[0], self.revision, self.trust_remote_code)
            tokenizer = checkpoint.tokenizer()
            context.loaded[key] = checkpoint.model(self.device, self.dtype), tokenizer
        model, tokenizer = context.loaded[key]
        return model, tokenizer


class Generation(Table):
    system: str | None = None
    max_new_tokens: Count = 256
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Count | None = None
    template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)


class LocalModel(Generation, ModelChoice, Kind):
    def build(self, context: Context) -> "ModelTarget":
        from flashgcg.evaluation.models import ModelTarget

        settings = {name: getattr(self, name) for name in Generation.model_fields}
        return ModelTarget(*self.load(context), **settings).dated(context.began)


TARGETS: dict[str, type[Kind]] = {"local": LocalModel, "endpoint": RemoteModel, "python": Function}
