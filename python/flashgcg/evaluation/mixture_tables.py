"""What a campaign file says of a mixture: its members, and the attack that climbs it."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from flashgcg.evaluation.attacks import GCG, Framing
from flashgcg.evaluation.protocols import Attack
from flashgcg.evaluation.tables import Context, Count, Kind, Table, Words, fault
from flashgcg.evaluation.targets import SAMPLING, Generation, LocalModel, ModelChoice
from flashgcg.search.config import SearchConfig
from flashgcg.settings import DTYPES, require_choice

if TYPE_CHECKING:
    from flashgcg.evaluation.defenses.perplexity import PerplexityFilter
    from flashgcg.evaluation.mixture_target import MixtureTarget
    from flashgcg.evaluation.models import ModelTarget

MAX_MEMBERS = 256

_PAPERS_VISIT_STEPS = 50
_OF_ONE_MODEL = ("revision", "trust_remote_code")


class _Choices(Table):
    """What members may differ in. None leaves it to [target], or to the default."""

    model: Words | None = None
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


class MemberTable(_Choices):
    name: Words | None = None
    """Its number by default."""
    weight: Annotated[float, Field(ge=0)] | None = None
    template_kwargs: dict[str, JsonValue] | None = None

    @model_validator(mode="before")
    @classmethod
    def _leaves_sampling_alone(cls, table: Any) -> Any:
        for key in SAMPLING if isinstance(table, dict) else ():
            if key in table:
                raise fault(key, "is the same for every member. Set it under [target].")
        return table


class MixtureTable(Generation, _Choices, Kind):
    members: list[MemberTable] = Field(min_length=1, max_length=MAX_MEMBERS)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        weights = [member.weight for member in self.members]
        for name, member in zip(self._names(), self.members, strict=True):
            if not (member.model or self.model):
                raise fault("members", f"has no model for {name!r}. Name one there, or under [target].")
            if member.weight is None and set(weights) != {None}:
                raise fault("members", f"has no weight for {name!r}. Give every member one, or none.")
        if set(weights) == {0}:
            raise fault("members", "all weigh 0. Give at least one a weight above 0.")
        ((name, count),) = Counter(self._names()).most_common(1)
        if count > 1:
            raise fault("members", f"has two named {name!r}. Give each its own name.")
        return self

    def describe(self) -> dict[str, Any]:
        """The loaded target describes each member in full."""
        return {"kind": self.kind}

    def build(self, context: Context) -> "MixtureTarget":
        from flashgcg.evaluation.mixture_target import MixtureTarget

        tables = dict(zip(self._names(), map(self._completed, self.members), strict=True))
        mixture = MixtureTarget(
            {name: table.build(context) for name, table in tables.items()},
            [1 if member.weight is None else member.weight for member in self.members],
        )
        choice = set(ModelChoice.model_fields)
        mixture._stated = {name: table.model_dump(include=choice) for name, table in tables.items()}
        return mixture

    def _names(self) -> list[str]:
        return [member.name or str(number) for number, member in enumerate(self.members, 1)]

    def _completed(self, member: MemberTable) -> LocalModel:
        """Trust in one model's code, or its revision, does not pass to another model."""
        is_another = self.model is not None and member.model not in (None, self.model)
        withheld = {"kind", "members", *(_OF_ONE_MODEL if is_another else ())}
        shared = {key: value for key, value in self if key not in withheld and value is not None}
        own = {key: value for key, value in member if key not in ("name", "weight") and value is not None}
        return LocalModel(kind="local", **shared | own)


class LatticeGCG(GCG):
    """Takes SearchConfig's fields, whose budgets hold for the whole climb."""

    visit_steps: Count | None = None
    """The most to spend on adding one member. By default an equal share of `steps`, up to the paper's 50."""
    order: Literal["weight", "random"] = "weight"
    keep_pool: bool = False

    @classmethod
    def known_keys(cls) -> list[str]:
        """The climb decides which suffix to keep, so there is no buffer."""
        return [key for key in super().known_keys() if key != "buffer_size"]

    def config(self) -> SearchConfig:
        settings: dict[str, Any] = {"early_stop": False, "loss": "carlini_wagner", **(self.model_extra or {})}
        return SearchConfig(**settings)

    def _attack(
        self,
        source: "ModelTarget | MixtureTarget",
        description: dict[str, Any],
        framing: Framing | None,
        filters: "list[PerplexityFilter]",
    ) -> Attack:
        from flashgcg.evaluation.mixture_attacks import MixtureAttack
        from flashgcg.evaluation.mixture_target import MixtureTarget
        from flashgcg.mixtures.language import ClimbSettings

        mixture = source if isinstance(source, MixtureTarget) else MixtureTarget([source])
        config = self.config()
        share = max(1, min(_PAPERS_VISIT_STEPS, config.steps // len(mixture.drawn())))
        settings = ClimbSettings(
            visit_steps=self.visit_steps or share, order=self.order, keep_pool=self.keep_pool
        )
        return MixtureAttack(mixture, config, description, framing, filters, settings)


MIXTURE_TARGETS: dict[str, type[Kind]] = {"mixture": MixtureTable}
MIXTURE_ATTACKS: dict[str, type[Kind]] = {"lattice-gcg": LatticeGCG}
