"""Digests, seeds and differences of plain JSON values."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from flashgcg.errors import InputError

Json = dict[str, Any]


def digest(value: Any) -> str:
    """Sixteen hexadecimal digits that identify a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def derived_seed(*parts: Any) -> int:
    """Depends on `parts` alone, so that no trial's randomness depends on another's."""
    return int(digest(parts), 16) >> 1


def differences(first: Any, second: Any, place: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each place where two values differ, with what each has there."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from differences(first.get(key), second.get(key), f"{place}.{key}" if place else key)
    elif first != second:
        yield place, first, second


def as_json(details: Any, owner: str) -> str:
    """`owner` says in an error whose values they are."""
    try:
        return json.dumps(details)
    except (TypeError, ValueError) as error:
        raise InputError(f"{owner} cannot be stored: {error}. Use plain JSON values.") from error
