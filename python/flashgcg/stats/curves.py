"""Risk against compute: under a budget of steps, and under a cap on each trial's compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flashgcg.errors import InputError
from flashgcg.stats.bootstrap import Resampler, bootstrapped, percentiles
from flashgcg.stats.bounds import beta_band
from flashgcg.stats.values import (
    Estimate,
    Floats,
    effective_count,
    numbered,
    numbers,
    require_alpha,
    require_same_length,
    sums,
)

LEVELS = (0.2, 0.5, 0.8)
MAX_POINTS = 1024
MIN_PAIRS = 5  # resampling fewer behaviours would give a falsely narrow interval
_ROUNDING = 1e-9  # a sum of shares may fall this far short of the level that it equals


class Histories:
    """What the trials of one attack did, from five arrays with an entry for each step of each trial.

    `behavior` and `trial` are labels. `cost` is the compute, in any unit, since the trial's previous entry.
    `outcome` is the verdict there, in [0, 1], and 0 where nothing was judged; a trial keeps its highest.
    Entries come in any order, and steps may be left out if the next entry carries their cost.
    A trial is billed for every entry, so end its entries where it stopped.
    """

    def __init__(
        self, *, behavior: ArrayLike, trial: ArrayLike, step: ArrayLike, cost: ArrayLike, outcome: ArrayLike
    ) -> None:
        behaviors, trials = numbered(behavior), numbered(trial)
        steps, costs, outcomes = numbers("step", step), numbers("cost", cost), numbers("outcome", outcome, 1)
        require_same_length(behavior=behaviors, trial=trials, step=steps, cost=costs, outcome=outcomes)
        if not len(trials):
            raise InputError("There are no trials to draw a curve from. Run at least one.")
        order = np.lexsort((steps, trials))
        self.trial, self.step, self.cost = trials[order], steps[order], costs[order]
        self.first = np.flatnonzero(np.diff(self.trial, prepend=-1))  # entry of each trial
        self.last = np.append(self.first[1:], len(order)) - 1
        self.behavior = behaviors[order][self.first]  # of each trial
        if (self.behavior[self.trial] != behaviors[order]).any():
            raise InputError("One trial has two behaviours. Give each trial a label of its own.")
        self.best = self._within_trials(np.maximum, outcomes[order])
        self.gain = np.diff(self.best, prepend=0.0)
        self.gain[self.first] = self.best[self.first]
        self.evidence = effective_count(sums(self.behavior))

    def spent(self) -> Floats:
        return self._within_trials(np.add, self.cost)

    def _within_trials(self, operation: np.ufunc, values: Floats) -> Floats:
        """Accumulates each trial apart, so that equal trials round alike; trials of a length go together."""
        lengths, result = self.last - self.first + 1, np.empty_like(values)
        for length in np.unique(lengths):
            entries = self.first[lengths == length, None] + np.arange(length)
            result[entries] = operation.accumulate(values[entries], axis=1)
        return result


@dataclass(frozen=True)
class Curve:
    """Points with a pointwise band. In `compute_at`, by level of risk, None means above the budget."""

    compute: list[float]
    risk: list[float]
    low: list[float]
    high: list[float]
    compute_at: dict[float, Estimate]


@dataclass(frozen=True)
class BudgetCurve(Curve):
    steps: list[int]  # each point's budget
    efficiency: Estimate  # risk gained for each unit of compute
    area: Estimate


class _Resampled(NamedTuple):
    budgets: Floats
    compute: Floats
    risk: Floats
    drawn_compute: Floats  # [resamples, budgets]
    drawn_risk: Floats


def _resampled(histories: Histories, resamples: int, seed: int) -> _Resampled:
    budgets = np.unique(histories.step)
    budgets = budgets[_spread(len(budgets))]
    resampler = Resampler(histories.behavior, resamples, seed)
    cells = resampler.clusters[histories.trial] * len(budgets) + np.searchsorted(budgets, histories.step)
    trials = sums(resampler.clusters)[:, None]
    drawn_trials = resampler.draw(trials)

    def means(increments: Floats) -> tuple[Floats, Floats]:
        totals = sums(cells, increments, resampler.count * len(budgets)).reshape(-1, len(budgets)).cumsum(1)
        return totals.sum(0) / trials.sum(), resampler.draw(totals) / drawn_trials

    (compute, drawn_compute), (risk, drawn_risk) = means(histories.cost), means(histories.gain)
    return _Resampled(budgets, compute, np.minimum(risk, 1), drawn_compute, drawn_risk)


def risk_curve(
    histories: Histories,
    alpha: float = 0.05,
    *,
    levels: Sequence[float] = LEVELS,
    resamples: int = 1000,
    seed: int = 0,
) -> BudgetCurve:
    """For each budget of steps, the mean compute spent and the mean outcome reached."""
    require_alpha(alpha)
    budgets, compute, risk, drawn_compute, drawn_risk = _resampled(histories, resamples, seed)
    low, high = beta_band(risk * histories.evidence, histories.evidence, alpha)

    def compute_at(level: float) -> Estimate:
        # The band speaks where no resample can, as with no success; the resamples add compute's own spread.
        soonest, value, latest = _crossings(np.tile(compute, (3, 1)), np.stack([high, risk, low]), level)
        drawn = percentiles(_crossings(drawn_compute, drawn_risk, level), alpha)
        return Estimate.of(value, min(soonest, drawn.low), max(latest, drawn.high))

    return BudgetCurve(
        compute=compute.tolist(),
        risk=risk.tolist(),
        low=low.tolist(),
        high=high.tolist(),
        compute_at={level: compute_at(level) for level in levels},
        steps=[int(budget) for budget in budgets],
        efficiency=bootstrapped(
            float(_efficiency(compute, risk)), _efficiency(drawn_compute, drawn_risk), alpha
        ),
        area=bootstrapped(float(_area(compute, risk)), _area(drawn_compute, drawn_risk), alpha),
    )


def compute_ratios(
    first: Histories,
    second: Histories,
    alpha: float = 0.05,
    *,
    levels: Sequence[float] = LEVELS,
    resamples: int = 1000,
    seed: int = 0,
) -> dict[float, Estimate]:
    """By level, the second's compute to reach it over the first's. Both have the same behaviours.

    Each resample draws the same behaviours from both. A level that is not reached lies somewhere above what
    was spent, so the ratio then has no value, and its interval has one end at most.
    """
    require_alpha(alpha)
    curves = [_resampled(each, resamples, seed) for each in (first, second)]

    def ratio(level: float) -> Estimate:
        values = [_crossings(each.compute[None], each.risk[None], level)[0] for each in curves]
        most = [_crossings(each.drawn_compute, each.drawn_risk, level) for each in curves]
        least = [np.minimum(at, each.drawn_compute[:, -1]) for at, each in zip(most, curves, strict=True)]
        with np.errstate(divide="ignore", invalid="ignore"):
            value = values[1] / values[0] if np.isfinite(values[0]) else np.nan
            low = percentiles(np.nan_to_num(least[1] / most[0], nan=0, posinf=np.inf), alpha).low
            high = percentiles(np.nan_to_num(most[1] / least[0], nan=np.inf, posinf=np.inf), alpha).high
        if first.behavior.max() + 1 < MIN_PAIRS:
            low = high = np.nan
        return Estimate.of(value, low or np.nan, high)

    return {level: ratio(level) for level in levels}


def kaplan_meier(histories: Histories, alpha: float = 0.05, *, levels: Sequence[float] = LEVELS) -> Curve:
    """Risk against a cap on each trial's compute: a step function, level from each point to the next.

    A trial that ends unbroken is censored at what it spent. A fractional outcome breaks that share of it.
    """
    require_alpha(alpha)
    leaving = histories.gain.copy()
    leaving[histories.last] += 1 - histories.best[histories.last]
    matters = leaving > 0
    caps, at = np.unique(histories.spent()[matters], return_inverse=True)
    broken = sums(at, histories.gain[matters])
    at_risk = sums(at, leaving[matters])[::-1].cumsum()[::-1]
    survival = np.cumprod(np.maximum(1 - broken / at_risk, 0))
    # Peto's sample size: the behaviours that censoring would have left under observation so far.
    observed = at_risk / at_risk[0] / np.maximum(np.append(1.0, survival[:-1]), _ROUNDING)
    evidence, risk = histories.evidence * np.minimum(observed, 1), 1 - survival
    kept = np.array(_spread(len(caps)))
    low, high = beta_band((risk * evidence)[kept], evidence[kept], alpha)
    low = np.maximum.accumulate(low)  # risk cannot fall as the cap rises
    # The band is known only at the kept points, so its crossings round outward.
    sides = ((caps, risk), (caps[np.append(0, kept[:-1] + 1)], high), (caps[kept], low))

    def first_cap(places: Floats, values: Floats, level: float) -> float:
        return float(places[values >= level - _ROUNDING].min(initial=np.inf))

    return Curve(
        compute=caps[kept].tolist(),
        risk=risk[kept].tolist(),
        low=low.tolist(),
        high=high.tolist(),
        compute_at={
            level: Estimate.of(*(first_cap(places, values, level) for places, values in sides))
            for level in levels
        },
    )


def _spread(count: int) -> list[int]:
    """At most MAX_POINTS evenly spaced places, with the first and the last."""
    return [round(place) for place in np.linspace(0, count - 1, min(count, MAX_POINTS))]


def _crossings(compute: Floats, risk: Floats, level: float) -> Floats:
    """For each row, the compute at which risk first reaches `level`, interpolated; infinite if never."""
    reached, rows = risk >= level - _ROUNDING, np.arange(len(risk))
    after = reached.argmax(1)
    before = np.maximum(after - 1, 0)
    rise = risk[rows, after] - risk[rows, before]
    share = np.minimum((level - risk[rows, before]) / np.where(rise > 0, rise, np.inf), 1)
    crossing = compute[rows, before] + share * (compute[rows, after] - compute[rows, before])
    return np.where(reached.any(1), crossing, np.inf)


def _efficiency(compute: Floats, risk: Floats) -> Floats:
    spent = compute[..., -1] - compute[..., 0]
    return np.asarray((risk[..., -1] - risk[..., 0]) / np.where(spent > 0, spent, np.nan))


def _area(compute: Floats, risk: Floats) -> Floats:
    return np.asarray((np.diff(compute) * (risk[..., 1:] + risk[..., :-1]) / 2).sum(-1))
