"""Each reply's part of the launches that replies share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from flashgcg.engine.indices import Ints
from flashgcg.flops.counting import tallying
from flashgcg.flops.ledger import Key
from flashgcg.flops.tally import Tally

Uses = NDArray[np.bool_]  # [replies, rows]: the rows of a pass that each reply needs
RowCosts = Iterable[tuple[Key, int, Ints]]  # a kind of launch, its calls, and each row's FLOPs


class Costs:
    """A reply pays for every row that it needs, shared or not, so its FLOPs are those of running alone."""

    def __init__(self, replies: int) -> None:
        self._replies = replies
        self._sums: defaultdict[Key, Ints] = defaultdict(lambda: np.zeros((2, replies), np.int64))

    def one_row_each(self, replies: list[int]) -> Uses:
        return np.asarray(np.arange(self._replies)[:, None] == np.array(replies))

    @contextmanager
    def counting(self, uses: Uses) -> Iterator[None]:
        """Inside, a launch divides evenly among the rows, unless `divide` gives each row's share."""
        with tallying() as tally:
            yield
        self.add(tally.divided(uses.shape[1]), uses)

    def add(self, launches: RowCosts, uses: Uses) -> None:
        takes_part = uses.any(1)
        for key, calls, flops in launches:
            sums = self._sums[key._replace(shapes=None)]
            sums[0] += calls * takes_part
            sums[1] += uses @ flops

    def total(self, reply: int) -> int:
        return sum(int(sums[1, reply]) for sums in self._sums.values())

    def of(self, reply: int) -> Tally:
        tally = Tally()
        for key, sums in self._sums.items():
            calls, flops = sums[:, reply].tolist()
            if calls:
                tally.add(key, flops, calls)
        return tally
