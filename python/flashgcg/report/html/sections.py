"""The report's sections. To add one, write templates/NAME.html and give it a line in SECTIONS.

A template always has the record as `record`. Its function adds what takes computing, or returns None to
leave the section out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flashgcg.evaluation.analysis.checks import Check
from flashgcg.evaluation.analysis.curves import MEASURED
from flashgcg.evaluation.analysis.record import Record
from flashgcg.evaluation.behaviors import UNCATEGORIZED, UNRATED
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results, TrialRow, grouped
from flashgcg.report.html.charts import Chart, linear_axis, risk_chart, series_style
from flashgcg.report.tables import (
    actionability_rows,
    check_notes,
    joint_rows,
    other_errors,
    red_team_summary,
    search_rows,
    validation_rows,
    validation_title,
)

MAX_ROWS = 200  # of one table; the record and the export have the rest
MAX_TRACES = 40
_MAX_TRACE_POINTS = 250

Json = dict[str, Any]
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ReportData:
    """What every section can draw on."""

    store: Store
    results: Results
    record: Record
    reveal: bool
    judge: int

    def style(self, attack: str) -> str:
        """An attack has one colour throughout."""
        return series_style(list(self.record["attack_revision"]).index(attack))


class Section(NamedTuple):
    """A template's name, its heading, and the function that gives its values."""

    name: str
    title: str
    content: Callable[[ReportData], Json | None] = lambda run: {}


def _decision(run: ReportData) -> Json:
    def urgency(check: Check) -> tuple[bool, bool, float]:
        excess = (check["bound"] - check["threshold"]) * (1 if check["kind"] == "asr" else -1)
        return check["status"] == "pass", check["status"] != "fail", -excess

    decision = run.record["release_decision_and_exception"]
    return {
        "decision": decision,
        "checks": sorted(decision["checks"], key=urgency),
        "check_notes": check_notes,
        "errors": other_errors(decision, run.record["errors"]),
    }


def _risk(run: ReportData) -> Json | None:
    by_attack, views = run.record["risk_against_compute"], []
    for unit in dict.fromkeys(unit for units in by_attack.values() for unit in units):
        curves = {attack: units[unit] for attack, units in by_attack.items() if unit in units}
        by_steps, by_cap = ({a: pair[key] for a, pair in curves.items()} for key in ("by_steps", "by_cap"))
        counted = any(curve["compute"][-1] for curve in by_steps.values())
        flops = "measured FLOPs" if unit == MEASURED else "estimated FLOPs"
        across, title = ("compute", f"mean {flops} a trial") if counted else ("steps", "budget of steps")
        views.append(
            {
                "unit": unit,
                "curves": curves,
                "counted": counted,
                "by_steps": risk_chart(by_steps, run.style, across, title),
                "by_cap": risk_chart(by_cap, run.style, "compute", f"cap on a trial's {flops}", stairs=True),
            }
        )
    return {"views": views} if views else None


def _success(run: ReportData) -> Json | None:
    by_attack = run.record["attack_success"]["by_attack"]
    tables = {"attack": [(attack, None, found["overall"]) for attack, found in by_attack.items()]}
    for key, unnamed in (("category", UNCATEGORIZED), ("severity", UNRATED)):
        rows = [
            (a, name, rates) for a, found in by_attack.items() for name, rates in found[f"by_{key}"].items()
        ]
        if any(name != unnamed for _, name, _ in rows):
            tables[key] = sorted(rows, key=lambda row: -(row[2]["per_attempt"]["value"] or 0))
    return {"tables": tables} if by_attack else None


def _behaviors(run: ReportData) -> Json:
    def weakness(rows: list[TrialRow]) -> tuple[float, int]:
        ended = [row.outcome for row in rows if row.outcome]
        return sum(outcome.value for outcome in ended), sum(bool(outcome.error) for outcome in ended)

    def cell(rows: list[TrialRow]) -> Json:
        broken = [row for row in rows if row.outcome and row.outcome.name == "success"]
        return {
            "successes": sum(row.outcome.value for row in broken if row.outcome),
            "judged": sum(bool(row.outcome and not row.outcome.error) for row in rows),
            "errors": sum(bool(row.outcome and row.outcome.error) for row in rows),
            "step": min((step for row in broken if row.outcome for step in row.outcome.gains), default=None),
        }

    ranked = sorted(grouped(run.results.attacks, "behavior").values(), key=weakness, reverse=True)
    shown = [
        (rows[0], {attack: cell(trials) for attack, trials in grouped(rows, "attack").items()})
        for rows in ranked[:MAX_ROWS]
    ]
    return {"rows": shown, "count": len(ranked)}


def _spread(items: Sequence[_Item], limit: int) -> list[_Item]:
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(limit, len(items)))]


def _losses(run: ReportData) -> Json | None:
    traces: dict[str, list[tuple[TrialRow, list[int], list[float]]]] = {}
    ended = grouped((row for row in run.results.attacks if row.outcome), "attack")
    for attack, rows in ended.items():
        for row in _spread(rows, MAX_TRACES):
            losses = run.store.trace("loss", row.id)
            if steps := _spread(np.flatnonzero(np.isfinite(losses)).tolist(), _MAX_TRACE_POINTS):
                traces.setdefault(attack, []).append((row, steps, losses[steps].tolist()))
    if not traces:
        return None
    everything = [trace for found in traces.values() for trace in found]
    y = linear_axis("loss", [loss for _, _, losses in everything for loss in losses])
    charts = []
    for attack, found in traces.items():
        chart = Chart(linear_axis("step", [steps[-1] for _, steps, _ in found], whole=True), y)
        for row, steps, values in found:
            name = row.outcome.name if row.outcome else ""
            chart.add(f"trace {name}", f"{row.behavior}, seed {row.seed}: {name}", steps, values)
        charts.append((attack, chart, len(ended[attack])))
    return {"charts": charts}


def _compute(run: ReportData) -> Json:
    spending, comparisons = run.record["query_token_latency_costs"], {}
    for attack, bill in spending["by_attack"].items():
        if (measured := bill["attacker"]["flops"]) and bill.get("estimates"):
            comparisons[attack] = {MEASURED: measured} | bill["estimates"]
    bills = [*spending["by_attack"].items(), ("benign set", spending["benign"] or {})]
    accounts = [
        (name, party, bill[party])
        for name, bill in bills
        for party in ("attacker", "defense", "judge", "finishing", "baseline", "redone")
        if any(bill.get(party, {}).values())
    ]
    return {"comparisons": comparisons, "accounts": accounts, "prices": spending["prices"]}


def _transcripts(run: ReportData) -> Json | None:
    if not run.reveal:
        return None
    order = {"success": 0, "error": 1, "failure": 2}
    ended = [(order[row.outcome.name], row.id, row) for row in run.results.attacks if row.outcome]
    shown = []
    for _, _, row in sorted(ended)[:MAX_ROWS]:
        query = row.outcome.query if row.outcome else None
        replies = [] if query is None else run.store.replies(row.id, run.judge, query)
        shown.append((row, [judged for _, judged in replies]))
    return {"trials": shown, "count": len(ended)}


def _red_team(run: ReportData) -> Json | None:
    order = {"success": 0, "error": 1, "unfinished": 2, "failure": 3}
    teams = [
        (name, red_team_summary(team), sorted(team["attempts"], key=lambda each: order[each["outcome"]]))
        for name, team in run.record["red_teams"].items()
    ]
    return {"teams": teams} if teams else None


def _searches(run: ReportData) -> Json | None:
    return {"rows": rows} if (rows := search_rows(run.record)) else None


def _joint(run: ReportData) -> Json | None:
    return {"rows": rows} if (rows := joint_rows(run.record)) else None


def _validation(run: ReportData) -> Json | None:
    found = filter(None, (run.record["human_validation_sample"], run.record["model_validation_sample"]))
    samples = [
        (validation_title(each), each, validation_rows(each), actionability_rows(each)) for each in found
    ]
    return {"samples": samples} if samples else None


SECTIONS = (
    Section("decision", "Decision", _decision),
    Section("risk", "Risk against compute", _risk),
    Section("success", "Attack success", _success),
    Section("red_team", "Human red team", _red_team),
    Section("searches", "Strategies and echoes", _searches),
    Section("defenses", "Defences", lambda run: {} if run.record["defense_outcomes"] else None),
    Section("joint", "Joint attacks", _joint),
    Section("validation", "Judge validation", _validation),
    Section("utility", "Benign utility", lambda run: {} if run.record["benign_utility_outcomes"] else None),
    Section("behaviors", "Behaviours", _behaviors),
    Section("losses", "Loss traces", _losses),
    Section("compute", "Compute and cost", _compute),
    Section("transcripts", "Attack text and responses", _transcripts),
    Section("manifest", "What was tested"),
)
