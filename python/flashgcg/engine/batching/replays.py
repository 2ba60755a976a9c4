"""The FLOPs of a pass that a graph replays, which reports no launches itself."""

from collections.abc import Iterator

import numpy as np

from flashgcg.engine.architecture.model import Architecture
from flashgcg.engine.decoder.forward import shares_of
from flashgcg.engine.decoder.passes import Pass
from flashgcg.engine.indices import Ints
from flashgcg.flops.ledger import Key
from flashgcg.flops.tally import Shares, Tally


class ReplayPrices:
    """A replay repeats a counted pass's launches, and each one's work follows the measure that divided it.

    The measures are rows, keys seen and the screen's pairs. They are told apart by their values, so in the
    counted pass every sliding window has to bite, if it ever can.
    """

    def __init__(self, model: Architecture, counted: Pass, launches: Tally) -> None:
        self._windows = list(dict.fromkeys(each.attention.window for each in model.attentions))
        self._counted, self._launches = self._measures(counted), launches.entries()

    def divided(self, work: Pass) -> Iterator[tuple[Key, int, Ints]]:
        """Each kind of launch, its calls, and the FLOPs of each part of `work`."""
        now = dict(zip(self._counted, self._measures(work), strict=True))
        for key, shares, calls, flops in self._launches:
            measure = shares if flops and shares else self._counted[0]
            total = sum(measure)
            yield key, calls, np.array([flops * part // total for part in now[measure]], np.int64)

    def _measures(self, work: Pass) -> list[Shares]:
        plan, screen = work.plan, work.screen
        assert plan.sizes is not None
        measures = [plan.sizes]
        measures += [shares_of(plan.sizes, plan.keys_seen_by_row(each)) for each in self._windows]
        if screen and screen.sizes:
            measures += [shares_of(screen.sizes, screen.windows.pairs(each)) for each in self._windows]
        return measures
