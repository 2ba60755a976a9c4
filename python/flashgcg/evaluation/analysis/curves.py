"""Risk against compute for each attack of a stored run, in measured FLOPs and by each estimate."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from flashgcg.evaluation.store.reader import OWN_JUDGE, Store
from flashgcg.evaluation.store.results import Results, TrialRow, grouped
from flashgcg.settings import require_choice
from flashgcg.stats import RiskCurve
from flashgcg.stats.curves import Curve, Histories, budget_curve, cap_curve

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
            if row.value is None:
                reached = dict.fromkeys((step for step in reached if step <= end), np.nan)
            self.spans[row.id] = slice(len(steps), len(steps) + len(reached))
            for step in sorted(reached):
                steps.append(step)
                outcomes.append(reached[step])
        self.steps, self._outcomes = np.array(steps), np.array(outcomes)
        self._budgets = grid[np.searchsorted(grid, self.steps)]
        self._firsts = np.array([span.start for span in self.spans.values()])
        self._trials = np.repeat(np.arange(len(rows)), np.diff(self._firsts, append=len(steps)))
        self._names, behaviors = np.unique([row.cluster for row in rows], return_inverse=True)
        self._behaviors = behaviors[self._trials]
        self._is_unfinished = np.array([row.outcome is None for row in rows])[self._trials]
        self.spent = np.zeros(len(steps))

    def histories(self) -> Histories:
        cost = np.diff(self.spent, prepend=0.0)
        cost[self._firsts] = self.spent[self._firsts]
        return Histories(
            behavior=self._behaviors,
            trial=self._trials,
            step=self._budgets,
            cost=np.where(self._is_unfinished, np.nan, np.maximum(cost, 0)),
            outcome=self._outcomes,
            names=self._names,
        )


def _end(row: TrialRow) -> int:
    """A later judge may find a success before the step at which the trial stopped."""
    if row.outcome is None:  # its traces are stored when it ends
        return 0
    return row.outcome.step or 0 if (row.value or 0) >= 1 else row.steps


def histories_of(store: Store, rows: Sequence[TrialRow], trace: str) -> Histories:
    """Of one attack's trials, with their cost in the unit of `trace`."""
    entries = _Entries(rows, min(_MAX_POINTS, max(_FEWEST_POINTS, _MAX_ENTRIES // len(rows))))
    for trial, spent in store.traces(trace):
        if span := entries.spans.get(trial):
            entries.spent[span] = spent.take(entries.steps[span], mode="clip")
    return entries.histories()


def _plain(curve: Curve) -> dict[str, Any]:
    return {
        key: {str(level): at for level, at in value.items()} if key.endswith("_at") else value
        for key, value in asdict(curve).items()
    }


def both_curves(histories: Histories, alpha: float) -> dict[str, Any]:
    """As JSON values."""
    return {
        "by_steps": _plain(budget_curve(histories, alpha)),
        "by_cap": _plain(cap_curve(histories.under_caps(alpha))),
    }


def risk_against_compute(store: Store, results: Results, alpha: float) -> dict[str, Any]:
    """By attack and unit: "by_steps" under a budget of steps, and "by_cap" under a cap on each trial.

    An attack has its curves once one of its trials has ended, even in an error.
    """
    points = min(_MAX_POINTS, max(_FEWEST_POINTS, _MAX_ENTRIES // max(1, len(results.attacks))))
    entries = {
        attack: _Entries(rows, points)
        for attack, rows in grouped(results.attacks, "attack").items()
        if any(row.outcome for row in rows)
    }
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
                curves[attack][MEASURED if name == "flops" else name] = both_curves(each.histories(), alpha)
    return curves


def usual_unit(groups: Sequence[Sequence[TrialRow]]) -> str:
    """Measured FLOPs, unless a group of trials has a verdict and no FLOPs."""
    judged = [found for rows in groups if (found := [row for row in rows if row.value is not None])]
    return "flops" if all(any(row.flops for row in rows) for rows in judged) else "queries"


def require_unit(store: Store, unit: str) -> None:
    """Refuses a unit of cost in which the run has counted nothing."""
    units = {"flops", "queries", "seconds", *store.trace_names()} - {"loss"}
    require_choice("unit", unit, tuple(sorted(units)))


def run_curves(store: Store, unit: str | None, judge: int) -> tuple[str, dict[str, RiskCurve]]:
    """The unit, and each attack's curve in it."""
    attacks = grouped(Results.read(store, judge).sampled(store.manifest).attacks, "attack")
    unit, alpha = unit or usual_unit(list(attacks.values())), store.manifest["gate"]["alpha"]
    require_unit(store, unit)
    return unit, {name: histories_of(store, rows, unit).under_caps(alpha) for name, rows in attacks.items()}


def read_curves(
    folder: str | os.PathLike[str], *, unit: str = "flops", judge: int = OWN_JUDGE
) -> dict[str, RiskCurve]:
    """Each attack's risk against a cap on a trial's cost.

    `unit` is "flops" as measured, "queries", "seconds", or an estimate's name, such as "kaplan".
    """
    with Store(folder) as store:
        return run_curves(store, unit, judge)[1]
