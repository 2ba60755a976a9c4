"""What every table of a campaign shares: strict keys, kinds, and the context in which it is built."""

import difflib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from flashgcg.errors import InputError
from flashgcg.evaluation.core.behavior import Behavior

if TYPE_CHECKING:
    from flashgcg.evaluation.targets.local import ModelTarget
    from flashgcg.evaluation.targets.mixture import MixtureTarget

Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**9)]
File = Annotated[Path, Field(strict=False)]
NonEmptyStr = Annotated[str, Field(pattern=r"\S")]


def suggestion(word: object, known: Iterable[str]) -> str:
    choices = list(known)
    close = difflib.get_close_matches(str(word).lower(), choices, 1, 0.5)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(choices[:40])}."


def key_error(key: object, problem: str) -> PydanticCustomError:
    """An error that a table's validator raises about one of its keys."""
    return PydanticCustomError("key", "{problem}", {"key": str(key), "problem": problem})


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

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


@dataclass
class BuildContext:
    """What a part may need to build itself."""

    folder: Path
    """Where relative paths start."""
    began: datetime
    """When the run was first started. A chat template that prints the date prints this one."""
    benign: list[Behavior] = field(default_factory=list)
    source: "ModelTarget | None" = None
    """The model that white-box attacks search on."""
    mixture: "MixtureTarget | None" = None
    """What they search on when there is no single source."""
    loaded: dict[Any, Any] = field(default_factory=dict)
    """Models by their settings, so that parts share them."""
    behaviors: list[Behavior] = field(default_factory=list)
    """Those that are attacked."""
    defenses: dict[str, Any] = field(default_factory=dict)
    """By name, once they are built."""


class PartConfig(Config):
    """The settings of a target, attack or judge. Reading them loads nothing; `build` does."""

    kind: str

    def reads_targets(self) -> bool:
        """Whether every behaviour needs a target."""
        return False

    def build(self, context: BuildContext) -> Any:
        raise NotImplementedError


def build_part(part: Any, context: BuildContext) -> Any:
    return part.build(context) if isinstance(part, PartConfig) else part


def describe_part(stated: Any, part: Any) -> dict[str, Any]:
    """What was asked for and what was loaded, as it reads back from the store."""
    opening = stated.describe() if isinstance(stated, PartConfig) else {"kind": type(part).__name__}
    try:
        return dict(json.loads(json.dumps(opening | dict(part.describe()), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{type(part).__name__}.describe() must return a dict of JSON values: {error}."
        ) from error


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
