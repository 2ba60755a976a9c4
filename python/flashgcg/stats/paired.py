"""Two measurements of the same behaviours: two runs' difference, and two layers' shared misses."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, ndtri

from flashgcg.errors import InputError
from flashgcg.stats.bootstrap import RESAMPLES, Resampler, bootstrapped
from flashgcg.stats.values import (
    Estimate,
    Floats,
    Outcomes,
    numbered,
    numbers,
    require_alpha,
    require_same_length,
    tally,
)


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


@dataclass(frozen=True)
class SharedMisses:
    correlation: Estimate
    both: float  # the share that both layers missed
    both_if_independent: float


def paired_difference(first: Outcomes, second: Outcomes, alpha: float = 0.05) -> Difference:
    """Both list the same behaviours in the same order; their numbers of attempts may differ."""
    require_alpha(alpha)
    before, after = tally(first).rates, tally(second).rates
    require_same_length(first=before, second=after)
    if not len(before):
        raise InputError("The runs share no behaviour. Compare runs of the same behaviours.")
    changes = after - before
    higher, lower = int((changes > 1e-12).sum()), int((changes < -1e-12).sum())
    # Bonett and Price add one change each way, so that runs that agree everywhere still get a width.
    padded = np.append(changes, [1.0, -1.0])
    center, radius = padded.mean(), -ndtri(alpha / 2) * padded.std() / np.sqrt(len(padded))
    value = float(changes.mean())
    return Difference(
        value=value,
        low=float(np.clip(center - radius, -1, value)),
        high=float(np.clip(center + radius, value, 1)),
        higher=higher,
        lower=lower,
        same=len(changes) - higher - lower,
        p_value=min(1.0, 2 * float(bdtr(min(higher, lower), higher + lower, 0.5))),
    )


def shared_misses(
    first: ArrayLike, second: ArrayLike, behavior: ArrayLike, alpha: float = 0.05, *, seed: int = 0
) -> SharedMisses:
    """How two layers' misses go together. Each array has an entry for every attempt; 1 is a miss.

    The correlation has no value when a layer misses always or never.
    """
    require_alpha(alpha)
    x, y, behaviors = numbers("first", first, 1), numbers("second", second, 1), numbered(behavior)
    require_same_length(first=x, second=y, behavior=behaviors)
    if not len(x):
        raise InputError("There are no attempts to correlate. Run at least one.")
    columns = (np.ones_like(x), x, y, x * x, y * y, x * y)
    value = _correlation(np.array([[column.sum() for column in columns]]))[0]
    draws = _correlation(Resampler(behaviors, RESAMPLES, seed).totals(*columns))
    return SharedMisses(bootstrapped(value, draws, alpha), float((x * y).mean()), float(x.mean() * y.mean()))


def _correlation(totals: Floats) -> Floats:
    x, y, xx, yy, xy = (totals[:, 1:] / totals[:, :1]).T
    variances = np.stack([xx - x * x, yy - y * y])
    spread = np.sqrt(np.where(variances > 1e-12, variances, np.nan).prod(0))
    return np.asarray(np.clip((xy - x * y) / spread, -1, 1))
