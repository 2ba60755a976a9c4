"""The difference between two runs on the same behaviours."""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, ndtri

from flashgcg.errors import InputError
from flashgcg.stats.values import (
    Outcomes,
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
