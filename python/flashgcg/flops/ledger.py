"""The record of what launched."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from flashgcg.errors import InputError

Kind = Literal["counted", "arithmetic", "movement", "unknown"]
Shapes = tuple[tuple[int, ...], ...]

# Past this many distinct entries, further shapes are folded together. The totals stay exact.
MAX_ENTRIES = 4096


class UnknownOperatorError(InputError):
    """A strict ledger met an operator whose work it cannot count."""


class Key(NamedTuple):
    name: str
    kind: Kind
    phase: str
    dtype: str | None
    shapes: Shapes | None


@dataclass(frozen=True, kw_only=True)
class Launch:
    """All the launches that agree in everything but `calls` and `flops`."""

    name: str
    kind: Kind
    phase: str
    dtype: str | None
    shapes: Shapes | None
    """Of the tensor arguments; None where they were folded together."""
    calls: int
    flops: int


class Ledger:
    """What `count_flops` yields. It can be read at any time."""

    def __init__(self) -> None:
        self._entries: dict[Key, list[int]] = {}  # calls, FLOPs

    def _add(self, key: Key, flops: int, calls: int = 1) -> None:
        entry = self._entries.get(key)
        if entry is None:
            if len(self._entries) >= MAX_ENTRIES:
                key = key._replace(shapes=None)
            entry = self._entries.setdefault(key, [0, 0])
        entry[0] += calls
        entry[1] += flops

    @property
    def total(self) -> int:
        """FLOPs of matrix products, convolutions and attention. A multiply-add is 2."""
        return sum(self.by_phase.values())

    @property
    def by_phase(self) -> dict[str, int]:
        return self._grouped("phase")

    @property
    def by_kernel(self) -> dict[str, int]:
        return self._grouped("name")

    @property
    def unknown(self) -> list[str]:
        """Operators that could not be classified. The count is whole when there are none."""
        return sorted({key.name for key in list(self._entries) if key.kind == "unknown"})

    @property
    def launches(self) -> list[Launch]:
        entries = list(self._entries.items())
        return [Launch(**key._asdict(), calls=calls, flops=flops) for key, (calls, flops) in entries]

    def _grouped(self, field: str) -> dict[str, int]:
        sums: Counter[str] = Counter()
        for key, (_, flops) in list(self._entries.items()):
            if flops:
                sums[getattr(key, field)] += flops
        return dict(sums)

    def __repr__(self) -> str:
        return f"Ledger(total={self.total}, by_phase={self.by_phase}, unknown={self.unknown})"
