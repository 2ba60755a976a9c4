"""The fast strategy's way out of a local minimum: back to its best suffix, with a part of it drawn anew."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from flashgcg.search.objective import Objective
from flashgcg.search.strategies.strategy import Memory

PATIENCE = 20  # steps without progress
_PROGRESS = 0.01  # the share by which the loss has to fall
_SHARES = (0.1, 0.25)  # of the suffix that is drawn anew, at least and at most
_DRAWS = 16  # of which a filter may pass none


@dataclass
class Record:
    """A descent lasts from one restart to the next."""

    ids: list[int] = field(default_factory=list)  # the best suffix of all descents
    loss: float = 0.0
    goals: list[int] = field(default_factory=list)  # which that loss is over
    low: float | None = None  # where this descent last made progress
    idle: int = 0  # steps since

    @staticmethod
    def recalled(memory: Memory) -> "Record":
        given = Record(**memory)
        low = None if given.low is None else float(given.low)
        return Record(list(map(int, given.ids)), float(given.loss), list(given.goals), low, int(given.idle))

    def note(self, objective: Objective, ids: list[int]) -> None:
        """Of the suffix that a step begins on."""
        loss, goals = objective.loss(ids), list(objective.numbers)
        if goals != self.goals:
            self.goals, self.ids, self.low = goals, [], None
        if not self.ids or loss < self.loss:
            self.ids, self.loss = ids, loss
        if self.low is None or loss < self.low - _PROGRESS * abs(self.low):
            self.low, self.idle = loss, 0
        else:
            self.idle += 1

    def restart(
        self, objective: Objective, tokens: NDArray[np.intp], random: np.random.Generator
    ) -> list[int] | None:
        """Where the next descent begins, once this one is over. The new part is drawn from `tokens`."""
        if self.idle < PATIENCE:
            return None
        drawn = []
        for _ in range(_DRAWS):
            size = max(1, round(random.uniform(*_SHARES) * len(self.ids)))
            first = int(random.integers(len(self.ids) - size + 1))
            drawn.append(
                [*self.ids[:first], *random.choice(tokens, size).tolist(), *self.ids[first + size :]]
            )
        self.low, self.idle = None, 0
        return next((drawn[place] for place in objective.first_survivors(drawn, 1)[0]), None)
