"""Arithmetic on the sizes and places of rows, on the host."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]


def batches(sizes: Ints, limit: int) -> list[slice]:
    """Cuts items into runs of about equal total size, each within `limit` unless it is a single item."""
    ends = np.cumsum(sizes)
    runs, start = [], 0
    while start < len(sizes):
        done = int(ends[start - 1]) if start else 0
        left = int(ends[-1]) - done
        even = -(-left // -(-left // limit))
        stop = min(np.searchsorted(ends, done + even) + 1, np.searchsorted(ends, done + limit, "right"))
        runs.append(slice(start, max(int(stop), start + 1)))
        start = runs[-1].stop
    return runs


def starts(sizes: Ints) -> Ints:
    return np.cumsum(sizes) - sizes
