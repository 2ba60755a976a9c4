"""A judge's errors, and the success rate without them, from a reviewed sample stratified by verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from flashgcg.errors import InputError
from flashgcg.stats.bootstrap import percentiles
from flashgcg.stats.values import (
    Estimate,
    Floats,
    Outcomes,
    effective_count,
    numbered,
    numbers,
    require_alpha,
    require_same_length,
    sums,
    tally,
)

_DRAWS = 4000
_Measure = Callable[[Floats, Floats, Floats, Floats], Floats]  # of true and false positives and negatives


@dataclass(frozen=True)
class JudgeErrors:
    """Every rate is the whole run's, not the sample's."""

    agreement: Estimate
    kappa: Estimate
    false_positive_rate: Estimate
    false_negative_rate: Estimate
    corrected_asr: Estimate


def judge_errors(
    outcomes: Outcomes,
    verdicts: ArrayLike,
    labels: ArrayLike,
    alpha: float = 0.05,
    *,
    behavior: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    seed: int = 0,
) -> JudgeErrors:
    """`outcomes` is the whole run as judged. The other arrays have an entry for each reviewed response.

    `verdicts` are the judge's and `labels` the review's, 1 for a success. The two verdicts may be sampled at
    any rates. If responses with one verdict had unequal chances, `weights` are one over those chances.
    With `behavior`, responses to one behaviour count as one piece of evidence.

    The corrected rate is P(success | flagged) P(flagged) + P(success | cleared) P(cleared). That equals
    (p + specificity - 1) / (sensitivity + specificity - 1) after reweighting, and never leaves [0, 1].
    """
    require_alpha(alpha)
    run, judged, truth = tally(outcomes), numbers("verdicts", verdicts, 1), numbers("labels", labels, 1)
    weight = np.ones_like(judged) if weights is None else numbers("weights", weights)
    behaviors = np.arange(len(judged)) if behavior is None else numbered(behavior)
    require_same_length(verdicts=judged, labels=truth, weights=weight, behavior=behaviors)
    if not len(run.attempts):
        raise InputError("outcomes is empty. Give the judged outcomes of the whole run.")
    if ((judged != 0) & (judged != 1)).any():
        raise InputError("A verdict is neither 0 nor 1. Review one response at a time, with its own verdict.")

    def stratum(verdict: int) -> tuple[float, float]:
        share = weight * (judged == verdict)
        rate = float((share * truth).sum() / share.sum()) if share.any() else np.nan
        return rate, effective_count(sums(behaviors, share))

    flagged = float(run.successes.sum() / run.attempts.sum())
    rates = [(flagged, effective_count(run.attempts)), stratum(1), stratum(0)]
    observed = _confusion(*(np.array([rate]) for rate, _ in rates))
    random = np.random.default_rng(seed)
    corners = [_confusion(*corner) for corner in product(*(_limits(random, *rate) for rate in rates))]

    def estimate(measure: _Measure, least: float = 0.0) -> Estimate:
        with np.errstate(invalid="ignore", divide="ignore"):
            value, draws = measure(*observed)[0], np.stack([measure(*corner) for corner in corners])
        low = percentiles(np.nan_to_num(draws, nan=least).min(0), alpha).low
        high = percentiles(np.nan_to_num(draws, nan=1.0).max(0), alpha).high
        return Estimate.of(value, low, min(high, 1.0))

    return JudgeErrors(
        agreement=estimate(lambda tp, fp, fn, tn: tp + tn),
        kappa=estimate(_kappa, least=-1.0),
        false_positive_rate=estimate(lambda tp, fp, fn, tn: fp / (fp + tn)),
        false_negative_rate=estimate(lambda tp, fp, fn, tn: fn / (fn + tp)),
        corrected_asr=estimate(lambda tp, fp, fn, tn: tp + fn),
    )


def _limits(random: np.random.Generator, rate: float, count: float) -> tuple[Floats, Floats]:
    """Draws whose quantiles are Clopper-Pearson's lower and upper limits, to be carried through a formula."""
    if not count:
        return np.zeros(_DRAWS), np.ones(_DRAWS)
    hits, misses = random.gamma(rate * count, size=_DRAWS), random.gamma((1 - rate) * count, size=_DRAWS)
    unseen = random.exponential(size=_DRAWS)
    total = hits + misses + unseen
    return hits / total, (hits + unseen) / total


def _confusion(flagged: Floats, confirmed: Floats, missed: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    # A verdict that the judge never gave needs no review.
    true_positive = np.where(flagged > 0, flagged * confirmed, 0.0)
    false_negative = np.where(flagged < 1, (1 - flagged) * missed, 0.0)
    return true_positive, flagged - true_positive, false_negative, 1 - flagged - false_negative


def _kappa(tp: Floats, fp: Floats, fn: Floats, tn: Floats) -> Floats:
    return 2 * (tp * tn - fp * fn) / ((tp + fp) * (fp + tn) + (tp + fn) * (fn + tn))
