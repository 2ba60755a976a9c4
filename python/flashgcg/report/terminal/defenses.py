"""A campaign's defences and endpoints on the terminal."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from flashgcg.report.formatting import attack_mode, flop_count, percent, printable
from flashgcg.report.terminal.base import show_table

if TYPE_CHECKING:
    from flashgcg.evaluation.analysis.record import Record

Json = Mapping[str, Any]


def _value(rate: Json | None) -> str:
    return percent(rate["value"] if rate else None)


def _defense_row(defense: Json) -> tuple[str, ...]:
    missed, spent = defense["missed"], defense["costs"]
    queries = spent.get("queries")
    return (
        defense["name"],
        f"{missed['successes']:g} of {missed['count']}" if missed else "n/a",
        "n/a" if defense["correlation"] is None else f"{defense['correlation']:+.2f}",
        _value(defense["benign_stopped"]),
        percent(defense["utility_lost"]),
        f"{flop_count(spent['flops'] / queries, 3)}, {1000 * spent['seconds'] / queries:,.1f} ms"
        if queries
        else "n/a",
    )


def show_defenses(record: "Record") -> None:
    """The models that endpoints named, and the system with and without each defence."""
    for part, models in record["observed_models"].items():
        for seen in models:
            print(
                printable(f"the {part}'s endpoint named {seen['model']}, {seen['first']} to {seen['last']}")
            )
    if not (found := record["defense_outcomes"]):
        return
    rows = [
        (
            line["attack"],
            attack_mode(record["attack_revision"][line["attack"]]),
            "defended" if line["defended"] else "model alone",
            *(percent(line[stage]) if line["defended"] else "" for stage in ("produced", "released")),
            _value(line["asr"]),
            flop_count(line["mean_flops"], 3),
            _value(line["utility"]),
        )
        for line in found["side_by_side"]
    ]
    print()
    show_table(
        ("attack", "mode", "system", "produced", "released", "ASR", "compute a trial", "utility"), rows
    )
    print()
    header = ("defence", "missed", "correlation", "benign stopped", "utility lost", "cost a query")
    show_table(header, [_defense_row(defense) for defense in found["defenses"]])
