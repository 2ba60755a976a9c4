"""Attempts that people chose. Each one is judged, and together they are no sample of anything."""

from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from flashgcg.evaluation.core.traits import AttackTraits


class SendsAll:
    """Marks an attack whose trials go on after a success, since every attempt is a finding of its own."""


class ListedAttempt(TypedDict):
    """An attempt as the manifest lists it under its behaviour, without its text."""

    number: int
    """Its place among the sheet's attempts, from 1."""
    author: str | None
    turns: int


def is_hand_picked(attack: Mapping[str, Any]) -> bool:
    """From an attack's description."""
    return AttackTraits.of(attack).hand_picked


def attempt_steps(attack: Mapping[str, Any], behavior: str) -> Iterator[tuple[ListedAttempt, range]]:
    """Each attempt on the behaviour, with the steps of its trial that send it."""
    first = 0
    for attempt in attack["attempts"][behavior]:
        yield attempt, range(first, first := first + attempt["turns"])
