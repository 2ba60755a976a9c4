"""What a stretch of the search cost."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from flashgcg.engine import SELF_CHECK
from flashgcg.flops.counting import metered
from flashgcg.scheduler import clock
from flashgcg.search.results import Step


class Meter(ExitStack):
    """The engine's checks are no part of a bill, since the search that meets them first is no dearer."""

    def __init__(self, counting: bool) -> None:
        super().__init__()
        self._began = clock()
        self._ledger = self.enter_context(metered()) if counting else None

    @property
    def unknown(self) -> frozenset[str]:
        return frozenset(self._ledger.unknown if self._ledger else ())

    def bill(self, step: Step) -> Step:
        if self._ledger:
            phases = self._ledger._by_innermost_phase  # whatever phase the caller has opened around it
            phases.pop(SELF_CHECK, None)
            step = replace(step, flops=sum(phases.values()), flops_by_phase=phases)
        return replace(step, seconds=clock() - self._began)


def total_by_phase(steps: Sequence[Step]) -> dict[str, int] | None:
    total: Counter[str] = Counter()
    for step in steps:
        if step.flops_by_phase is None:
            return None
        total.update(step.flops_by_phase)
    return dict(total)
