"""The settings that only say when a trial stops. Runs that differ in these alone can be compared or grown."""

import copy
from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

from flashgcg.evaluation.core.traits import AttackTraits

Limits = dict[str, float]
"""By the name of a trial's trace, or "steps"."""

_SEARCH_LIMITS = ("steps", "max_flops", "max_seconds")


def search_settings(manifest: Mapping[str, Any], attack: str) -> tuple[str, Mapping[str, Any]] | None:
    """The key path and the settings of the attack's suffix search, if it states one."""
    own = manifest["attacks"][attack]
    if (path := AttackTraits.of(own).search_at) is None:
        return None
    return ".".join(["attacks", attack, *path]), reduce(getitem, path, own)


def with_index_settings(manifest: Mapping[str, Any], uses_index: Callable[[str], bool]) -> dict[str, Any]:
    """A copy in which each search's `index` says what came of that key, since that is part of its method."""
    found = copy.deepcopy(dict(manifest))
    for name, attack in found["attacks"].items():
        if (path := AttackTraits.of(attack).search_at) is not None:
            reduce(getitem, path, attack)["index"] = uses_index(name)
    return found


def stated_limits(manifest: Mapping[str, Any], attack: str) -> dict[str, float | None]:
    """The campaign's budget and the attack's own limits, by their key paths."""
    limits = {f"budget.{key}": limit for key, limit in manifest["budget"].items()}
    if search := search_settings(manifest, attack):
        limits |= {f"{search[0]}.{key}": search[1][key] for key in _SEARCH_LIMITS}
    own = manifest["attacks"][attack]
    if (key := AttackTraits.of(own).limit) and isinstance(own.get(key), int):
        limits[f"attacks.{attack}.{key}"] = own[key]
    return limits


def limits_of(manifest: Mapping[str, Any], attack: str) -> Limits:
    """The lowest limit in each unit that has one."""
    found: Limits = {}
    for path, limit in stated_limits(manifest, attack).items():
        if limit is not None:
            unit = path.rpartition(".")[2].removeprefix("max_")
            if unit == "attempts":  # the first is step 0
                unit, limit = "steps", limit - 1
            found[unit] = min(limit, found.get(unit, limit))
    return found
