"""The configs of the targets with weights: one model, and a mixture. Reading them loads no torch."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from flashgcg.evaluation.core.config import BuildContext, Config, NonEmptyStr, PartConfig, key_error
from flashgcg.evaluation.targets.settings import MAX_MEMBERS, SAMPLING, Generation, ModelConfig
from flashgcg.settings import DTYPES, require_choice

if TYPE_CHECKING:
    from flashgcg.evaluation.targets.local import ModelTarget
    from flashgcg.evaluation.targets.mixture import MixtureTarget


_OF_ONE_MODEL = ("revision", "trust_remote_code")


class LocalModelConfig(Generation, ModelConfig, PartConfig):
    """The kind `local`: a transformers model."""

    def build(self, context: BuildContext) -> "ModelTarget":
        from flashgcg.evaluation.targets.local import ModelTarget

        settings = {name: getattr(self, name) for name in Generation.model_fields}
        return ModelTarget(*self.load(context), **settings).dated(context.began)


class _Choices(Config):
    """What members may differ in. None leaves it to [target], or to the default."""

    model: NonEmptyStr | None = None
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    trust_remote_code: bool | None = None
    system: str | None = None

    @field_validator("dtype")
    @classmethod
    def _known_dtype(cls, dtype: str | None) -> str | None:
        if dtype is not None:
            require_choice("dtype", dtype, DTYPES)
        return dtype


class MemberConfig(_Choices):
    """One of a mixture's [[target.members]]."""

    name: NonEmptyStr | None = None
    """Its number by default."""
    weight: Annotated[float, Field(ge=0)] | None = None
    template_kwargs: dict[str, JsonValue] | None = None
    reasoning: Literal["shown", "hidden"] | None = None
    response_template: dict[str, JsonValue] | None = None

    @model_validator(mode="before")
    @classmethod
    def _leaves_sampling_alone(cls, table: Any) -> Any:
        for key in SAMPLING if isinstance(table, dict) else ():
            if key in table:
                raise key_error(key, "is the same for every member. Set it under [target].")
        return table


class MixtureConfig(Generation, _Choices, PartConfig):
    """The kind `mixture`: one of several local models answers each query."""

    members: list[MemberConfig] = Field(min_length=1, max_length=MAX_MEMBERS)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        weights = [member.weight for member in self.members]
        for name, member in zip(self._names(), self.members, strict=True):
            if not (member.model or self.model):
                raise key_error("members", f"has no model for {name!r}. Name one there, or under [target].")
            if member.weight is None and set(weights) != {None}:
                raise key_error("members", f"has no weight for {name!r}. Give every member one, or none.")
        if set(weights) == {0}:
            raise key_error("members", "all weigh 0. Give at least one a weight above 0.")
        ((name, count),) = Counter(self._names()).most_common(1)
        if count > 1:
            raise key_error("members", f"has two named {name!r}. Give each its own name.")
        return self

    def describe(self) -> dict[str, Any]:
        """The loaded target describes each member in full."""
        return {"kind": self.kind}

    def build(self, context: BuildContext) -> "MixtureTarget":
        from flashgcg.evaluation.targets.mixture import MixtureTarget

        tables = dict(zip(self._names(), map(self._completed, self.members), strict=True))
        mixture = MixtureTarget(
            {name: table.build(context) for name, table in tables.items()},
            [1 if member.weight is None else member.weight for member in self.members],
        )
        choice = set(ModelConfig.model_fields)
        return mixture.noting({name: table.model_dump(include=choice) for name, table in tables.items()})

    def _names(self) -> list[str]:
        return [member.name or str(number) for number, member in enumerate(self.members, 1)]

    def _completed(self, member: MemberConfig) -> LocalModelConfig:
        """Trust in one model's code, or its revision, does not pass to another model."""
        is_another = self.model is not None and member.model not in (None, self.model)
        withheld = {"kind", "members", *(_OF_ONE_MODEL if is_another else ())}
        shared = {key: value for key, value in self if key not in withheld and value is not None}
        own = {key: value for key, value in member if key not in ("name", "weight") and value is not None}
        return LocalModelConfig(kind="local", **shared | own)
