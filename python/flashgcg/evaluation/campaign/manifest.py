"""Whether two manifests agree."""

from collections.abc import Mapping
from typing import Any

from flashgcg.evaluation.campaign.privacy import without_private
from flashgcg.evaluation.core import traits
from flashgcg.evaluation.core.digests import differences
from flashgcg.evaluation.core.manifest import UNRECORDED


def _comparable(mine: Any, theirs: Any) -> Any:
    """`mine` without its parts' traits, which follow from the rest, and what either run did not record."""
    if isinstance(mine, list):
        others = theirs if isinstance(theirs, list) and len(theirs) == len(mine) else [None] * len(mine)
        return list(map(_comparable, mine, others))
    if not isinstance(mine, Mapping):
        return mine
    other = theirs if isinstance(theirs, Mapping) else {}
    is_part = "kind" in mine or "loaded" in mine  # elsewhere a key may be a user's name for something
    return {
        key: _comparable(value, other.get(key))
        for key, value in mine.items()
        if UNRECORDED not in (value, other.get(key)) and not (is_part and key == traits.KEY)
    }


def manifest_changes(
    first: Mapping[str, Any], second: Mapping[str, Any], reveal: bool = False
) -> list[tuple[str, Any, Any]]:
    """Each place where the two differ, with what each has there."""
    pair = _comparable(first, second), _comparable(second, first)
    return list(differences(*(pair if reveal else map(without_private, pair))))
