"""A clock for each thread, which counts only the time that its own work took."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class _Offset(threading.local):
    seconds = 0.0


_offset = _Offset()


def clock() -> float:
    """Seconds. A task's clock stands still while other tasks have their turn."""
    return perf_counter() + _offset.seconds


def advance_clock(seconds: float) -> None:
    """Counts work that another thread did for this one."""
    _offset.seconds += seconds


@contextmanager
def clock_stopped() -> Iterator[None]:
    """The time inside is not this thread's own."""
    began = clock()
    try:
        yield
    finally:
        advance_clock(began - clock())


def set_clock(reading: float) -> None:
    """Takes back the time since `clock` gave `reading`."""
    advance_clock(reading - clock())
