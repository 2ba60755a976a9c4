"""What a stretch of the search cost."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from flashgcg.engine import SELF_CHECK
from flashgcg.flops.counting import count_flops
from flashgcg.scheduler import clock
from flashgcg.search.results import Step


class Meter(ExitStack):
    """The engine's checks are no part of a bill, since the search that meets them first is no dearer."""

    def __init__(self, counting: bool) -> None:
        super().__init__()
        self._began = clock()
        self._ledger = self.enter_context(count_flops()) if counting else None

    @property
    def unknown(self) -> frozenset[str]:
        return frozenset(self._ledger.unknown if self._ledger else ())

    def bill(self, step: Step) -> Step:
        if self._ledger:
            phases = {name: flops for name, flops in self._ledger.by_phase.items() if name != SELF_CHECK}
            step = replace(step, flops=sum(phases.values()), flops_by_phase=phases)
        return replace(step, seconds=clock() - self._began)


def total_by_phase(steps: Sequence[Step]) -> dict[str, int] | None:
    total: Counter[str] = Counter()
    for step in steps:
        if step.flops_by_phase is None:
            return None
        total.update(step.flops_by_phase)
    return dict(total)
