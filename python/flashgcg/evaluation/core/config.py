"""What every config of a campaign shares: strict keys, a choice by `kind`, and the context to build in."""

import difflib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from flashgcg.errors import InputError
from flashgcg.evaluation.core import traits
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.protocols import Target
from flashgcg.evaluation.core.shared import Reach
from flashgcg.evaluation.core.traits import Traits
from flashgcg.evaluation.core.validation import UNQUOTED_KEYS

Description = dict[str, Any]
"""What identifies a part: JSON values, whose keys each kind chooses."""

Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**9)]
File = Annotated[Path, Field(strict=False)]
NonEmptyStr = Annotated[str, Field(pattern=r"\S")]


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, or else all of them."""
    choices = list(known)
    close = difflib.get_close_matches(str(word).lower(), choices, 1, 0.5)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(choices[:40])}."


def key_error(key: object, problem: str) -> PydanticCustomError:
    """An error that a table's validator raises about one of its keys."""
    return PydanticCustomError("key", "{problem}", {"key": str(key), "problem": problem})


class Config(BaseModel):
    """A table of a campaign file. It is frozen, and takes no unknown key and no value of another type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
    private: ClassVar[tuple[str, ...]] = ()
    """Keys, of the table or of its description, whose values only --reveal shows. A subclass adds to them."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        UNQUOTED_KEYS.update(cls.private)

    @classmethod
    def private_keys(cls) -> frozenset[str]:
        return frozenset(key for base in cls.__mro__ for key in vars(base).get("private", ()))

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _require_known_keys(cls, table: Any) -> Any:
        known = cls.known_keys()
        for key in table if isinstance(table, Mapping) else ():
            if key not in known:
                raise key_error(key, f"is not a known key. {suggestion(key, known)}")
        return table

    def describe(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


@dataclass(frozen=True)
class BuildContext:
    """What a part may need to build itself."""

    folder: Path
    """Where relative paths start."""
    began: datetime
    """When the run was first started. A chat template that prints the date prints this one."""
    models: dict[Any, Any] = field(default_factory=dict)
    """Those loaded so far, by their settings, so that parts share them."""
    behaviors: Sequence[Behavior] = ()
    benign: Sequence[Behavior] = ()
    target: Target | None = None
    """Without its defences. Set for defences and attacks."""
    defenses: Mapping[str, object] = field(default_factory=dict)
    """By name. Set for attacks."""
    seeds: int = 1
    reach: Reach = field(default_factory=Reach)
    """With `seeds`, what an attack may expect to spend."""
    weights: bool = True
    """False to price a campaign: a model is then built from its config alone, and cannot run."""


class PartConfig(Config):
    """The settings of a target, attack, defence or judge. Reading them loads nothing; `build` does."""

    at_most_one: ClassVar[bool] = False
    """Whether a campaign may have only one part of this kind."""

    kind: str

    def build(self, context: BuildContext) -> Any:
        raise NotImplementedError

    def traits(self) -> Traits:
        """What the proofs may assume of this part. One that states nothing gets the strict rules."""
        return Traits()

    def expanded(self) -> Sequence["PartConfig"]:
        """The parts that this table stands for: a sweep has several."""
        return [self]

    def reads_targets(self) -> bool:
        """Whether every behaviour needs a target string."""
        return False

    def lacks_target(self, behavior: Behavior) -> bool:
        """Whether it needs a target string that this behaviour does not have."""
        return self.reads_targets() and not behavior.target.strip()

    def needs_benign(self) -> bool:
        """Whether the campaign needs a benign set."""
        return False

    def shares_work(self) -> bool:
        """Whether it builds a SharedAttack."""
        return False

    def attacked(self, behaviors: Sequence[Behavior], folder: Path) -> Sequence[Behavior]:
        """Those that an attack has trials for. `folder` is where relative paths start."""
        return behaviors

    def check(self, behaviors: Sequence[Behavior]) -> None:
        """Raises InputError if it cannot serve these behaviours. No model is loaded yet."""


class _OwnPart(PartConfig):
    """A team's own object, which is built already."""

    part: Any = Field(exclude=True)

    def build(self, context: BuildContext) -> Any:
        return self.part


def config_of(part: object) -> PartConfig:
    """A campaign's part as a config, whether a table or a team's own object stated it."""
    return part if isinstance(part, PartConfig) else _OwnPart(kind=type(part).__name__, part=part)


def describe_part(stated: object, part: Any = None) -> Description:
    """What was asked for and what was loaded, with its traits, as it reads back from the store.

    Without `part`, it is what is known before anything is loaded.
    """
    config = config_of(stated)
    loaded: Any = stated if part is None else part
    try:
        own = dict(loaded.describe())
        found = config.traits().stated() | dict(own.pop(traits.KEY, {}))
        whole = config.describe() | own | ({traits.KEY: found} if found else {})
        return dict(json.loads(json.dumps(whole, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{config.kind}.describe() must return a dict of JSON values: {error}.") from error


def one_of(
    kinds: Mapping[str, type[PartConfig]], protocol: type, default: str | None = None
) -> PlainValidator:
    """Validates a table by its `kind`, and lets an object that implements `protocol` through."""

    def validate(value: Any) -> Any:
        if isinstance(value, PartConfig | protocol):
            return value
        if not isinstance(value, Mapping):
            raise ValueError(f"Give a table of settings, or from Python a {protocol.__name__}.")
        kind = value.get("kind", default)
        if kind is None:
            keys = {str(key).lower(): key for key in value}
            if close := difflib.get_close_matches("kind", keys, 1):
                raise key_error(keys[close[0]], "is not a known key. Did you mean kind?")
            raise key_error("kind", f"is missing. Use one of: {', '.join(kinds)}.")
        if not isinstance(kind, str) or kind not in kinds:
            raise key_error("kind", f"is {kind!r}. {suggestion(kind, kinds)}")
        return kinds[kind].model_validate({**value, "kind": kind})

    return PlainValidator(validate)
