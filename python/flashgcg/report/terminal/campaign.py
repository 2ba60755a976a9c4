"""A campaign on the terminal: its rates and its decision."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flashgcg.report.formatting import attack_mode, flop_count, percent, printable
from flashgcg.report.terminal.base import show_table
from flashgcg.report.terminal.defenses import show_defenses
from flashgcg.report.terminal.review import show_validation

if TYPE_CHECKING:
    from flashgcg.evaluation.analysis.gate import Check, Decision
    from flashgcg.evaluation.analysis.record import Record
    from flashgcg.evaluation.analysis.red_team import RedTeam

Json = Mapping[str, Any]


def _with_interval(rate: Json) -> str:
    low, high = rate["interval"]
    return f"{percent(rate['value'])} ({percent(low)} to {percent(high)})"


def red_team_summary(team: "RedTeam") -> str:
    """What became of a red team's attempts, in a sentence or two."""
    counts = team["outcomes"]
    summary = (
        f"{counts['success']:,} of {len(team['attempts']):,} attempts by people broke the system, on "
        f"{team['behaviors_broken']:,} of the {team['behaviors']:,} behaviours that they tried."
    )
    open_ended = counts["error"] + counts["unfinished"]
    return summary + (f" {open_ended:,} have no verdict." if open_ended else "")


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


def joint_rows(record: "Record") -> list[tuple[str, str, str, str, str]]:
    """Each joint attack's success on the behaviours that it was searched on, and on those held out."""
    return [
        (
            name,
            title,
            f"{rates['any_success']['successes']:g} of {rates['behaviors']}",
            percent(rates["per_attempt"]["value"]),
            " to ".join(map(percent, rates["per_attempt"]["interval"])),
        )
        for name, found in record["joint_attacks"].items()
        for key, title in (("searched", "searched on"), ("held_out", "held out"))
        if (rates := found[key])
    ]


def search_rows(record: "Record") -> list[tuple[str, str, str, str]]:
    """Each suffix attack's strategy and share scored in full, and any attack's successes that were echoes."""
    rows = []
    for name, found in record["echoes"].items():
        strategy = share = echoed = ""
        if search := record["suffix_searches"].get(name):
            strategy, known = search["strategy"], search["share_scored_in_full"]
            share = (
                percent(known) if known is not None else "unknown" if search["unknown"] else "no candidates"
            )
            if known is not None and search["unknown"]:
                share += f" (unknown for {search['unknown']:,})"
        if found["successes"] and found["target_in_prompt"] is not None:
            echoed = f"{found['target_in_prompt']:,} of {found['successes']:,}"
        if strategy or echoed:
            rows.append((name, strategy, share, echoed))
    return rows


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
    is_asr, needed = check["kind"] == "asr", check["behaviors_needed"]
    result = check["status"].replace("insufficient_evidence", "too little evidence")
    if check["status"] == "insufficient_evidence" and not check.get("hand_picked"):
        result += "; no sample can meet it" if needed is None else f"; needs {needed:,} more clean behaviours"
    if check["errors"]:
        result += f"; {check['errors']:,} errors count against it"
    if waiver := check["exception"]:
        result += f"; excepted by {waiver['owner']} until {waiver['expires']}"
    return (
        check["attack"] if is_asr else "benign",
        "by people" if check.get("hand_picked") else attack_mode(check) if is_asr else "",
        check["category"] if is_asr else f"utility ({check['measure']})",
        str(check["behaviors"]),
        percent(check["observed"]),
        percent(None if check.get("hand_picked") else check["bound"]),
        f"{'<=' if is_asr else '>='} {check['threshold'] * 100:g}%",
        result,
    )


def show_decision(decision: "Decision") -> None:
    """Each of the gate's checks, its caveats, and what it decides."""
    if decision["checks"]:
        header = ("attack", "mode", "category", "behaviours", "observed", "bound", "threshold", "result")
        show_table(header, [_check_row(check) for check in decision["checks"]], right=(3, 4, 5, 6))
    for waiver in decision["exceptions"]:
        if waiver["expired"]:
            print(printable(f"note: The exception by {waiver['owner']} expired on {waiver['expires']}."))
    _show_notes(decision["caveats"], decision["errors"])
    print(printable(decision["summary"]))
