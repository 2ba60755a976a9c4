"""Resampling by behaviour, which keeps each behaviour's attempts together."""

from functools import lru_cache

import numpy as np

from flashgcg.errors import InputError
from flashgcg.settings import require_integer
from flashgcg.stats.values import Estimate, Floats, Indices, Interval, Outcomes, require_alpha, sums, tally

RESAMPLES = 2000
MAX_CLUSTERS = 1000
_RESAMPLES_AT_ONCE = 500


def cluster_bootstrap(
    outcomes: Outcomes, alpha: float = 0.05, *, resamples: int = RESAMPLES, seed: int = 0
) -> Interval:
    """The two-sided percentile interval of the per-attempt rate, resampling whole behaviours.

    With no success it is [0, 0], and with few behaviours it is too narrow. Gate on `upper_bound`.
    """
    require_alpha(alpha)
    counted = tally(outcomes)
    if not len(counted.attempts):
        raise InputError("outcomes is empty. Give at least one behaviour.")
    resampler = Resampler(np.arange(len(counted.attempts)), resamples, seed)
    totals = resampler.totals(counted.successes, counted.attempts)
    return percentiles(totals[:, 0] / totals[:, 1], alpha)


class Resampler:
    """Draws the same resamples at every call, so that totals from several calls belong together.

    Past MAX_CLUSTERS, behaviours are dealt at random into that many clusters. Those are as independent as
    the behaviours are, so the interval keeps its width while time and memory stop growing.
    """

    def __init__(self, behaviors: Indices, resamples: int, seed: int) -> None:
        """`behaviors` numbers each item's behaviour from 0, with no gaps."""
        require_integer("resamples", resamples, 1, 10**6)
        require_integer("seed", seed, 0, 2**64 - 1)
        count = int(behaviors.max()) + 1
        self.count = min(count, MAX_CLUSTERS)
        self.clusters = (np.random.default_rng([seed, 0]).permutation(count) % self.count)[behaviors]
        self._resamples, self._seed = resamples, seed

    def totals(self, *columns: Floats) -> Floats:
        """[resamples, columns]: each column, of one value an item, summed over each resample."""
        return self.draw(np.stack([sums(self.clusters, column) for column in columns], axis=1))

    def draw(self, by_cluster: Floats) -> Floats:
        """[clusters, K] to [resamples, K]."""
        starts = range(0, self._resamples, _RESAMPLES_AT_ONCE)
        parts = [_multiplicities(self.count, self._seed, start) @ by_cluster for start in starts]
        return np.concatenate(parts)[: self._resamples]


@lru_cache(maxsize=8)  # a report asks for the same ones at every rate and curve
def _multiplicities(count: int, seed: int, start: int) -> Floats:
    """[resamples, clusters]: how often each of the resamples from `start` on draws each cluster."""
    rows = _RESAMPLES_AT_ONCE
    picks = np.random.default_rng([seed, 1, start]).integers(count, size=(rows, count))
    return sums((picks + count * np.arange(rows)[:, None]).ravel(), length=rows * count).reshape(rows, count)


def percentiles(draws: Floats, alpha: float) -> Interval:
    """Rounded outward to drawn values, so that infinite draws take part."""
    ordered = np.sort(draws)
    tail = int((len(ordered) - 1) * alpha / 2)
    return Interval(float(ordered[tail]), float(ordered[-1 - tail]))


def bootstrapped(value: float, draws: Floats, alpha: float) -> Estimate:
    """Resamples that all agree, or that often have no value, give no interval rather than a false one."""
    defined = draws[np.isfinite(draws)]
    if len(defined) <= (1 - alpha) * len(draws):
        return Estimate.of(value, np.nan, np.nan)
    low, high = percentiles(defined, alpha)
    if np.isclose(low, high, rtol=1e-9, atol=0):
        return Estimate.of(value, np.nan, np.nan)
    return Estimate.of(value, low, high)
