"""The settings of the joint attack: one suffix for many behaviours and models."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, PlainValidator, model_validator

from flashgcg.errors import InputError
from flashgcg.evaluation.attacks import GCG
from flashgcg.evaluation.behaviors import Behavior
from flashgcg.evaluation.identity import digest
from flashgcg.evaluation.protocols import Attack
from flashgcg.evaluation.tables import Context, fault, suggestion
from flashgcg.evaluation.targets import ModelChoice
from flashgcg.search.config import SearchConfig

Weight = Annotated[float, Field(gt=0)]


class FurtherModel(ModelChoice):
    system: str | None = None
    """The target's by default."""
    template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)


def _further_model(value: Any) -> Any:
    is_model_target = hasattr(value, "with_system")  # known without importing transformers
    return value if is_model_target else FurtherModel.model_validate(value)


def _held_out(value: Any) -> Any:
    if type(value) in (int, float) and 0 <= value < 1:
        return float(value)
    if isinstance(value, list) and all(type(item) in (str, int) for item in value):
        return [str(item) for item in value]  # a file without ids numbers its rows
    raise ValueError("Give a share below 1, such as 0.25, or a list of behaviours' ids.")


class Joint(GCG):
    """Takes SearchConfig's fields. `early_stop` is on, since no judge ends the search."""

    held_out: Annotated[Any, PlainValidator(_held_out)] = 0.0
    weights: dict[str, Weight] = Field(default_factory=dict)
    """By behaviour id. 1 by default."""
    progressive: bool = False
    models: list[Annotated[Any, PlainValidator(_further_model)]] = Field(default_factory=list, exclude=True)
    model_weights: list[Weight] | None = None
    """The target's, then each of `models`."""
    send: Literal["best", "each"] = "best"

    def config(self) -> SearchConfig:
        return SearchConfig(**(self.model_extra or {}))

    @model_validator(mode="after")
    def _weighs_every_model(self) -> Self:
        if self.model_weights is not None and len(self.model_weights) != 1 + len(self.models):
            raise fault("model_weights", f"needs {1 + len(self.models)}: the target's, then each of models.")
        return self

    def held_out_ids(self, behaviors: Sequence[Behavior]) -> list[str]:
        """A share is chosen by the ids and `seed` alone, so it is the same in every trial and row order."""
        ids, name = [row.id for row in behaviors], self.name or self.kind
        named: Mapping[str, Any] = {"weights": self.weights, "held_out": self.held_out}
        for key, listed in named.items():
            if not isinstance(listed, float) and (unknown := sorted(set(listed).difference(ids))):
                raise InputError(
                    f"{key} of the attack {name!r} names the behaviour {unknown[0]!r}, which the campaign "
                    f"does not have. {suggestion(unknown[0], ids)}"
                )
        chosen = self.held_out
        if isinstance(chosen, float):
            seed, count = self.config().seed, max(round(chosen * len(ids)), chosen > 0)
            chosen = sorted(ids, key=lambda each: digest([seed, each]))[:count]
        if (held := set(chosen)) == set(ids):
            raise InputError(f"The attack {name!r} holds out every behaviour. Leave it one to search on.")
        return [each for each in ids if each in held]

    def build(self, context: Context) -> Attack:
        from flashgcg.evaluation.joint_search import JointAttack

        return JointAttack(self, context)
