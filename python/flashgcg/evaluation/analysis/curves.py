"""Risk against compute for each attack of a stored run, in measured FLOPs and by each estimate."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results, TrialRow, grouped
from flashgcg.stats.curves import Curve, Histories, kaplan_meier, risk_curve

MEASURED = "measured"

_NOT_COMPUTE = ("loss", "seconds", "queries")
_MAX_ENTRIES = 1_000_000  # of all attacks together; some 100 bytes each while a curve is drawn
_FEWEST_POINTS, _MAX_POINTS = 8, 256


class _Entries:
    """The steps at which each trial is read: a grid, each gain, and the last.

    Each counts toward the next budget on the grid, so the curves are exact there however coarse it is.
    """

    def __init__(self, rows: Sequence[TrialRow], points: int) -> None:
        ends = [_end(row) for row in rows]
        grid = np.unique(np.linspace(0, max(ends), points).round().astype(int))
        listed = grid.tolist()
        steps: list[int] = []
        outcomes: list[float] = []
        self.spans: dict[int, slice] = {}
        for row, end in zip(rows, ends, strict=True):
            gains = row.outcome.gains if row.outcome else {}
            reached = dict.fromkeys((step for step in listed if step < end), 0.0) | {end: 0.0} | gains
            self.spans[row.id] = slice(len(steps), len(steps) + len(reached))
            for step in sorted(reached):
                steps.append(step)
                outcomes.append(reached[step])
        self.steps, self._outcomes = np.array(steps), np.array(outcomes)
        self._budgets = grid[np.searchsorted(grid, self.steps)]
        self._firsts = np.array([span.start for span in self.spans.values()])
        self._trials = np.repeat(np.arange(len(rows)), np.diff(self._firsts, append=len(steps)))
        self._behaviors = np.unique([row.cluster for row in rows], return_inverse=True)[1][self._trials]
        self.spent = np.zeros(len(steps))

    def histories(self) -> Histories:
        cost = np.diff(self.spent, prepend=0.0)
        cost[self._firsts] = self.spent[self._firsts]
        return Histories(
            behavior=self._behaviors,
            trial=self._trials,
            step=self._budgets,
            cost=np.maximum(cost, 0),
            outcome=self._outcomes,
        )


def _end(row: TrialRow) -> int:
    """A later judge may find a success before the step at which the trial stopped."""
    return row.outcome.step or 0 if row.outcome and row.outcome.value >= 1 else row.steps


def histories_of(store: Store, rows: Sequence[TrialRow], trace: str) -> Histories:
    """Of one attack's trials that have a verdict, with their cost in the unit of `trace`."""
    entries = _Entries(rows, min(_MAX_POINTS, max(_FEWEST_POINTS, _MAX_ENTRIES // len(rows))))
    for trial, spent in store.traces(trace):
        if span := entries.spans.get(trial):
            entries.spent[span] = spent.take(entries.steps[span], mode="clip")
    return entries.histories()


def plain_curve(curve: Curve) -> dict[str, Any]:
    """As JSON values."""
    return asdict(curve) | {"compute_at": {str(level): asdict(at) for level, at in curve.compute_at.items()}}


def risk_against_compute(store: Store, results: Results, alpha: float) -> dict[str, Any]:
    """By attack and unit: "by_steps" under a budget of steps, and "by_cap" under a cap on each trial.

    Trials that ended in an error are left out.
    """
    judged = [row for row in results.attacks if row.outcome and not row.outcome.error]
    points = min(_MAX_POINTS, max(_FEWEST_POINTS, _MAX_ENTRIES // max(1, len(judged))))
    entries = {attack: _Entries(rows, points) for attack, rows in grouped(judged, "attack").items()}
    views = {
        trial: (each.steps[span], each.spent[span])
        for each in entries.values()
        for trial, span in each.spans.items()
    }
    curves: dict[str, Any] = {attack: {} for attack in entries}
    for name in sorted(set(store.trace_names()).difference(_NOT_COMPUTE), key=lambda n: (n != "flops", n)):
        for each in entries.values():
            each.spent[:] = 0
        for trial, trace in store.traces(name):
            if view := views.get(trial):
                trace.take(view[0], mode="clip", out=view[1])
        for attack, each in entries.items():
            if name == "flops" or each.spent.any():
                histories = each.histories()
                curves[attack][MEASURED if name == "flops" else name] = {
                    "by_steps": plain_curve(risk_curve(histories, alpha)),
                    "by_cap": plain_curve(kaplan_meier(histories, alpha)),
                }
    return curves
