"""Bookkeeping for a step, free of tensors: which candidates run together, and in which stages."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from flashgcg.engine.architectures import Architecture

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]

# The whole field's best leads the median by more than the pilot's best does: by about these shares more.
_FURTHER_LEADS = np.array([0.5, 1.0, 2.0])
# Resuming a candidate reads its keys and values back from memory, which costs about this many rows.
_RESUME_ROWS = 0.4
# Stages save about a twentieth of the rows, and they and the pilot add about two passes.
_PILOT_PAYS_FROM_PASSES = 40
# A pass whose activations take no more than this stays in the last-level cache, however many rows it has.
_CACHED_BYTES = 24 * 2**20


class _Rates(NamedTuple):
    """Rough figures for a kind of device, in seconds and for one layer."""

    flop: float
    row: float  # besides its products
    launches: float


_CPU_RATES = _Rates(flop=1 / 400e9, row=0.5e-6, launches=90e-6)
_GPU_RATES = _Rates(flop=1 / 550e12, row=0.01e-6, launches=600e-6)


@dataclass(frozen=True)
class Tuning:
    """None of these changes which candidate wins. Tests and benchmarks set them."""

    share_suffix: bool = True
    bound_head: bool = True
    bound_target: bool = True
    pass_rows: int = 2048  # enough to pay for packing the weights, few enough to stay in L3
    pass_cost_rows: int = 48  # what one more pass costs, in rows: reading the weights, and launching
    head_tokens: int = 1024  # the part of the vocabulary that bounds a token's loss
    pilot: int = 32  # candidates that run whole, to give a first bound and choose the stages
    min_pilot_rows: int = 0  # with fewer rows in all, there is no pilot and there are no stages
    first_finalists: int = 2
    graphs: bool = True
    padded_rows: int = 0  # up to which a pass of candidates is padded to a size that a graph replays

    @staticmethod
    def for_device(device_type: str) -> "Tuning":
        if device_type == "cpu":
            return Tuning()
        return Tuning(pass_rows=16384, pass_cost_rows=256, first_finalists=16)

    @staticmethod
    def for_model(model: "Architecture") -> "Tuning":
        """A small model's rows are cheap, so launching a pass costs as much as many of them."""
        tuning, rates = (
            Tuning.for_device(model.device.type),
            _CPU_RATES if model.device.type == "cpu" else _GPU_RATES,
        )
        cost = tuning.pass_cost_rows + int(rates.launches / (rates.row + model.layer_flops * rates.flop))
        rows = max(tuning.pass_rows, 16 * cost, _CACHED_BYTES // model.pass_bytes)
        tuning = replace(tuning, padded_rows=2 * cost if model.device.type == "cuda" else 0)
        return replace(
            tuning, pass_rows=rows, pass_cost_rows=cost, min_pilot_rows=_PILOT_PAYS_FROM_PASSES * cost
        )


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
    `best_total` after each token; `pass_cost` is what one more stage adds, in rows for each candidate.
    """
    length = token_bounds.shape[1]
    totals = np.cumsum(np.nan_to_num(token_bounds, nan=np.inf, posinf=np.inf), 1)
    typical = float(np.median(totals[:, -1]))
    lead = typical - best_total if best_total < typical < np.inf else 0.0
    limits = best_total - lead * _FURTHER_LEADS
    alive = np.concatenate([[1.0], (totals <= limits[:, None, None]).mean((0, 1))])
    cost = np.zeros(length + 1)  # of finishing from each token
    stop = np.zeros(length, np.int64)
    for start in range(length - 1, -1, -1):
        options = (
            pass_cost + alive[start] * (_RESUME_ROWS + np.arange(1, length - start + 1)) + cost[start + 1 :]
        )
        stop[start] = start + 1 + options.argmin()
        cost[start] = options.min()
    ends = [int(stop[0])]
    while ends[-1] < length:
        ends.append(int(stop[ends[-1]]))
    return ends


class Cohort(NamedTuple):
    """Candidates that score the same tokens of the target in a pass."""

    members: Ints
    stage: range


class Pool:
    """Decides each pass of a staged race.

    Later stages ride in the passes that admit new candidates, so they cost no passes of their own. After
    a stage a candidate waits in its block of the cache: the longer, the better the leader that it meets.
    It goes on when it looks like a winner, when its block is needed, or when nobody is left to admit.
    """

    def __init__(
        self, queue: Ints, rows: Ints, ends: list[int], typical: Floats, blocks: int, pass_rows: int
    ) -> None:
        self.blocks = blocks
        self.block = np.zeros(len(rows), np.int64)  # these three have an entry for every candidate
        self.scored = np.zeros(len(rows), np.int64)  # tokens of the target
        self.totals = np.zeros(len(rows), np.float32)  # lower bounds on the sum of their losses
        self._queue, self._waiting = queue, queue[:0]
        self._ends, self._pass_rows = np.array(ends), pass_rows
        self._first_rows = rows - (ends[-1] - ends[0])
        self._typical_rest = np.append(np.cumsum(typical[::-1])[::-1], 0)

    def record(self, members: Ints, stage: range, bounds: Floats) -> None:
        self.scored[members] = stage.stop
        self.totals[members] += bounds

    def next_pass(self, limit: float) -> list[Cohort]:
        """Empty once every candidate has finished or passed `limit`."""
        length, waiting = self._ends[-1], self._waiting
        waiting = waiting[(self.scored[waiting] < length) & (self.totals[waiting] <= limit)]
        outlook = self.totals[waiting] + self._typical_rest[self.scored[waiting]]
        order = np.argsort(outlook, kind="stable")
        waiting, promising = waiting[order], outlook[order] <= limit

        free = np.setdiff1d(np.arange(self.blocks), self.block[waiting])
        new = self._queue[: len(free)]
        new = new[: self._fitting(self._first_rows[new], self._pass_rows)]
        crowded = len(free) - len(new) < min(len(new), len(self._queue) - len(new))

        done = self.scored[waiting]
        stops = np.where(promising, length, self._ends[np.searchsorted(self._ends, done, "right")])
        moving = np.flatnonzero(promising | (crowded or not len(new)))
        moving = moving[: self._fitting((stops - done)[moving], self._pass_rows)]
        new = new[: self._fitting(self._first_rows[new], self._pass_rows - int((stops - done)[moving].sum()))]

        self.block[new] = free[: len(new)]
        self._queue, self._waiting = self._queue[len(new) :], np.concatenate([waiting, new])
        members = np.concatenate([waiting[moving], new])
        stages = np.concatenate(
            [np.stack([done, stops], 1)[moving], np.tile([0, self._ends[0]], (len(new), 1))]
        )
        return [
            Cohort(members[(stages == stage).all(1)], range(*stage.tolist()))
            for stage in np.unique(stages, axis=0)
        ]

    @staticmethod
    def _fitting(rows: Ints, room: int) -> int:
        return int(np.searchsorted(np.cumsum(rows), room, "right"))
