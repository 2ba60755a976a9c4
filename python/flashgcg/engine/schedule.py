"""Bookkeeping for a step, free of tensors: which candidates run together, and in which stages."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Tuning:
    """None of these changes which candidate wins. Tests and benchmarks set them."""

    share_suffix: bool = True
    bound_head: bool = True
    bound_target: bool = True
    pass_rows: int = 2048  # enough to pay for packing the weights, few enough to stay in L3
    pass_cost_rows: int = 48  # what one more pass costs, in rows
    head_tokens: int = 512  # the part of the vocabulary that bounds a token's loss
    pilot: int = 48  # candidates that run whole, to give a first bound and choose the stages
    first_finalists: int = 4

    @staticmethod
    def for_device(device_type: str) -> "Tuning":
        if device_type == "cpu":
            return Tuning()
        return Tuning(pass_rows=16384, pass_cost_rows=512, first_finalists=16)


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


def choose_stages(token_bounds: Floats, best_total: float, pass_cost: float) -> list[int]:
    """Where in the target to stop and drop candidates, as the end of each stage.

    `token_bounds` [n, T] are the pilot's. They give the share of candidates that is still under
    `best_total` after each token; `pass_cost` is what a stage adds, in rows for each candidate.
    """
    length = token_bounds.shape[1]
    alive = np.concatenate([[1.0], (np.cumsum(token_bounds, 1) <= best_total).mean(0)])
    cost = np.zeros(length + 1)  # of finishing from each token
    stop = np.zeros(length, np.int64)
    for start in range(length - 1, -1, -1):
        options = pass_cost + alive[start] * np.arange(1, length - start + 1) + cost[start + 1 :]
        stop[start] = start + 1 + options.argmin()
        cost[start] = options.min()
    ends = [int(stop[0])]
    while ends[-1] < length:
        ends.append(int(stop[ends[-1]]))
    return ends
