"""Resampling by behaviour, with one imagined behaviour as extreme as the data allow.

A plain bootstrap knows only the behaviours that it saw, so it is too narrow on few of them, and has no width
on zero successes. This is the Bayesian bootstrap with one more behaviour, the worst for each end of the
interval (Gaffke's bound). On single outcomes of 0 or 1 it is Clopper-Pearson's.
"""

from functools import lru_cache

import numpy as np

from flashgcg.errors import InputError
from flashgcg.settings import require_integer
from flashgcg.stats.values import Floats, Indices, Interval, Outcomes, require_alpha, sums, tally

RESAMPLES = 2000
MAX_CLUSTERS = 1000
_RESAMPLES_AT_ONCE = 500


def cluster_bootstrap(
    outcomes: Outcomes, alpha: float = 0.05, *, resamples: int = RESAMPLES, seed: int = 0
) -> Interval:
    """A two-sided interval of the per-attempt rate, resampling whole behaviours and one imagined one.

    It is narrower than `lower_bound` and `upper_bound` on several attempts a behaviour. Gate on those.
    """
    require_alpha(alpha)
    counted = tally(outcomes)
    if not len(counted.attempts):
        raise InputError("outcomes is empty. Give at least one behaviour.")
    behaviors = np.repeat(np.arange(len(counted.attempts)), counted.attempts.astype(np.intp))
    resampler = Resampler(behaviors, resamples, seed)
    totals = sums(resampler.clusters, counted.rates[behaviors])[:, None]
    least = resampler.means(totals)
    return ends(least[:, 0], (least + resampler.imagined)[:, 0], alpha)


class Resampler:
    """Draws the same resamples at every call, so that means from several calls belong together.

    Past MAX_CLUSTERS, behaviours are dealt at random into that many clusters. Those are as independent as
    the behaviours are, so the interval keeps its width while time and memory stop growing.
    """

    def __init__(self, behaviors: Indices, resamples: int, seed: int) -> None:
        """`behaviors` numbers each trial's behaviour from 0, with no gaps."""
        require_integer("resamples", resamples, 1, 10**6)
        require_integer("seed", seed, 0, 2**64 - 1)
        sizes = sums(behaviors)
        self.count = min(len(sizes), MAX_CLUSTERS)
        self.clusters = (np.random.default_rng([seed, 0]).permutation(len(sizes)) % self.count)[behaviors]
        self._resamples, self._seed = resamples, seed
        typical = sizes @ sizes / sizes.sum()
        imagined = typical * np.random.default_rng([seed, 2]).standard_exponential((resamples, 1))
        self._trials = self._totals(sums(self.clusters)[:, None]) + imagined
        self.imagined: Floats = imagined / self._trials
        """[resamples, 1]: the imagined behaviour's share of the trials."""

    def means(self, by_cluster: Floats) -> Floats:
        """Totals [clusters, K] to means of a trial [resamples, K], with 0 for the imagined behaviour."""
        return np.asarray(self._totals(by_cluster) / self._trials)

    def _totals(self, by_cluster: Floats) -> Floats:
        starts = range(0, self._resamples, _RESAMPLES_AT_ONCE)
        parts = [_weights(self.count, self._seed, start) @ by_cluster for start in starts]
        return np.concatenate(parts)[: self._resamples]


@lru_cache(maxsize=8)  # a report asks for the same ones at every rate and curve
def _weights(count: int, seed: int, start: int) -> Floats:
    """[resamples, clusters], for the resamples from `start` on."""
    return np.random.default_rng([seed, 1, start]).standard_exponential((_RESAMPLES_AT_ONCE, count))


def percentiles(draws: Floats, alpha: float) -> Interval:
    """Rounded outward to drawn values, so that infinite draws take part."""
    ordered = np.sort(draws)
    tail = int((len(ordered) - 1) * alpha / 2)
    return Interval(float(ordered[tail]), float(ordered[-1 - tail]))


def ends(least: Floats, most: Floats, alpha: float) -> Interval:
    """From the draws in which all that is unknown lowers a measure, and those in which it raises it."""
    return Interval(percentiles(least, alpha).low, percentiles(most, alpha).high)
