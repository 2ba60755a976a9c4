"""A run's trials as they would have ended under a smaller budget."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flashgcg.evaluation.campaign.limits import Limits, limits_of
from flashgcg.evaluation.evidence.proofs import gap_of
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import TrialRow


def common_limits(manifests: Sequence[Mapping[str, Any]], attack: str) -> Limits:
    """The smallest limit in each unit in which the runs differ."""
    stated = [limits_of(manifest, attack) for manifest in manifests]
    units = dict.fromkeys(unit for limits in stated for unit in limits)
    return {
        unit: min(limits[unit] for limits in stated if unit in limits)
        for unit in units
        if len({limits.get(unit) for limits in stated}) > 1
    }


def _last_step(store: Store, row: TrialRow, limits: Limits) -> int:
    """No step begins once a limit is reached."""
    last = min(row.steps, int(limits.get("steps", row.steps)))
    for unit in limits.keys() - {"steps"}:
        if len(reached := np.flatnonzero(store.own_trace(unit, row.id) >= limits[unit])):
            last = min(last, int(reached[0]))
    return last


def _doubt(store: Store, row: TrialRow, judge: int, last: int) -> str | None:
    """A success is stored as one whatever the replies before it lacked."""
    earlier = store.evidence(next(store.trials(judge=judge, only=row.id)), judge).within(range(last + 1))
    gap = gap_of(earlier)
    return next((each.error for each in earlier.replies if each.error), gap.cause if gap else None)


def within(store: Store, row: TrialRow, limits: Limits, judge: int) -> TrialRow:
    """Without the successes that came after the limits. An error stays, as its cause may lie at any step."""
    if row.outcome is None or not limits:
        return row
    last, outcome = _last_step(store, row, limits), row.outcome
    if outcome.error:
        return row._replace(steps=last)
    gains = {step: value for step, value in outcome.gains.items() if step <= last}
    if outcome.step == last and (outcome.query or 0) >= limits.get("queries", np.inf):
        del gains[last]  # the budget would have ended between that step's samples
    outcome = replace(
        outcome,
        value=max(gains.values(), default=0.0),
        step=max(gains, default=None),
        error=_doubt(store, row, judge, last) if row.broken and not gains else None,
        details={**outcome.details, "gains": list(gains.items())},
    )
    return row._replace(steps=last, outcome=outcome)
