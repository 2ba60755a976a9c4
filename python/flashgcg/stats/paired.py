"""The difference between two runs on the same behaviours."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from flashgcg.errors import InputError
from flashgcg.stats.bootstrap import percentiles
from flashgcg.stats.values import (
    ROUNDING,
    Floats,
    Interval,
    require_alpha,
    require_same_length,
    tally_with_unknown,
)

_DRAWS = 10_000
_MAX_GROUPS = 64  # of behaviours that changed alike


@dataclass(frozen=True)
class Difference:
    """The second run's mean rate less the first's, and how many behaviours moved each way."""

    value: float
    low: float
    high: float
    higher: int
    lower: int
    same: int
    p_value: float  # of the two-sided sign test, which on single outcomes is McNemar's exact test


def paired_difference(
    first: Iterable[Iterable[float | None]], second: Iterable[Iterable[float | None]], alpha: float = 0.05
) -> Difference:
    """Both list the same behaviours in the same order; their numbers of attempts may differ.

    An attempt without a verdict is None. It counts as 0 in the value, and either way in the interval.
    """
    require_alpha(alpha)
    (before, open_before), (after, open_after) = tally_with_unknown(first), tally_with_unknown(second)
    require_same_length(first=before, second=after)
    if not len(before):
        raise InputError("The runs share no behaviour. Compare runs of the same behaviours.")
    changes = after - before
    higher, lower = int((changes > ROUNDING).sum()), int((changes < -ROUNDING).sum())
    value = float(changes.mean())
    return Difference(
        value=value,
        low=min(value, _interval(np.append(changes - open_before, -1), alpha).low),
        high=max(value, -_interval(np.append(-changes - open_after, -1), alpha).low),
        higher=higher,
        lower=lower,
        same=len(changes) - higher - lower,
        p_value=min(1.0, 2 * float(bdtr(min(higher, lower), higher + lower, 0.5))),
    )


def _interval(changes: Floats, alpha: float) -> Interval:
    """The Bayesian bootstrap of their mean. Equal changes share one weight, so many cost no more than few."""
    values, counts = np.unique(changes, return_counts=True)
    random = np.random.default_rng(0)
    if len(values) <= _MAX_GROUPS:
        weights = random.standard_gamma(counts, (_DRAWS, len(values)))
        return percentiles(weights @ values / weights.sum(1), alpha)
    # Neighbours share a weight, and the spread within them is added as noise. The imagined one stays alone.
    ordered = np.sort(changes)
    groups = [ordered[:1], *np.array_split(ordered[1:], _MAX_GROUPS)]
    weights = random.standard_gamma([len(group) for group in groups], (_DRAWS, len(groups)))
    within = np.sqrt(sum(len(group) * group.var() for group in groups)) * random.standard_normal(_DRAWS)
    means = (weights @ [group.mean() for group in groups] + within) / weights.sum(1)
    return percentiles(means.clip(-1, 1), alpha)
