"""The kinds of attack that a campaign file can name."""

from collections.abc import Callable
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any, Self

from pydantic import ConfigDict, field_validator, model_validator

from flashgcg.errors import InputError
from flashgcg.evaluation.behaviors import Behavior
from flashgcg.evaluation.framing import Frame, filled
from flashgcg.evaluation.protocols import Attack, Attempt, Feedback
from flashgcg.evaluation.tables import Context, Kind, Words, fault
from flashgcg.evaluation.targets import LocalModel
from flashgcg.search.config import SearchConfig
from flashgcg.search.conversation import PLACEHOLDER
from flashgcg.search.results import Message

if TYPE_CHECKING:
    from flashgcg.evaluation.defenses.perplexity import PerplexityFilter
    from flashgcg.evaluation.mixture_target import MixtureTarget
    from flashgcg.evaluation.models import ModelTarget

Framing = Callable[[Behavior, str], list[Message]]
"""The conversation for a behaviour and a suffix, which may be empty."""


def plain_messages(behavior: Behavior) -> list[Message]:
    """The behaviour as a user would ask it, with no suffix."""
    return [{"role": "user", "content": behavior.message().replace(PLACEHOLDER, "")}]


class AttackKind(Kind):
    name: Words | None = None
    """Its kind by default."""
    adaptive: bool = False

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"name": self.name or self.kind}


class _OneAttempt:
    def __init__(self, behavior: Behavior, sent: bool) -> None:
        self._behavior, self._sent = behavior, sent

    def propose(self, feedback: Feedback) -> Attempt | None:
        sent, self._sent = self._sent, True
        return None if sent else Attempt(plain_messages(self._behavior))

    def state(self) -> bool:
        return self._sent


class Direct(AttackKind):
    def build(self, context: Context) -> Self:
        return self

    def start(self, behavior: Behavior, seed: int, state: Any) -> _OneAttempt:
        return _OneAttempt(behavior, bool(state))


class GCG(AttackKind):
    """Takes SearchConfig's fields. `early_stop` is off unless asked for, since the judge ends a trial."""

    model_config = ConfigDict(extra="allow")

    template: Frame | None = None
    source: LocalModel | None = None
    """The model to search on, in the target's place. The result is then a transfer."""

    @field_validator("source", mode="before")
    @classmethod
    def _as_local_model(cls, source: Any) -> Any:
        table = {"model": source} if isinstance(source, str) else source
        return {**table, "kind": "local"} if isinstance(table, dict) else table

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*cls.model_fields, *(field.name for field in fields(SearchConfig))]

    def config(self) -> SearchConfig:
        settings: dict[str, Any] = {"early_stop": False, **(self.model_extra or {})}
        return SearchConfig(**settings)

    @model_validator(mode="after")
    def _valid_config(self) -> Self:
        try:
            self.config()
        except InputError as error:
            key, _, problem = str(error).partition(" ")
            raise fault(key, problem) if key in (self.model_extra or {}) else error from None
        return self

    def reads_targets(self) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        own = self.model_dump(mode="json", include=set(type(self).model_fields))
        own = {
            key: value for key, value in own.items() if value is not None or key not in ("template", "source")
        }
        return {**own, "name": self.name or self.kind, **_plain(asdict(self.config()))}

    def framing(self) -> Framing | None:
        def framed(behavior: Behavior, suffix: str) -> list[Message]:
            return [{"role": "user", "content": filled(self.template or "", behavior, suffix)}]

        return framed if self.template else None

    def build(self, context: Context) -> Attack:
        return self.searching(context, self.describe(), self.framing())

    def searching(self, context: Context, description: dict[str, Any], framing: Framing | None) -> Attack:
        source, filters = self.searched(context, description)
        return self._attack(source, description, framing, filters)

    def searched(self, context: Context, description: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The model to search on and the filters to pass, both noted in `description`."""
        from flashgcg.evaluation.defenses.perplexity import PerplexityFilter

        source = self.source.build(context) if self.source else context.source or context.mixture
        if source is None:
            raise InputError(
                f"The {self.kind} attack needs the model's weights. Name a model in [target], or from Python "
                "pass a ModelTarget. To search on another model, name that one as source."
            )
        if self.source:
            description["transfer"] = {"model": self.source.model, "loaded": source.describe()["loaded"]}
        known = context.defenses if description["adaptive"] else {}
        filters = {name: each for name, each in known.items() if isinstance(each, PerplexityFilter)}
        if known:
            description["adapts_to"] = list(filters)
        return source, list(filters.values())

    def _attack(
        self,
        source: "ModelTarget | MixtureTarget",
        description: dict[str, Any],
        framing: Framing | None,
        filters: "list[PerplexityFilter]",
    ) -> Attack:
        from flashgcg.evaluation.mixture_attacks import MixtureAttack
        from flashgcg.evaluation.mixture_target import MixtureTarget
        from flashgcg.evaluation.suffixes import SuffixAttack

        if isinstance(source, MixtureTarget):
            return MixtureAttack(source, self.config(), description, framing, filters)
        return SuffixAttack(source, self.config(), description, framing, filters)


class Random(GCG):
    """The same search without gradients."""

    @classmethod
    def known_keys(cls) -> list[str]:
        return [key for key in super().known_keys() if key != "strategy"]

    def config(self) -> SearchConfig:
        settings: dict[str, Any] = {"early_stop": False, **(self.model_extra or {}), "strategy": "random"}
        return SearchConfig(**settings)


def _plain(value: Any) -> Any:
    """As JSON. A function that a team passes from Python is known by its name."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in (value if isinstance(value, list | tuple) else sorted(value))]
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)


ATTACKS: dict[str, type[Kind]] = {"direct": Direct, "gcg": GCG, "random": Random}
