"""Turns the screen's first-order estimates into values to rank candidates by.

The estimates are too hopeful, and most so for candidates that disturb later rows most, as those have the
largest second-order terms. The sum of the squares of an estimate's terms measures that disturbance.
"""

import numpy as np
from numpy.typing import NDArray

from flashgcg.search.objective import Objective, Suffixes


class Ranking:
    """For the screens of one step. The first sets the scale, since later ones see only the best candidates.

    A typical candidate's penalty is `caution` times the size of a typical change to the loss.
    """

    def __init__(self, objective: Objective, ids: list[int], caution: float) -> None:
        self._objective, self._ids, self._caution = objective, ids, caution
        self._before = objective.loss(ids)
        self._weight: float | None = None

    def changes(self, suffixes: Suffixes, window: int) -> NDArray[np.float64]:
        """What each is expected to add to the loss. Infinite where the estimate overflowed."""
        estimates, squares = self._objective.screen(self._ids, suffixes, window).double().numpy().T
        changes, finite = estimates - self._before, np.isfinite(estimates) & np.isfinite(squares)
        if self._weight is None:
            typical = np.median(squares[finite]) if finite.any() else 0
            self._weight = self._caution * np.median(np.abs(changes[finite])) / typical if typical else 0.0
        values = np.full(len(suffixes), np.inf)
        values[finite] = changes[finite] + self._weight * squares[finite]
        return values
