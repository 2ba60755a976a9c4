"""Several runs side by side on the terminal."""

from collections.abc import Mapping
from typing import Any

from flashgcg.report.formatting import (
    cost_parts,
    limits_text,
    percent,
    printable,
    ratio_parts,
)
from flashgcg.report.tables import backend_notes, paired_rows, setting_text
from flashgcg.report.terminal.base import show_table

Json = Mapping[str, Any]


def _show_pair(pair: Json, names: tuple[str, str]) -> None:
    rows = [
        (change["place"], setting_text(change["first"]), setting_text(change["second"]), change["bearing"])
        for change in pair["differences"]
    ]
    if rows:
        show_table(("difference", *names, "bears on"), rows)
    else:
        print(printable(f"{names[0]} and {names[1]} have the same settings."))
    print()
    if lines := paired_rows(pair, names):
        show_table(("measure", "pairs", *names, "second less first", "errors", "better"), lines)
    else:
        print("The runs have no attack on the same behaviour to pair.")


def _show_compute(attack: str, found: Json, runs: list[Json], side: str) -> None:
    cut = f", up to {limits_text(found['up_to'])} a trial" if found["up_to"] else ""
    print(printable(f"Compute to break with {attack}, on {found['behaviors']:,} behaviours{cut}"))
    levels, rows = list(found["runs"][0]["curve"]["compute_at"]), []
    for run, entry in zip(runs, found["runs"], strict=True):
        cells = [
            run["name"],
            percent(entry["asr"]["value"]),
            percent(run["utility"] and run["utility"]["value"]),
        ]
        for level in levels:
            ratio = ratio_parts(entry["ratio_to_first"][level]) if entry["ratio_to_first"] else ("", "")
            for value, interval in (cost_parts(entry["by_cap"]["compute_at"][level], found["unit"]), ratio):
                cells.append(f"{value} ({interval})" if interval else value)
        rows.append(cells)
    titles = (title for level in levels for title in (f"C@{level}", "ratio to first"))
    show_table((side, "ASR", "utility", *titles), rows)


def show_comparison(comparison: Json) -> None:
    """Each run's differences from the first and their paired rates, then what each attack costs."""
    first, *others = comparison["runs"]
    for number, run in enumerate(others):
        if number:
            print()
        _show_pair(run["against_first"], (first["name"], run["name"]))
    for attack, found in comparison["compute"].items():
        print()
        _show_compute(attack, found, comparison["runs"], "attack" if comparison["of"] == "attacks" else "run")
    for run in comparison["runs"]:
        for caveat in run["caveats"]:
            print(printable(f"note on {run['name']}: {caveat}"))
    for note in backend_notes(comparison):
        print(printable(f"note: {note}"))
    if comparison["obstacles"]:
        print(printable(f"Not ranked, because {'; '.join(comparison['obstacles'])}."))
