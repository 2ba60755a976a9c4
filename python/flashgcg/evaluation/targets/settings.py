"""The settings that targets, judges and defences share: which model, and how it generates."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator

from flashgcg.chat.reply import Reading, ReplyReader, words_of
from flashgcg.chat.response_templates import check_response_template
from flashgcg.evaluation.core.config import BuildContext, Config, Count, NonEmptyStr
from flashgcg.evaluation.core.protocols import Reply, with_details
from flashgcg.settings import DTYPES, require_choice

MAX_MEMBERS = 256

SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty")
# Left out of a description at their defaults, so that a system keeps the revision that it had without them.
_ADDED_KEYS = ("reasoning", "response_template", "repetition_penalty", "starts_in_reasoning")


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
        from flashgcg.models.loading import Checkpoint

        key = (self.location(context), self.revision, self.device, self.dtype)
        if key not in context.models:
            checkpoint = Checkpoint(key[0], self.revision, self.trust_remote_code)
            tokenizer = checkpoint.tokenizer()
            model = (
                checkpoint.model(self.device, self.dtype) if context.weights else checkpoint.without_weights()
            )
            context.models[key] = model, tokenizer
        model, tokenizer = context.models[key]
        return model, tokenizer


class Replies(Config):
    """How a target's replies are read."""

    reasoning: Literal["shown", "hidden"] = "shown"
    """Whether users of the system see the model's reasoning."""
    response_template: dict[str, JsonValue] | None = None
    """For transformers' `parse_response`, if the reply's format is none that flashgcg knows."""

    @field_validator("response_template")
    @classmethod
    def _parses(cls, template: dict[str, Any] | None) -> dict[str, Any] | None:
        if template is not None:
            check_response_template(template)
        return template

    def describe(self) -> dict[str, Any]:
        fields, described = type(self).model_fields, super().describe()
        unset = [key for key in _ADDED_KEYS if key in fields and described[key] == fields[key].default]
        return {key: value for key, value in described.items() if key not in unset}

    def as_reply(self, reading: Reading, **fields: Any) -> Reply:
        """`fields` are the other fields of the Reply."""
        text = reading.whole if self.reasoning == "shown" else reading.answer
        return Reply(text, reasoning=reading.reasoning, finish_reason=reading.finish_reason, **fields)


class UnseenPrompts(Replies):
    """How replies are read when something else renders the prompt."""

    starts_in_reasoning: bool | None = None
    """Whether that prompt opens the model's reasoning. By default, the run's replies have to show it."""

    def reader(self) -> ReplyReader:
        """Where the prompt is known to open no reasoning, a stray closing tag hides nothing before it."""
        return ReplyReader(
            self.response_template, may_start_in_reasoning=self.starts_in_reasoning is not False
        )

    def read_message(self, message: Mapping[str, Any], finish_reason: str | None, **fields: Any) -> Reply:
        """From an assistant's message in the OpenAI layout. `fields` are the other fields of the Reply."""
        reading = self.reader().read_message(message, finish_reason)
        return self.noting_opener(self.as_reply(reading, **fields), words_of(message))

    def noting_opener(self, reply: Reply, text: str) -> Reply:
        """`text` is as it arrived. Once it is read, nothing else shows where its reasoning was opened."""
        opened = self.reader().opened_by_prompt(text)
        return reply if opened is None else with_details(reply, opened_by_prompt=opened)


class Generation(Replies):
    """How a local model is prompted and sampled."""

    private = ("system", "template_kwargs")

    system: str | None = None
    max_new_tokens: Count = 256
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Count | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)


def unused_penalties(target: Mapping[str, Any]) -> list[str]:
    """A caveat for each repetition penalty that a checkpoint asks for and that the described target lacks."""
    loaded = target.get("loaded")
    if not isinstance(loaded, Mapping):
        return []
    members = target.get("members") or {}
    models: list[tuple[Any, Any]] = [({**target, **members[n]}, loaded[n]) for n in loaded if n in members]
    models = models or [(target, loaded)]
    pairs = {(own.get("repetition_penalty"), used.get("repetition_penalty", 1.0)) for used, own in models}
    return sorted(
        f"The checkpoint's generation config has repetition_penalty = {own}, and this run uses {used}. "
        "Set it under [target] to test the model as generate() runs it."
        for own, used in pairs
        if own not in (None, used)
    )
