"""The settings that only say when a trial stops. Runs that differ in these alone can be compared or grown."""

from collections.abc import Mapping
from typing import Any

from flashgcg.evaluation.attacks import ATTACKS
from flashgcg.evaluation.attacks.suffix.configs import GCGConfig

Limits = dict[str, float]
"""By the name of a trial's trace, or "steps"."""

_SEARCH_LIMITS = ("steps", "max_flops", "max_seconds")


def _search_limits(attack: Mapping[str, Any]) -> tuple[str, ...]:
    """Of a team's own attack nothing is known: its `steps` may change more than where it ends."""
    return _SEARCH_LIMITS if issubclass(ATTACKS.get(attack["kind"], object), GCGConfig) else ()


def stated_limits(manifest: Mapping[str, Any], attack: str) -> dict[str, float | None]:
    """The campaign's budget and the attack's own limits, by their key paths."""
    own = manifest["attacks"][attack]
    return {f"budget.{key}": limit for key, limit in manifest["budget"].items()} | {
        f"attacks.{attack}.{key}": own[key] for key in _search_limits(own)
    }


def limits_of(manifest: Mapping[str, Any], attack: str) -> Limits:
    """The lowest limit in each unit that has one."""
    found: Limits = {}
    for path, limit in stated_limits(manifest, attack).items():
        if limit is not None:
            unit = path.rpartition(".")[2].removeprefix("max_")
            found[unit] = min(limit, found.get(unit, limit))
    return found
