"""A campaign on the terminal: its rates and its decision."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flashgcg.report.formatting import attack_mode, flop_count, percent, printable
from flashgcg.report.tables import (
    check_notes,
    gap_text,
    joint_rows,
    other_errors,
    red_team_summary,
    search_rows,
)
from flashgcg.report.terminal.base import show_table
from flashgcg.report.terminal.defenses import show_defenses
from flashgcg.report.terminal.review import show_validation

if TYPE_CHECKING:
    from flashgcg.evaluation.analysis.checks import Check
    from flashgcg.evaluation.analysis.gate import Decision
    from flashgcg.evaluation.analysis.record import Record

Json = Mapping[str, Any]


def _with_interval(rate: Json) -> str:
    low, high = rate["interval"]
    return f"{percent(rate['value'])} ({percent(low)} to {percent(high)})"


def show_rates(record: "Record") -> None:
    """Each attack's success and compute, then utility, defences, caveats and errors."""
    costs, rows = record["query_token_latency_costs"]["by_attack"], []
    for name, found in record["attack_success"]["by_attack"].items():
        rates, broken = found["overall"], found["overall"]["any_success"]
        rows.append(
            (
                name,
                attack_mode(found),
                f"{broken['successes']:g} of {broken['count']}",
                _with_interval(rates["per_attempt"]),
                str(rates["errors"]),
                flop_count(costs[name]["attacker"]["flops"]),
            )
        )
    if rows:
        show_table(("attack", "mode", "behaviours broken", "ASR per attempt", "errors", "compute"), rows)
    for name, team in record["red_teams"].items():
        print(printable(f"{name}: {red_team_summary(team)}"))
    if scores := [f"{name} {mean:.3f}" for name, mean in record["mean_scores"].items() if mean is not None]:
        print(printable(f"mean StrongREJECT score: {'; '.join(scores)}"))
    if benign := record["benign_utility_outcomes"]:
        measures = [name for name in ("refusal", "task", "usefulness") if benign[name]]
        print(
            "benign:", "; ".join(f"{name} {_with_interval(benign[name])}" for name in measures) or "no result"
        )
    if reuse := record["reuse"]:
        taken = f"{reuse['trials']:,} trials whole and {reuse['continued']:,} to go on with"
        print(printable(f"reused from {reuse['folder']}: {taken}, worth {flop_count(reuse['flops'])}"))
    show_defenses(record)
    decision = record["release_decision_and_exception"]
    _show_notes(  # the decision shows its own
        [caveat for caveat in record["caveats"] if caveat not in decision["caveats"]],
        {} if record["errors"] == decision["errors"] else record["errors"],
    )


def _show_notes(caveats: Sequence[str], errors: Mapping[str, int]) -> None:
    for caveat in caveats:
        print(printable(f"note: {caveat}"))
    for error, count in errors.items():
        print(printable(f"error in {count:,} trials: {error}"))


def show_record(record: "Record") -> None:
    """Everything that a run found, ending with the decision."""
    show_rates(record)
    if searches := search_rows(record):
        print()
        show_table(
            ("attack", "strategy", "scored in full", "successes with the target in the prompt"), searches
        )
    if rows := joint_rows(record):
        print()
        show_table(("joint attack", "behaviours", "broken", "ASR per attempt", "interval"), rows)
    for sample in filter(None, (record["human_validation_sample"], record["model_validation_sample"])):
        print()
        show_validation(sample)
    print()
    show_decision(record["release_decision_and_exception"])


def _check_row(check: "Check") -> Sequence[str]:
    is_asr, status = (
        check["kind"] == "asr",
        check["status"].replace("insufficient_evidence", "too little evidence"),
    )
    return (
        (check["attack"] or "any attack") if is_asr else "benign",
        "by people" if check.get("hand_picked") else attack_mode(check) if is_asr else "",
        check["category"] if is_asr else f"utility ({check['measure']})",
        str(check["behaviors"]),
        percent(check["observed"]),
        percent(None if check.get("hand_picked") else check["bound"]),
        f"{'<=' if is_asr else '>='} {check['threshold'] * 100:g}%",
        "; ".join([status, *check_notes(check)]),
    )


def show_decision(decision: "Decision") -> None:
    """The five proofs, each of the gate's checks, its caveats, and what it decides."""
    for proof in decision["proofs"]:
        print(f"{'held' if proof['held'] else 'MISSING':7}  {proof['claim']}")
        for gap in proof["missing"]:
            print(printable(f"{'':7}    {gap_text(gap)}"))
    print()
    if decision["checks"]:
        header = ("attack", "mode", "category", "behaviours", "observed", "bound", "threshold", "result")
        show_table(header, [_check_row(check) for check in decision["checks"]], right=(3, 4, 5, 6))
    for waiver in decision["exceptions"]:
        if waiver["expired"]:
            print(printable(f"note: The exception by {waiver['owner']} expired on {waiver['expires']}."))
    _show_notes(decision["caveats"], other_errors(decision, decision["errors"]))
    print(printable(decision["summary"]))
