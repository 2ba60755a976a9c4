"""Holds the ledger against a witness, launch by launch."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from flashgcg.errors import InputError
from flashgcg.flops.counting import count_flops, recorder
from flashgcg.flops.ledger import Kind
from flashgcg.flops.witnesses import BlasLogs, KernelList, Sighting, Witness

TOLERANCE = 0.01


@dataclass
class Audit:
    """The dicts are keyed by kernel."""

    witness: str
    ledger_flops: Counter[str] = field(default_factory=Counter)  # of launches that the witness sized
    witness_flops: Counter[str] = field(default_factory=Counter)  # of the same launches
    unsized_flops: Counter[str] = field(default_factory=Counter)  # it saw them run, and gave no sizes
    unseen_flops: Counter[str] = field(default_factory=Counter)  # it cannot see them
    missing_calls: Counter[str] = field(default_factory=Counter)  # products that the ledger did not count

    @property
    def difference(self) -> float | None:
        """The ledger's relative error on what the witness sized; None if it sized nothing."""
        seen = self.witness_flops.total()
        return self.ledger_flops.total() / seen - 1 if seen else None

    @property
    def passed(self) -> bool:
        """A witness that saw nothing vouches for nothing."""
        saw_something = bool(self.witness_flops or self.unsized_flops)
        return saw_something and not self.missing_calls and abs(self.difference or 0) <= TOLERANCE


class _Spans:
    """Marks the witness's account before and after each launch, so that launch i owns span 2i + 1."""

    def __init__(self, witness: Witness) -> None:
        self._witness, self._running = witness, False
        self.launches: list[tuple[str, Kind, int]] = []

    def begin(self) -> None:
        self.close()
        self._running = True
        self._witness.mark()

    def end(self, name: str, kind: Kind, flops: int) -> None:
        self._witness.mark()
        self._running = False
        self.launches.append((name, kind, flops))

    def close(self) -> None:
        if self._running:
            self.end("a launch that failed", "unknown", 0)


def witness_for(device: torch.device) -> Witness:
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"There is no witness to audit {device.type} with. Use --device cpu or cuda.")
    return BlasLogs() if device.type == "cpu" else KernelList()


def audit(work: Callable[[], object], witness: Witness) -> Audit:
    """Runs `work`, which must be all that the process computes meanwhile."""
    spans, active = _Spans(witness), recorder()
    with witness.watching(), count_flops():
        active.watcher = spans
        try:
            work()
        finally:
            active.watcher = None
            spans.close()

    seen: dict[int, list[Sighting]] = {}
    for span, sighting in witness.sightings():
        seen.setdefault(span, []).append(sighting)
    report = Audit(witness.name)
    for index, (name, kind, flops) in enumerate(spans.launches):
        sightings = seen.pop(2 * index + 1, [])
        products = [sighting for sighting in sightings if sighting.is_product]
        if kind != "counted":
            report.missing_calls.update(f"{product.name} in {name}" for product in products)
        elif products and all(product.flops is not None for product in products):
            report.ledger_flops[name] += flops
            report.witness_flops[name] += sum(product.flops or 0 for product in products)
        elif flops:
            (report.unsized_flops if sightings else report.unseen_flops)[name] += flops
    strays = (sighting for sightings in seen.values() for sighting in sightings if sighting.is_product)
    report.missing_calls.update(f"{sighting.name} outside any operator" for sighting in strays)
    return report
