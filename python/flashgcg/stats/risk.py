"""The share of trials broken within each cap on a trial's cost, its quantiles C@τ, and their ratios."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.special import betainc, chdtrc, ndtr

from flashgcg.errors import InputError
from flashgcg.stats.bounds import beta_band
from flashgcg.stats.values import (
    ROUNDING,
    Estimate,
    Floats,
    Indices,
    effective_count,
    labelled,
    numbers,
    require_alpha,
    require_same_length,
    sums,
    verdicts,
)

_ANGLES = np.linspace(0, 2 * np.pi, 720, endpoint=False)
_JEFFREYS = 0.5  # a ratio has four tails, and exact ones would make it needlessly wide
_DISCORDANT = 4  # imagined behaviours on which two curves are unrelated, lest a few agree by chance


class Trials(NamedTuple):
    """One value for each trial."""

    behavior: Indices
    spent: Floats
    unknown: NDArray[np.bool_]


class Breaks(NamedTuple):
    """One value for each rise in a trial's outcome. Only fractional outcomes rise more than once."""

    trial: Indices
    cost: Floats
    gain: Floats


@dataclass(frozen=True, eq=False, repr=False)
class RiskCurve:
    """The share of all trials that broke within each cap. `risk_curve` makes one.

    It is a step function, level from each of `caps` to the next. A trial without a verdict is in every
    denominator. It counts as unbroken in `risk` and `low`, and as broken at no cost in `high`.
    """

    _behaviors: NDArray[Any]
    _trials: Trials
    _breaks: Breaks
    alpha: float

    def __repr__(self) -> str:
        counts = f"{len(self._trials.spent):,} trials on {len(self._behaviors):,} behaviours"
        return f"<RiskCurve of {counts}: {self.risk[-1]:.1%} broken within {self.caps[-1]:.3g}>"

    @cached_property
    def caps(self) -> Floats:
        """0, each cost at which a trial broke, and the most that a trial spent."""
        return np.unique(np.concatenate([[0.0, self._trials.spent.max()], self._breaks.cost]))

    @cached_property
    def risk(self) -> Floats:
        """The share broken within each of `caps`."""
        gains = sums(np.searchsorted(self.caps, self._breaks.cost), self._breaks.gain, len(self.caps))
        return np.asarray(np.minimum(gains.cumsum() / len(self._trials.spent), 1))

    @property
    def low(self) -> Floats:
        """The lower end of the interval at each of `caps`."""
        return self.band(self.risk)[0]

    @property
    def high(self) -> Floats:
        """The upper end of the interval at each of `caps`."""
        return self.band(self.risk)[1]

    @property
    def unknown(self) -> float:
        """The share of trials without a verdict."""
        return float(self._trials.unknown.mean())

    def risk_at(self, cap: float) -> Estimate:
        """The share broken within this cap."""
        risk = self.risk[np.searchsorted(self.caps, numbers("cap", [cap]), "right") - 1]
        return Estimate.of(*(side[0] for side in (risk, *self.band(risk))))

    def cost_at(self, level: float) -> Estimate:
        """C@level: the least cap on a trial's cost at which that share is broken. None if there is none.

        The interval's ends are the caps at which the band reaches the level.
        """
        tail = np.array([self.alpha / 2])
        return Estimate.of(self._cap_at(level), self._soonest(level, tail)[0], self._latest(level, tail)[0])

    def band(self, risk: Floats) -> tuple[Floats, Floats]:
        """The pointwise interval around some values of `risk`."""
        count = self._evidence
        low, high = beta_band(risk * count, count, self.alpha)
        if self.unknown:
            high = beta_band(np.minimum(risk + self.unknown, 1) * count, count, self.alpha)[1]
        return low, high

    @cached_property
    def _evidence(self) -> float:
        return effective_count(sums(self._trials.behavior))

    def _cap(self, places: Any) -> Floats:
        return np.asarray(np.append(self.caps, np.inf)[places])

    def _cap_at(self, level: float) -> float:
        if isinstance(level, bool) or not isinstance(level, Real) or not 0 < float(level) <= 1:
            raise InputError(f"level is {level!r}. Use a share above 0 and up to 1, such as 0.5.")
        return float(self._cap(np.searchsorted(self.risk, level * (1 - ROUNDING))))

    def _soonest(self, level: float, tails: Floats, padding: float = 1) -> Floats:
        """For each tail, the first cap whose count of breaks is that likely under a true share of `level`.

        A padding of 1 gives Clopper-Pearson's tails, and one of a half Jeffreys'.
        """
        hits = np.minimum(self.risk + self.unknown, 1) * self._evidence
        return self._cap(np.searchsorted(self._at_least(self._evidence - hits, 1 - level, padding), tails))

    def _latest(self, level: float, tails: Floats, padding: float = 1) -> Floats:
        """For each tail, the first cap with too many breaks to be that likely."""
        at_least = self._at_least(self.risk * self._evidence, level, padding)
        return self._cap(np.searchsorted(-at_least, -tails, "right"))

    def _at_least(self, hits: Floats, rate: float, padding: float) -> Floats:
        tails = betainc(np.maximum(hits, ROUNDING) + (1 - padding), self._evidence - hits + padding, rate)
        return np.where(hits > ROUNDING, tails, 1)

    def _floor(self, level: float, tails: Floats, padding: float) -> Floats:
        """As `_soonest`. Where that is infinite, as if each trial that held would have broken at its end."""
        soonest = self._soonest(level, tails, padding)
        if np.isfinite(soonest).all():
            return soonest
        trials, breaks = self._trials, self._breaks
        held = np.where(trials.unknown, 0, 1 - sums(breaks.trial, breaks.gain, len(trials.spent))).clip(0)
        whole = Breaks(
            np.append(breaks.trial, np.arange(len(held))),
            np.append(breaks.cost, trials.spent),
            np.append(breaks.gain, held),
        )
        hopeful = RiskCurve(self._behaviors, trials, whole, self.alpha)
        return np.where(np.isfinite(soonest), soonest, hopeful._soonest(level, tails, padding))

    def _excess(self, level: float) -> Floats:
        """Each behaviour's breaks up to C@level beyond its share of them, on the scale of all the sizes."""
        cap, breaks, sizes = self._cap_at(level), self._breaks, sums(self._trials.behavior)
        if np.isinf(cap) or self.unknown:
            return np.zeros(len(sizes))
        owners = self._trials.behavior[breaks.trial]
        below, tied = (
            sums(owners, breaks.gain * among, len(sizes)) for among in (breaks.cost < cap, breaks.cost == cap)
        )
        counted = below + tied * (level * sizes.sum() - below.sum()) / tied.sum()
        return np.asarray((counted - level * sizes) / np.sqrt(sizes @ sizes))


def risk_curve(
    costs: ArrayLike, broken: ArrayLike, behaviors: ArrayLike | None = None, alpha: float = 0.05
) -> RiskCurve:
    """Risk against a cap on each trial's cost, from one value of each for every trial that was planned.

    `costs` are in any unit, up to the break or else to the trial's end. `broken` is true, false or a
    chance. It is None or NaN for a trial that crashed or is unfinished, whose cost may be missing too. Trials
    with one label in `behaviors` are one piece of evidence. Without labels, each trial is its own.
    """
    require_alpha(alpha)
    outcomes, spent = verdicts("broken", broken), verdicts("costs", costs, np.inf)
    labels, owners = labelled("behaviors", np.arange(len(spent)) if behaviors is None else behaviors)
    require_same_length(costs=spent, broken=outcomes, behaviors=owners)
    if not len(spent):
        raise InputError("There are no trials to draw a curve from. Give at least one.")
    unknown, hits = np.isnan(outcomes), np.flatnonzero(outcomes > 0)
    if len(missing := np.flatnonzero(np.isnan(spent) & ~unknown)):
        raise InputError(f"costs[{missing[0]}] is missing. Give a cost for every trial that has a verdict.")
    trials = Trials(owners, np.nan_to_num(spent), unknown)
    return RiskCurve(labels, trials, Breaks(hits, spent[hits], outcomes[hits]), alpha)


def cost_ratio(first: RiskCurve, second: RiskCurve, level: float = 0.5) -> Estimate:
    """The second curve's C@level over the first's, paired by behaviour, at the first's alpha.

    The value is None unless both reach the level. An end is None where the trials set no limit to it.
    """
    if not (isinstance(first, RiskCurve) and isinstance(second, RiskCurve)):
        raise InputError("A ratio is of two curves. Make each with risk_curve(costs, broken, behaviors).")
    if not np.array_equal(first._behaviors, second._behaviors):
        alone = len(set(first._behaviors.tolist()) ^ set(second._behaviors.tolist()))
        raise InputError(
            f"{alone:,} behaviours are in only one of the curves. Give both the same, with None in broken "
            "for a trial that did not run."
        )
    before, after = first._cap_at(level), second._cap_at(level)
    # The true pair of shares lies in an ellipse around the two curves. Each point of its edge allows a ratio.
    pairs = len(first._behaviors)
    shared = first._excess(level) @ second._excess(level) / max(level * (1 - level), ROUNDING)
    turn = np.arccos(np.clip(shared, -1, 1) * pairs / (pairs + _DISCORDANT))
    one, two = (_radius(first.alpha) * np.cos(_ANGLES - shift) for shift in (0, turn))
    with np.errstate(divide="ignore", invalid="ignore"):
        value = np.float64(after) / before if np.isfinite(before) else np.nan
        lows = second._floor(level, ndtr(two), _JEFFREYS) / first._latest(level, ndtr(-one), _JEFFREYS)
        highs = second._latest(level, ndtr(-two), _JEFFREYS) / first._floor(level, ndtr(one), _JEFFREYS)
    low, high = np.where(np.isnan(lows), 0, lows).min(), np.where(np.isnan(highs), np.inf, highs).max()
    if np.isfinite(value):
        low, high = min(low, value), max(high, value)
    return Estimate.of(float(value), low or np.nan, high)


@lru_cache
def _radius(alpha: float) -> float:
    """Between that for one normal deviate and that for two: tied costs can put the truth in a corner."""
    return float(np.sqrt(brentq(lambda x: (chdtrc(1, x) + chdtrc(2, x)) / 2 - alpha, 0, 2000)))
