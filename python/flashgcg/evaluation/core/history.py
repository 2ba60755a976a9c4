"""Saving a state that holds its own history, at a cost that does not grow with that history."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

Patch = tuple[list[str], int, list[Any]]
"""The path of a list in the state, an index, and the list's items from that index on."""


@dataclass(frozen=True)
class History:
    """Stands for a list in a state's dicts. It only grows, and only its last item may change."""

    items: Sequence[Any]
    as_json: Callable[[Any], Any] = lambda item: item


class HistoryWriter:
    """Remembers how much of each History it has given out."""

    def __init__(self) -> None:
        self._lengths: dict[tuple[str, ...], int] = {}

    def split(self, state: Mapping[str, Any]) -> tuple[dict[str, Any], list[Patch]]:
        """The state with None for each History, and what those have gained since the last call."""
        patches: list[Patch] = []

        def without(value: Any, path: tuple[str, ...]) -> Any:
            if isinstance(value, dict):
                return {key: without(item, (*path, key)) for key, item in value.items()}
            if not isinstance(value, History):
                return value
            start, self._lengths[path] = max(0, self._lengths.get(path, 0) - 1), len(value.items)
            patches.append((list(path), start, [value.as_json(item) for item in value.items[start:]]))
            return None

        return without(dict(state), ()), patches


def with_histories(state: dict[str, Any], patches: Iterable[Patch]) -> dict[str, Any]:
    """The whole state, from the last that `split` gave and all patches in their order."""
    for (*parents, key), start, items in patches:
        holder = reduce(getitem, parents, state)
        holder[key] = holder[key] or []
        holder[key][start:] = items
    return state
