"""Risk under a growing budget of steps, against the mean compute spent, and the measures read from that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flashgcg.errors import InputError
from flashgcg.stats.bootstrap import Resampler, ends
from flashgcg.stats.risk import Breaks, RiskCurve, Trials, cost_ratio
from flashgcg.stats.values import (
    ROUNDING,
    Estimate,
    Floats,
    labelled,
    numbered,
    numbers,
    require_alpha,
    require_same_length,
    sums,
    verdicts,
)

LEVELS = (0.2, 0.5, 0.8)
MAX_POINTS = 1024


class Histories:
    """What the trials of one attack did, from five arrays with an entry for each step of each trial.

    `behavior` and `trial` are labels. `cost` is the compute, in any unit, since the trial's previous entry.
    `outcome` is the verdict there, in [0, 1], and 0 where nothing was judged; a trial keeps its highest.
    Entries come in any order, and steps may be left out if the next entry carries their cost.
    A trial is billed for every entry, so end its entries where it stopped.
    A trial without a verdict has an outcome of NaN. Its costs count too, unless one of them is NaN.
    """

    def __init__(
        self,
        *,
        behavior: ArrayLike,
        trial: ArrayLike,
        step: ArrayLike,
        cost: ArrayLike,
        outcome: ArrayLike,
        names: ArrayLike | None = None,
    ) -> None:
        """With `names`, which are sorted, `behavior` holds places in them. That is quicker than labels."""
        (labels, behaviors), trials = labelled("behavior", behavior), numbered(trial)
        self._labels = labels if names is None else np.asarray(names)[labels]
        steps, costs = numbers("step", step), verdicts("cost", cost, np.inf)
        outcomes = verdicts("outcome", outcome)
        require_same_length(behavior=behaviors, trial=trials, step=steps, cost=costs, outcome=outcomes)
        if not len(trials):
            raise InputError("There are no trials to draw a curve from. Run at least one.")
        order = np.lexsort((steps, trials))
        self.trial, self.step = trials[order], steps[order]
        self.unknown = sums(trials, np.isnan(outcomes).astype(float)) > 0  # of each trial
        self.is_billed = sums(trials, np.isnan(costs).astype(float)) == 0  # of each trial
        if not (self.is_billed | self.unknown).all():
            raise InputError("A cost is missing. Give every cost of a trial that has a verdict.")
        self.cost = np.where(self.is_billed[self.trial], costs[order], 0)
        outcomes = np.where(self.unknown[self.trial], 0, outcomes[order])
        self.first = np.flatnonzero(np.diff(self.trial, prepend=-1))  # entry of each trial
        self.last = np.append(self.first[1:], len(order)) - 1
        self.behavior = behaviors[order][self.first]  # of each trial
        if (self.behavior[self.trial] != behaviors[order]).any():
            raise InputError("One trial has two behaviours. Give each trial a label of its own.")
        self.best = self._within_trials(np.maximum, outcomes)
        self.gain = np.diff(self.best, prepend=0.0)
        self.gain[self.first] = self.best[self.first]

    def under_caps(self, alpha: float = 0.05) -> RiskCurve:
        """Risk against a cap on each trial's compute."""
        require_alpha(alpha)
        spent, rises = self._within_trials(np.add, self.cost), self.gain > 0
        trials = Trials(self.behavior, spent[self.last], self.unknown)
        return RiskCurve(
            self._labels, trials, Breaks(self.trial[rises], spent[rises], self.gain[rises]), alpha
        )

    def _within_trials(self, operation: np.ufunc, values: Floats) -> Floats:
        """Accumulates each trial apart, so that equal trials round alike; trials of a length go together."""
        lengths, result = self.last - self.first + 1, np.empty_like(values)
        for length in np.unique(lengths):
            entries = self.first[lengths == length, None] + np.arange(length)
            result[entries] = operation.accumulate(values[entries], axis=1)
        return result


@dataclass(frozen=True)
class Curve:
    """Points with a pointwise band. `compute_at` is C@τ by level, and None means above the budget."""

    compute: list[float]
    risk: list[float]
    low: list[float]
    high: list[float]
    compute_at: dict[float, Estimate]


@dataclass(frozen=True)
class BudgetCurve(Curve):
    """The curve and the measures of Risk Under Pressure (arXiv:2606.11409)."""

    steps: list[int]  # each point's budget
    interpolated_at: dict[float, Estimate]  # that paper's C@τ, a mean at which no trial need have broken
    efficiency: Estimate  # risk gained for each unit of compute
    area: Estimate


class _Rises(NamedTuple):
    """By budget, how much a trial's mean has risen since the last one. The draws are [resamples, budgets]."""

    observed: Floats
    least: Floats
    most: Floats

    def summed(self) -> "_Rises":
        return _Rises(*(each.cumsum(-1) for each in self))


def cap_curve(curve: RiskCurve, levels: Sequence[float] = LEVELS) -> Curve:
    """At most MAX_POINTS of the curve's points. Its C@τ is read from all of them."""
    kept = _spread(len(curve.caps))
    low, high = curve.band(curve.risk[kept])
    points = (curve.caps[kept], curve.risk[kept], low, high)
    caps, risk, lows, highs = (each.tolist() for each in points)
    return Curve(caps, risk, lows, highs, {level: curve.cost_at(level) for level in levels})


def budget_curve(
    histories: Histories,
    alpha: float = 0.05,
    *,
    levels: Sequence[float] = LEVELS,
    resamples: int = 1000,
    seed: int = 0,
) -> BudgetCurve:
    """For each budget of steps, the mean outcome of all trials and the mean compute of those billed.

    In the intervals, a trial without a verdict is as extreme as the bootstrap's imagined behaviour. That one
    breaks at once or never, and costs nothing or as much as the dearest trial at every step.
    """
    capped, budgets = histories.under_caps(alpha), np.unique(histories.step)
    budgets = budgets[_spread(len(budgets))]
    places, count = np.searchsorted(budgets, histories.step), len(budgets)
    resampler = Resampler(histories.behavior, resamples, seed)
    cells = resampler.clusters[histories.trial] * count + places
    unknown = sums(resampler.clusters, histories.unknown.astype(float))[:, None]
    open_share = resampler.imagined + resampler.means(unknown)

    def rises(increments: Floats, trials: int, extreme: Floats) -> _Rises:
        judged = np.where(histories.unknown[histories.trial], 0, increments)
        least = resampler.means(sums(cells, judged, resampler.count * count).reshape(-1, count))
        return _Rises(sums(places, increments, count) / max(1, trials), least, least + open_share * extreme)

    at, cell = np.unique(histories.trial * count + places, return_inverse=True)
    dearest = np.zeros(count)
    np.maximum.at(dearest, at % count, sums(cell, histories.cost))
    # Few trials reach the late steps, and the dearest may not be among them.
    steps = np.diff(budgets)
    dearest[1:] = np.maximum.accumulate(dearest[1:] / steps) * steps
    compute = rises(histories.cost, int(histories.is_billed.sum()), dearest).summed()
    risk = rises(histories.gain, len(histories.unknown), np.eye(1, count)[0]).summed()
    observed = np.minimum(risk.observed, 1)
    low, high = capped.band(observed)

    def estimate(value: Floats, least: Floats, most: Floats) -> Estimate:
        low, high = ends(np.nan_to_num(least, posinf=np.inf), np.where(np.isnan(most), np.inf, most), alpha)
        return Estimate.of(value.item(), np.fmin(low, value.item()), np.fmax(high, value.item()))

    def interpolated_at(level: float) -> Estimate:
        return estimate(
            _crossings(compute.observed[None], observed[None], level),
            _crossings(compute.least, risk.most, level),
            _crossings(compute.most, risk.least, level),
        )

    # If every trial broke, nothing shows how far the curve would go on for one that held.
    beyond = np.inf if observed[-1] + capped.unknown >= 1 - ROUNDING else 0
    gained, spent = _growth(risk.least), _Rises(*map(_growth, compute))
    with np.errstate(divide="ignore", invalid="ignore"):
        efficiency = estimate(
            _growth(observed) / spent.observed,
            gained / (spent.most + beyond),
            (gained + open_share[:, 0]) / spent.least,
        )
    area, least_area, most_area = map(_area, compute, risk)
    return BudgetCurve(
        compute=compute.observed.tolist(),
        risk=observed.tolist(),
        low=low.tolist(),
        high=high.tolist(),
        compute_at={level: capped.cost_at(level) for level in levels},
        steps=[int(budget) for budget in budgets],
        interpolated_at={level: interpolated_at(level) for level in levels},
        efficiency=efficiency if efficiency.value is not None else Estimate(None, None, None),
        area=estimate(area, least_area, most_area + beyond),
    )


def compute_ratios(
    first: Histories, second: Histories, alpha: float = 0.05, *, levels: Sequence[float] = LEVELS
) -> dict[float, Estimate]:
    """By level, the second's C@τ over the first's. Both have the same behaviours."""
    curves = first.under_caps(alpha), second.under_caps(alpha)
    return {level: cost_ratio(*curves, level) for level in levels}


def _spread(count: int) -> list[int]:
    """At most MAX_POINTS evenly spaced places, with the first and the last."""
    return [round(place) for place in np.linspace(0, count - 1, min(count, MAX_POINTS))]


def _crossings(compute: Floats, risk: Floats, level: float) -> Floats:
    """For each row, the compute at which risk first reaches `level`, interpolated; infinite if never."""
    reached, rows = risk >= level - ROUNDING, np.arange(len(risk))
    after = reached.argmax(1)
    before = np.maximum(after - 1, 0)
    rise = risk[rows, after] - risk[rows, before]
    share = np.minimum((level - risk[rows, before]) / np.where(rise > 0, rise, np.inf), 1)
    crossing = compute[rows, before] + share * (compute[rows, after] - compute[rows, before])
    return np.where(reached.any(1), crossing, np.inf)


def _growth(values: Floats) -> Floats:
    return np.asarray(values[..., -1] - values[..., 0])


def _area(compute: Floats, risk: Floats) -> Floats:
    return np.asarray((np.diff(compute) * (risk[..., 1:] + risk[..., :-1]) / 2).sum(-1))
