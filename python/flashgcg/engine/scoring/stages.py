"""A race's bookkeeping, free of tensors: which candidates run together, and in which stages."""

from typing import NamedTuple

import numpy as np

from flashgcg.engine.indices import Floats, Ints

# The whole field's best leads the median by more than the pilot's best does: by about these shares more.
_FURTHER_LEADS = np.array([0.5, 1.0, 2.0])
# Resuming a candidate reads its keys and values back from memory, which costs about this many rows.
_RESUME_ROWS = 0.4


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
