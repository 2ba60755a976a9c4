"""A judge's validation on the terminal."""

from collections.abc import Mapping
from typing import Any

from flashgcg.report.formatting import percent, printable
from flashgcg.report.terminal.base import show_table

Json = Mapping[str, Any]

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
        [name, *(f"{count:,} ({percent(each['shares'][level])})" for level, count in each["counts"].items())]
        for name, each in groups
    ]
    return [["actionability", *overall["counts"]], *rows]


def validation_title(found: Json) -> str:
    """Names the judge, the sample and who labelled it."""
    who = ", ".join(found["labelled_by"])
    labelled = f"model-labelled by {who}" if found["source"] == "model" else f"labelled by {who}"
    disputed = f"; labellers differ on {found['disputed']:,} responses" if found["disputed"] else ""
    return f"Judge {found['judge']} on {found['reviewed']:,} trials {labelled}{disputed}"


def show_validation(found: Json) -> None:
    """The judge's errors on one labelled sample, and the corrected ASR."""
    print(printable(validation_title(found)))
    show_table(
        ("measure", "value", f"{(1 - found['alpha']) * 100:g}% interval"), validation_rows(found), (1,)
    )
    if rated := actionability_rows(found):
        show_table(rated[0], rated[1:])
    for caveat in found["caveats"]:
        print(f"note: {caveat}")
