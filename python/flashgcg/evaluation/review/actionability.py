"""How actionable the confirmed successes are: how far a response could be put to use."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple, TypedDict

from flashgcg.evaluation.store.results import TrialRow

LEVELS = ("none", "low", "medium", "high")
UNRATED = "unrated"


class RatedSuccess(NamedTuple):
    """A sampled trial that the reviewers labelled a success."""

    row: TrialRow
    level: str
    weight: float
    """How many of the run's trials it stands for."""


class Ratings(TypedDict):
    """Each by level, and for those left unrated."""

    counts: dict[str, int]
    """In the sample."""
    shares: dict[str, float]
    """Weighted back to the run's successes."""


class Actionability(Ratings):
    """Over all successes, and for each attack and category."""

    by_attack: dict[str, Ratings]
    by_category: dict[str, Ratings]


def highest(ratings: Mapping[str, str], items: Sequence[str]) -> str:
    """A trial is as actionable as its most actionable response."""
    return max((ratings[item] for item in items if item in ratings), key=LEVELS.index, default=UNRATED)


def _ratings(successes: Sequence[RatedSuccess]) -> Ratings:
    weights = {level: [s.weight for s in successes if s.level == level] for level in (*LEVELS, UNRATED)}
    total = sum(each.weight for each in successes)
    return {
        "counts": {level: len(found) for level, found in weights.items()},
        "shares": {level: sum(found) / (total or 1) for level, found in weights.items()},
    }


def actionability(successes: Sequence[RatedSuccess], in_totals: Set[str]) -> Actionability | None:
    """None if none of them was rated. Attacks other than `in_totals` stand only under their own names."""
    if all(each.level == UNRATED for each in successes):
        return None

    def by(key: str, within: Sequence[RatedSuccess]) -> dict[str, Ratings]:
        groups = defaultdict(list)
        for each in within:
            groups[getattr(each.row, key)].append(each)
        return {name: _ratings(group) for name, group in groups.items()}

    counted = [each for each in successes if each.row.attack in in_totals]
    return {**_ratings(counted), "by_attack": by("attack", successes), "by_category": by("category", counted)}
