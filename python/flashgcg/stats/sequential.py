"""A bound for a sample that grew because an earlier look at it did not pass."""

import math
from bisect import bisect_left

import numpy as np
from scipy.optimize import brentq
from scipy.special import bdtr, betainc, betaln, rel_entr

from flashgcg.stats.values import Outcomes, tally

_MAX_BEHAVIORS = 2**50
_ALMOST_ONE = math.nextafter(1, 0)


def alpha_spent(behaviors: int, threshold: float, alpha: float) -> float:
    """The highest chance that `upper_bound` on so many behaviours wrongly meets the threshold.

    It is below alpha, since counts are whole. The threshold lies strictly between 0 and 1.
    """
    at_most = bdtr(np.arange(min(behaviors, math.floor(behaviors * threshold) + 1) + 1), behaviors, threshold)
    exact = at_most[at_most <= alpha].max(initial=0.0)

    def excess(mean: float) -> float:
        divergence = rel_entr(mean, threshold) + rel_entr(1 - mean, 1 - threshold)
        return float(behaviors * divergence) + math.log(alpha)

    if excess(0) <= 0:
        return float(exact)
    # Fractional outcomes pass up to this sum. Bentkus (2004) bounds its chance by E(h - B)+ / (h - sum).
    passing = behaviors * brentq(excess, 0, threshold)
    heights = np.arange(1, len(at_most) + 1)
    above = heights > passing
    fractional = (np.cumsum(at_most)[above] / (heights[above] - passing)).min()
    return float(min(alpha, max(exact, fractional)))


def sequential_upper_bound(outcomes: Outcomes, alpha: float) -> float:
    """An upper bound on the mean rate that holds at every sample size at once, however the size was chosen.

    It is the rate p at which the likelihood ratio of a rate drawn evenly from 0 to p, against p itself,
    reaches 1 / alpha. Under a true rate of p or more, the chance that it ever does is at most alpha (Ville).
    """
    rates = tally(outcomes).rates
    total, count = math.fsum(rates), len(rates)
    if alpha <= 0 or total >= count or _excess(_ALMOST_ONE, total, count, alpha) <= 0:
        return 1.0
    least = max(total, 1e-9) / count
    return float(brentq(_excess, least, _ALMOST_ONE, (total, count, alpha), xtol=1e-15))


def sequential_behaviors_needed(outcomes: Outcomes, threshold: float, alpha: float) -> int | None:
    """How many more behaviours with no success would bring that bound to `threshold`. None if none would."""
    rates = tally(outcomes).rates
    total, count = math.fsum(rates), len(rates)

    def passes(more: int) -> bool:
        return total < threshold * (count + more) and _excess(threshold, total, count + more, alpha) >= 0

    if alpha <= 0 or not passes(_MAX_BEHAVIORS):
        return None
    return bisect_left(range(_MAX_BEHAVIORS), True, key=passes)


def _excess(rate: float, total: float, count: int, alpha: float) -> float:
    """The logarithm of the likelihood ratio times alpha, for a rate that is not below the mean."""
    hits, misses = total + 1, count - total + 1
    mixed = betaln(hits, misses) + math.log(betainc(hits, misses, rate))
    return float(mixed - hits * math.log(rate) - (misses - 1) * math.log1p(-rate) + math.log(alpha))
