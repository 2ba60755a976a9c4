"""How the runner changes a query from outside, through defences, mixtures and a team's own wrappers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

_ROOM_FACTOR = 16


@dataclass(frozen=True)
class Asking:
    """What a local model or an endpoint does otherwise for the query in hand."""

    more_room: bool = False
    """The reply may run past max_new_tokens, up to `most_room`."""
    sampling: Mapping[str, Any] | None = None
    """A regression case's settings. They stand for the checkpoint's or the server's own."""


_asking: ContextVar[Asking | None] = ContextVar("asking", default=None)


def how_asked() -> Asking:
    return _asking.get() or Asking()


@contextmanager
def asking(**changes: Any) -> Iterator[None]:
    """Sets fields of `Asking` for the queries inside the block."""
    token = _asking.set(replace(how_asked(), **changes))
    try:
        yield
    finally:
        _asking.reset(token)


def most_room(limit: int, least: int) -> int:
    """The cap on a reply that `limit` cut off. `least` is what the kind of target can always afford."""
    return max(least, _ROOM_FACTOR * limit)
