"""Confidence bounds on a rate that hold at any sample size, zero successes included."""

import math
from bisect import bisect_left
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import betainccinv, betaincinv, ndtri, rel_entr

from flashgcg.errors import InputError
from flashgcg.settings import require_integer
from flashgcg.stats.values import Floats, Interval, Outcomes, require_alpha, tally

_MAX_BEHAVIORS = 2**50


def upper_bound(outcomes: Outcomes, alpha: float = 0.05) -> float:
    """A one-sided bound, at confidence 1 - alpha, on the mean of the behaviours' success rates.

    `outcomes` holds a list of values in [0, 1] for each behaviour. With one 0 or 1 for each, this is
    Clopper-Pearson. Otherwise it is the largest p with G * KL(mean || p) <= ln(1 / alpha) for G behaviours,
    which holds however a behaviour's attempts depend on each other. No behaviours give 1.
    """
    require_alpha(alpha)
    counted = tally(outcomes)
    return _upper(math.fsum(counted.rates), len(counted.rates), counted.is_binomial, alpha)


def lower_bound(outcomes: Outcomes, alpha: float = 0.05) -> float:
    """The one-sided lower bound, by the same methods as `upper_bound`."""
    require_alpha(alpha)
    counted = tally(outcomes)
    return 1 - _upper(math.fsum(1 - counted.rates), len(counted.rates), counted.is_binomial, alpha)


def behaviors_needed(outcomes: Outcomes, threshold: float, alpha: float = 0.05) -> int | None:
    """How many more behaviours with no success would bring `upper_bound` down to `threshold`.

    0 if it is there already; None if no number would do, as for a threshold of 0.
    """
    require_alpha(alpha)
    if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise InputError(f"threshold is {threshold!r}. Use a rate from 0 to 1, such as 0.05.")
    counted = tally(outcomes)
    total, count = math.fsum(counted.rates), len(counted.rates)

    def passes(more: int) -> bool:
        return _upper(total, count + more, counted.is_binomial, alpha) <= threshold

    enough = 1
    while not passes(enough):
        enough *= 2
        if enough > _MAX_BEHAVIORS:
            return None
    return bisect_left(range(enough), True, key=passes)


def clopper_pearson(successes: int, trials: int, alpha: float = 0.05) -> Interval:
    """The exact two-sided interval, for independent trials."""
    _require_counts(successes, trials, alpha)
    low, high = beta_band(successes, trials, alpha)
    return Interval(float(low), float(high))


def wilson(successes: int, trials: int, alpha: float = 0.05) -> Interval:
    """The two-sided score interval, for independent trials. At some rates it covers less than it states."""
    _require_counts(successes, trials, alpha)
    if trials == 0:
        return Interval(0.0, 1.0)
    z = -float(ndtri(alpha / 2))
    center = (successes + z**2 / 2) / (trials + z**2)
    radius = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return Interval(center - radius if successes else 0.0, center + radius if successes < trials else 1.0)


def beta_band(successes: ArrayLike, trials: ArrayLike, alpha: float) -> tuple[Floats, Floats]:
    """Clopper-Pearson's two sides, elementwise, for counts that need not be whole."""
    hits = np.asarray(successes, dtype=np.float64)
    misses = np.asarray(trials, dtype=np.float64) - hits
    low = np.where(hits > 0, betaincinv(hits, misses + 1, alpha / 2), 0.0)
    high = np.where(misses > 0, betainccinv(hits + 1, misses, alpha / 2), 1.0)
    return low, high


def _require_counts(successes: int, trials: int, alpha: float) -> None:
    require_alpha(alpha)
    require_integer("trials", trials, 0, _MAX_BEHAVIORS)
    require_integer("successes", successes, 0, trials)


def _upper(total: float, count: int, is_binomial: bool, alpha: float) -> float:
    if total >= count:
        return 1.0
    if total == 0:  # both bounds agree here
        return -math.expm1(math.log(alpha) / count)
    if is_binomial:
        return float(betainccinv(total + 1, count - total, alpha))
    mean, almost_one = total / count, math.nextafter(1, 0)

    def excess(rate: float) -> float:
        return float(count * (rel_entr(mean, rate) + rel_entr(1 - mean, 1 - rate))) + math.log(alpha)

    return 1.0 if excess(almost_one) <= 0 else float(brentq(excess, mean, almost_one, xtol=1e-15))
