"""Overlap between suites, and replayed cases, on the terminal."""

from collections.abc import Mapping
from typing import Any

from flashgcg.report.formatting import printable, quoted
from flashgcg.report.terminal.base import show_table

Json = Mapping[str, Any]

_MAX_OVERLAPS = 10  # for a pair; --json has them all


def show_suites(found: Json) -> None:
    """Each suite, and what any two share."""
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
    """Each case's result, and whether all hold."""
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
