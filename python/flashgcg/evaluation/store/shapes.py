"""What each stored value has to look like. A run that is damaged is found out here, as a value is loaded.

A team's own part chooses much of a description, a reply and a verdict, so those are checked only as far as
flashgcg relies on them.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any

from pydantic import AfterValidator, StrictFloat, StrictInt, StrictStr, TypeAdapter
from typing_extensions import TypedDict

from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.history import Patch
from flashgcg.evaluation.core.manifest import ControlResults, KeptDefault, Manifest, Reuse, StoredException
from flashgcg.evaluation.core.outcomes import Role
from flashgcg.evaluation.core.protocols import Reply, Verdict
from flashgcg.evaluation.store.database import damaged

Table = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    """A type that a stored value has. `build` makes a dataclass of the value's keys."""

    name: str
    annotation: Any
    build: Callable[..., Any] | None = None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    def require(self, value: object, path: Path) -> None:
        try:
            self._adapter.validate_python(value)
        except ValueError:  # pydantic's message quotes the value
            raise damaged(path, self.name) from None

    def load(self, stored: Any, path: Path) -> Any:
        """The value of a JSON text, as it was stored."""
        try:
            value = json.loads(stored)
            self.require(value, path)
            return self.build(**value) if self.build else value
        except (ValueError, TypeError):  # no JSON, or a key that is no field
            raise damaged(path, self.name) from None


def _with(**keys: Any) -> Any:
    """A table that has at least these keys."""
    return TypedDict("Keys", keys)  # type: ignore[operator]


def _list_of(item: Any) -> Any:
    return GenericAlias(list, item)


def _table_of(key: type, value: Any) -> Any:
    return GenericAlias(dict, (key, value))


_Time = Annotated[StrictStr, AfterValidator(datetime.fromisoformat)]
_Part, _Attack, _Defense = (
    _with(kind=Any),
    _with(kind=Any, adaptive=Any),
    _with(kind=Any, name=Any, stage=Any),
)
_Parts = _with(target=_Part, judge=_Part, defenses=_list_of(_Defense), attacks=_table_of(str, _Attack))
_Text, _Number, _Count = StrictStr | None, StrictFloat | None, StrictInt | None


def _has_parts(manifest: Any) -> Any:
    return PARTS._adapter.validate_python(manifest)


TABLE = Shape("a table of values", Table)
PARTS = Shape("its manifest", _Parts)
DESCRIPTION = Shape("a judge's description", _Part)
BILL = Shape("a bill", dict[str, dict[str, StrictFloat]])
BEHAVIOR = Shape("a behaviour", dict[str, StrictStr], Behavior)
PATCHES = Shape("a trial's history", list[Patch])
REPLY = Shape("a reply", _with(text=StrictStr, weight=float, details=Table), Reply)
VERDICT = Shape("a verdict", _with(success=bool, score=float | None, details=Table), Verdict)
# A row of Store.trials: the trial, its bill and details, and then its outcome if it has one.
_Planned = (StrictInt, Role, _Text, _Text, _Text, StrictStr, StrictInt, StrictInt, StrictStr, StrictStr)
TRIAL = Shape(
    "a trial", GenericAlias(tuple, (*_Planned, _Number, _Number, _Number, _Count, _Count, _Text, _Text))
)
FACTS = {
    "id": Shape("its id", StrictStr),
    "checksum": Shape("its manifest", StrictStr),
    "began": Shape("its date", _Time),
    "environment": Shape("its environment", Table),
    "manifest": Shape("its manifest", Annotated[Manifest, AfterValidator(_has_parts)]),
}
_Sampled = _with(id=StrictInt, items=list[StrictStr], unshown=StrictInt)
_Stratum = _with(size=StrictInt, trials=_list_of(_Sampled))
_Gap = _with(proof=StrictStr, cause=StrictStr, remedy=StrictStr)
_Look = _with(requests=dict[Role, list[StrictStr]], seeds=list[StrictInt])
_Kept = _with(role=Role, request=StrictStr, attack=StrictStr, value=StrictFloat, gap=Table | None)
_Outcome = _with(value=StrictFloat, step=_Count, query=_Count, error=_Text, details=Table)
EVENTS = {
    kind: Shape(f"its event {kind!r}", annotation)
    for kind, annotation in {
        "controls": ControlResults,
        "exception": StoredException,
        "resume": _with(environment=Table),
        "changed": _with(paths=list[StrictStr]),
        "reuse": Reuse,
        "missing": _Gap,
        "chain": _with(looks=_list_of(_Look), kept=_list_of(_Kept)),
        "review_sample": _with(judge=StrictInt, reviewable=list[StrictInt], strata=_list_of(_Stratum)),
        "review_labels": _with(source=StrictStr, by=StrictStr, labels=Table),
        "defaults": _with(defaults=list[KeptDefault]),
        "reweighed": _with(outcomes=_table_of(int, _Outcome)),
        "migration": _with(caveats=list[StrictStr], decision=_Text, revisions=dict[str, StrictStr]),
    }.items()
}
