"""A limit on a whole request. The HTTP client's own time-out starts again with each byte that it reads."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# Connections are kept and pass between requests, so each read looks up the deadline of its own.
_deadline: ContextVar[float] = ContextVar("deadline")
_CONNECTED = (".connect_tcp.complete", ".start_tls.complete")


def _limit_reads(event: str, info: Mapping[str, Any]) -> None:
    if not event.endswith(_CONNECTED):
        return
    import httpx2

    stream = info["return_value"]
    read = stream.read

    def read_in_time(max_bytes: int, timeout: float | None = None) -> Any:
        if (left := _deadline.get() - time.monotonic()) <= 0:
            raise httpx2.ReadTimeout("")
        return read(max_bytes, left)

    stream.read = read_in_time


@contextmanager
def time_limit(seconds: float) -> Iterator[dict[str, Any]]:
    """The `extensions` for a request that is sent and read inside. All of a client's requests need them."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield {"trace": _limit_reads}
    finally:
        _deadline.reset(token)
