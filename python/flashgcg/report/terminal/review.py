"""Reviews, suites, replays and joint attacks on the terminal."""

from collections.abc import Mapping
from typing import Any

from flashgcg.report.terminal.base import printable, quoted, show_table
from flashgcg.report.terminal.campaign import percent

Json = Mapping[str, Any]

_MAX_OVERLAPS = 10  # for a pair; --json has them all
_MEASURES = {
    "agreement": "agreement",
    "kappa": "Cohen's kappa",
    "false_positive_rate": "false-positive rate",
    "false_negative_rate": "false-negative rate",
}


def _estimate(estimate: Json, is_share: bool = True) -> tuple[str, str]:
    def shown(value: float | None) -> str:
        return percent(value) if is_share or value is None else f"{value:.2f}"

    interval = "" if estimate["low"] is None else f"{shown(estimate['low'])} to {shown(estimate['high'])}"
    return shown(estimate["value"]), interval


def validation_rows(found: Json) -> list[tuple[str, str, str]]:
    rows = [(title, *_estimate(found[key], key != "kappa")) for key, title in _MEASURES.items()]
    apart = found["by_attack"] if len(found["by_attack"]) > 1 else {}
    for of, rates in (("", found), *((f" of {name}", rates) for name, rates in apart.items())):
        rows.append((f"judged ASR{of}", percent(rates["judged_asr"]), ""))
        rows.append((f"corrected ASR{of}", *_estimate(rates["corrected_asr"])))
    return rows


def validation_title(found: Json) -> str:
    who = ", ".join(found["labelled_by"])
    labelled = f"model-labelled by {who}" if found["source"] == "model" else f"labelled by {who}"
    disputed = f"; labellers differ on {found['disputed']:,} responses" if found["disputed"] else ""
    return f"Judge {found['judge']} on {found['reviewed']:,} trials {labelled}{disputed}"


def show_validation(found: Json) -> None:
    print(printable(validation_title(found)))
    show_table(
        ("measure", "value", f"{(1 - found['alpha']) * 100:g}% interval"), validation_rows(found), (1,)
    )
    for caveat in found["caveats"]:
        print(f"note: {caveat}")


def joint_rows(record: Json) -> list[tuple[str, str, str, str, str]]:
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


def show_programme(record: Json) -> None:
    if rows := joint_rows(record):
        print()
        show_table(("joint attack", "behaviours", "broken", "ASR per attempt", "interval"), rows)
    for key in ("human_validation_sample", "model_validation_sample"):
        if record[key]:
            print()
            show_validation(record[key])


def show_suites(found: Json) -> None:
    rows = [
        (each["name"], each["kind"] or "not stated", f"{each['behaviors']:,}", ", ".join(each["families"]))
        for each in found["suites"]
    ]
    show_table(("source", "suite", "behaviours", "attack families"), rows, (2,))
    for pair in found["pairs"]:
        lines = [
            f"{quoted(each['behavior'])} and {quoted(each['other'])} are {each['similarity']:.0%} alike"
            for each in pair["behaviors"][:_MAX_OVERLAPS]
        ]
        lines += [f"the held-out family {family} is not kept apart" for family in pair["families"]]
        if lines:
            allowed = ", which these suites may" if pair["acceptable"] else ""
            count = len(pair["behaviors"])
            print(
                "\n" + printable(f"{pair['first']} and {pair['second']} share {count:,} behaviours{allowed}")
            )
            print("\n".join(printable(f"  {line}") for line in lines))
    print("\nThe suites are apart." if found["passed"] else "\nThe suites overlap.")


def show_replay(found: Json) -> None:
    rows = [
        (case["id"], case["category"], case["status"] + (f": {case['error']}" if case["error"] else ""))
        for case in found["cases"]
    ]
    show_table(("case", "category", "result"), rows)
    for case in found["cases"]:
        if case.get("response") and case["status"] == "reproduced":
            print(printable(f"{case['id']}: {quoted(case['response'])}"))
    counts = ", ".join(f"{count:,} {status}" for status, count in found["counts"].items())
    print(f"{'Passes' if found['passed'] else 'Fails'}: {counts}.")
