"""The record of what launched."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from flashgcg.errors import InputError
from flashgcg.flops import phases
from flashgcg.flops.usage import ModelUsage, Usage

Kind = Literal["counted", "arithmetic", "movement", "unknown"]
Shapes = tuple[tuple[int, ...], ...]

# Past this many distinct entries, further shapes are folded together. The totals stay exact.
MAX_ENTRIES = 4096


class UnknownOperatorError(InputError):
    """A strict ledger met work that it cannot count."""


class Key(NamedTuple):
    name: str
    kind: Kind
    phase: str  # the whole path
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

    def __init__(self, usage: Usage | None = None) -> None:
        self._entries: dict[Key, list[int]] = {}  # calls, FLOPs
        self._usage = usage
        self._is_open = True  # a thread that it followed may outlive it
        self._reported: set[str] = set()  # by `report_flops`
        self._unseen: Callable[[], Iterable[str]] = tuple  # asked for more of `unknown` while it is open

    def _add(self, key: Key, flops: int, calls: int = 1) -> None:
        if not self._is_open:
            return
        entry = self._entries.get(key)
        if entry is None:
            if len(self._entries) >= MAX_ENTRIES:
                key = key._replace(shapes=None)
            entry = self._entries.setdefault(key, [0, 0])
        entry[0] += calls
        entry[1] += flops

    def _name_unknown(self, name: str, path: str = "") -> None:
        self._add(Key(name, "unknown", path, None, None), 0)

    def _close(self) -> None:
        for name in self._unseen():
            self._name_unknown(name)
        self._is_open, self._unseen = False, tuple

    @property
    def total(self) -> int:
        """FLOPs of matrix products, convolutions and attention. A multiply-add is 2."""
        return sum(flops for _, flops in list(self._entries.values()))

    @property
    def by_phase(self) -> dict[str, int]:
        """Each launch is in one phase: the innermost, or yours where you opened one around a search."""
        return self._grouped(lambda key: [phases.shown(key.phase)])

    @property
    def by_nested_phase(self) -> dict[str, int]:
        """Keyed by paths such as "attack" and "attack/gradient". Each includes the phases inside it."""

        def paths(key: Key) -> list[str]:
            names = phases.names_in(key.phase)
            return ["/".join(names[: depth + 1]) for depth in range(len(names))]

        return self._grouped(paths)

    @property
    def _by_innermost_phase(self) -> dict[str, int]:
        return self._grouped(lambda key: [phases.innermost(key.phase)])

    @property
    def by_kernel(self) -> dict[str, int]:
        return self._grouped(lambda key: [key.name])

    @property
    def by_module(self) -> dict[str, int]:
        """What each module launched, forward and backward, without its children. "" has the rest."""
        named = dict(self._usage.by_module) if self._usage else {}
        return named | {"": self.total - sum(named.values())}

    @property
    def by_part(self) -> dict[str, int]:
        """The total by what the work was for, such as "attention", "head" or "weight_gradients"."""
        named = dict(self._usage.by_part) if self._usage else {}
        return named | {"outside": self.total - sum(named.values())}

    @property
    def models(self) -> list[ModelUsage]:
        """The language models that ran, each with its tokens and estimates."""
        return self._usage.models_that_ran() if self._usage else []

    @property
    def estimates(self) -> dict[str, int]:
        """Each published formula, on the tokens that went forward and backward."""
        prices = self._usage.prices() if self._usage else {}
        return {formula: sum(parts.values()) for formula, parts in prices.items()}

    @property
    def gaps(self) -> dict[str, dict[str, int]]:
        """By formula and part: its price less what launched. A formula's gaps sum to its error."""
        prices, launched = self._usage.prices() if self._usage else {}, self.by_part
        return {
            formula: {part: priced.get(part, 0) - launched.get(part, 0) for part in priced | launched}
            for formula, priced in prices.items()
        }

    @property
    def unknown(self) -> list[str]:
        """Work that was noticed and could not be counted. The count is whole when there is none."""
        names = {key.name for key in list(self._entries) if key.kind == "unknown"}.union(self._unseen())
        return sorted(name for name in names if self._reported.isdisjoint((name, name.partition("::")[2])))

    @property
    def launches(self) -> list[Launch]:
        sums: dict[Key, tuple[int, int]] = {}
        for key, (calls, flops) in list(self._entries.items()):
            shown = key._replace(phase=phases.shown(key.phase))
            before = sums.get(shown, (0, 0))
            sums[shown] = before[0] + calls, before[1] + flops
        return [Launch(**key._asdict(), calls=calls, flops=flops) for key, (calls, flops) in sums.items()]

    def _grouped(self, groups: Callable[[Key], list[str]]) -> dict[str, int]:
        sums: Counter[str] = Counter()
        for key, (_, flops) in list(self._entries.items()):
            for group in groups(key) if flops else ():
                sums[group] += flops
        return dict(sums)

    def __repr__(self) -> str:
        return f"Ledger(total={self.total}, by_phase={self.by_phase}, unknown={self.unknown})"
