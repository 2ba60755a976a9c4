"""Launches that are kept aside and booked later: a pass that searches share, or one that a graph replays."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgcg.flops.ledger import Key, Ledger


class Measure(StrEnum):
    """What the work of a launch is proportional to."""

    ROWS = auto()
    KEYS = auto()  # those that attention's rows see
    PAIRS = auto()  # in the screen: a window's rows times the later rows that see them
    BACKWARD_PRODUCTS = auto()  # in attention's backward pass
    DISTINCT_TOKENS = auto()


class Shares(NamedTuple):
    """How the work of a launch divides among those who pay for it."""

    measure: Measure
    amounts: tuple[int, ...]  # of that measure, one for each payer
    window: int | None = None  # the sliding window that limits it


class Account(NamedTuple):
    """Where one thread's work is booked at some moment."""

    ledgers: tuple[Ledger, ...]
    phase: str


def _divided(flops: int, shares: Shares | None, payers: int) -> list[int]:
    """Whole numbers that sum to `flops`."""
    amounts = shares.amounts if shares else (1,) * payers
    total = max(1, sum(amounts))
    parts = [flops * amount // total for amount in amounts]
    parts[0] += flops - sum(parts)
    return parts


class Tally:
    def __init__(self) -> None:
        self.shares: Shares | None = None  # of the launches to come; None is evenly
        self._entries: defaultdict[tuple[Key, Shares | None], list[int]] = defaultdict(lambda: [0, 0])

    def add(self, key: Key, flops: int, calls: int = 1) -> None:
        entry = self._entries[key, self.shares]
        entry[0] += calls
        entry[1] += flops

    def entries(self) -> list[tuple[Key, Shares | None, int, int]]:
        """With the calls and the FLOPs of each."""
        return [(key, shares, calls, flops) for (key, shares), (calls, flops) in self._entries.items()]

    def divided(self, payers: int) -> Iterator[tuple[Key, int, NDArray[np.int64]]]:
        """Each kind of launch, its calls, and each payer's FLOPs."""
        for key, shares, calls, flops in self.entries():
            parts = _divided(flops, shares, payers) if flops else [0] * payers
            yield key, calls, np.array(parts, np.int64)

    def book(self, accounts: Sequence[Account]) -> None:
        """A ledger that several of the accounts hold gets each launch once, with all their shares."""
        payers: defaultdict[tuple[Ledger, str], list[int]] = defaultdict(list)
        for number, (ledgers, phase) in enumerate(accounts):
            for ledger in ledgers:
                payers[ledger, phase].append(number)
        calls: Counter[Key] = Counter()
        flops: dict[Key, list[int]] = {}
        for (key, shares), (count, total) in self._entries.items():
            calls[key] += count
            parts = _divided(total, shares, len(accounts))
            flops[key] = [a + b for a, b in zip(parts, flops[key], strict=True)] if key in flops else parts
        for (ledger, phase), numbers in payers.items():
            for key, parts in flops.items():
                ledger._add(key._replace(phase=phase), sum(parts[n] for n in numbers), calls[key])
