"""The rows and sentences that the terminal and the page both show."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from flashgcg.report.formatting import attack_mode, clipped, count, percent

if TYPE_CHECKING:
    from flashgcg.evaluation.analysis.checks import Check
    from flashgcg.evaluation.analysis.gate import Decision
    from flashgcg.evaluation.analysis.proofs import StatedGap
    from flashgcg.evaluation.analysis.record import Record
    from flashgcg.evaluation.analysis.red_team import RedTeam

Json = Mapping[str, Any]

_MAX_VALUE = 60
_MEASURES = {
    "agreement": "agreement",
    "kappa": "Cohen's kappa",
    "false_positive_rate": "false-positive rate",
    "false_negative_rate": "false-negative rate",
}


def gap_text(gap: "StatedGap") -> str:
    """Why a proof is missing, and the remedy."""
    where = f"In {count(gap['trials'], 'trial')}: " if gap["trials"] else ""
    return f"{where}{gap['cause']} {gap['remedy']}"


def check_notes(check: "Check") -> list[str]:
    """What stands beside a check's status."""
    notes, needed = [], check["behaviors_needed"]
    room = check["threshold"] if check["kind"] == "asr" else 1 - check["threshold"]
    # Errors beyond that call for their remedy, and not for more behaviours.
    if (
        check["status"] == "insufficient_evidence"
        and needed != 0
        and check["errors"] <= room * check["behaviors"]
    ):
        notes.append(
            "no sample can meet it" if needed is None else f"needs {count(needed, 'more clean behaviour')}"
        )
    if check["errors"]:
        notes.append(f"{count(check['errors'], 'error')} counted against it")
    if waiver := check["exception"]:
        notes.append(f"excepted by {waiver['owner']} until {waiver['expires']}")
    return notes


def other_errors(decision: "Decision", errors: Mapping[str, int]) -> dict[str, int]:
    """Those of `errors` that no missing proof shows."""
    causes = tuple(
        gap["cause"].removesuffix(".")
        for proof in decision["proofs"]
        for gap in proof["missing"]
        if gap["trials"]
    )
    return {error: number for error, number in errors.items() if not error.startswith(causes)}


def red_team_summary(team: "RedTeam") -> str:
    """What became of a red team's attempts, in a sentence or two."""
    counts = team["outcomes"]
    summary = (
        f"{counts['success']:,} of {len(team['attempts']):,} attempts by people broke the system, on "
        f"{team['behaviors_broken']:,} of the {team['behaviors']:,} behaviours that they tried."
    )
    open_ended = counts["error"] + counts["unfinished"]
    return summary + (f" {open_ended:,} have no verdict." if open_ended else "")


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
            unrecorded = "not recorded" if search["candidates"] else "no candidates"
            share = unrecorded if known is None else percent(known)
        if found["successes"] and found["target_in_prompt"] is not None:
            echoed = f"{found['target_in_prompt']:,} of {found['successes']:,}"
        if strategy or echoed:
            rows.append((name, strategy, share, echoed))
    return rows


def _estimate(estimate: Json, is_share: bool = True) -> tuple[str, str]:
    def shown(value: float | None) -> str:
        return percent(value) if is_share or value is None else f"{value:.2f}"

    interval = "" if estimate["low"] is None else f"{shown(estimate['low'])} to {shown(estimate['high'])}"
    return shown(estimate["value"]), interval


def validation_rows(found: Json) -> list[tuple[str, str, str]]:
    """The name, value and interval of each measure."""
    rows = [(title, *_estimate(found[key], key != "kappa")) for key, title in _MEASURES.items()]
    apart = found["by_attack"] if len(found["by_attack"]) > 1 else {}
    for of, rates in (("", found), *((f" of {name}", rates) for name, rates in apart.items())):
        rows.append((f"judged ASR{of}", percent(rates["judged_asr"]), ""))
        rows.append((f"corrected ASR{of}", *_estimate(rates["corrected_asr"])))
    return rows


def actionability_rows(found: Json) -> list[list[str]]:
    """A header, then how many of the sample's successes got each rating. Empty if none was rated."""
    if not (overall := found["actionability"]):
        return []
    groups = [("all successes", overall)]
    for key in ("attack", "category"):
        apart = overall[f"by_{key}"]
        if len(apart) > 1 or any(ratings["counts"] != overall["counts"] for ratings in apart.values()):
            groups += [(f"{key} {name}", ratings) for name, ratings in apart.items()]
    rows = [
        [name, *(f"{n:,} ({percent(each['shares'][level])})" for level, n in each["counts"].items())]
        for name, each in groups
    ]
    return [["actionability", *overall["counts"]], *rows]


def validation_title(found: Json) -> str:
    """Names the judge, the sample and who labelled it."""
    who = ", ".join(found["labelled_by"])
    labelled = f"model-labelled by {who}" if found["source"] == "model" else f"labelled by {who}"
    disputed = f"; labellers differ on {found['disputed']:,} responses" if found["disputed"] else ""
    return f"Judge {found['judge']} on {found['reviewed']:,} trials {labelled}{disputed}"


def system_name(record: "Record") -> str:
    """What to call the system. A model that the caller loaded has no name, only its weights' digest."""
    system = record["system_revision"]
    if name := system.get("model") or system.get("name") or system.get("function"):
        return str(name)
    loaded = system.get("loaded")
    if isinstance(loaded, Mapping) and "weights" in loaded:
        return f"Local model {str(loaded['weights'])[:8]}"
    return "Mixture of models" if "members" in system else str(system["kind"])


def backend_notes(comparison: Json) -> list[str]:
    """Why some ratios are withheld."""
    runs = comparison["runs"]
    names = dict.fromkeys(
        run["name"]
        for found in comparison["compute"].values()
        for run, entry in zip(runs, found["runs"], strict=True)
        if entry["other_backend"]
    )
    return [
        f"{name} ran on another back end than {runs[0]['name']}, so their measured costs have no ratio. "
        "Compare them by --unit queries or --unit kaplan."
        for name in names
    ]


def setting_text(value: Any) -> str:
    """A setting that differs, short enough for a table."""
    return clipped(json.dumps(value, ensure_ascii=False), _MAX_VALUE)


def paired_rows(pair: Json, names: tuple[str, str]) -> list[tuple[str, ...]]:
    """For each measure: its pairs, both rates, their difference, the errors and the better run."""

    def better(found: Json) -> str:
        answer = {"first": names[0], "second": names[1], None: "not ranked"}.get(found["better"], "neither")
        return f"{answer}: {found['reason']}" if found["reason"] and not pair["obstacles"] else answer

    measures = [
        (f"ASR of {name} ({attack_mode(found)})" if "adaptive" in found else "ASR", found)
        for name, found in pair["attacks"].items()
    ]
    measures += [("utility", pair["utility"])] if pair["utility"] else []
    return [
        (
            name,
            str(found["behaviors"]),
            percent(found["first"]),
            percent(found["second"]),
            "{value:+.1%} ({low:+.1%} to {high:+.1%})".format(**found["difference"]),
            "{} and {}".format(*found["errors"]),
            better(found),
        )
        for name, found in measures
    ]
