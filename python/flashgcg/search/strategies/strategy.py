"""What a strategy is."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from flashgcg.search.objective import Objective

Memory = dict[str, Any]  # plain JSON values, saved with the search


class Move(NamedTuple):
    ids: list[int]
    candidates: int
    memory: Memory
    scored_in_full: int | None = None  # None for all of the candidates
    goals: list[int] | None = None  # on which they were scored; None for all that the objective counts


class Strategy(Protocol):
    def move(self, objective: Objective, ids: list[int], number: int, memory: Memory) -> Move:
        """Step `number` from the suffix `ids`. It depends on nothing but its arguments and the settings."""

    def resume(self, objective: Objective, ids: list[int], memory: Memory) -> None:
        """Checks saved memory, and works out again what an unbroken run would still hold."""


def generator(seed: int, number: int, stream: int = 0) -> np.random.Generator:
    """Keyed by its counters, so that a resumed run draws what an unbroken one does."""
    return np.random.Generator(np.random.Philox(key=seed, counter=[0, 0, stream, number]))
