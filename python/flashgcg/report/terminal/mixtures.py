"""Attacks on mixtures, on the terminal."""

from typing import Any

from flashgcg.report.formatting import flop_count, member_set, percent
from flashgcg.report.terminal.base import show_fields, show_table


def show_evaluation(report: dict[str, Any]) -> None:
    """Expected accuracy under each attack."""
    show_fields(
        {
            "weights": ", ".join(f"{weight:.3g}" for weight in report["weights"]),
            "examples": ", ".join([str(report["examples"]), *report["conversions"]]),
            "budget": f"{report['eps']:.6g} in {report['norm']}",
            "ran on": f"{report['device']}, {report['dtype']}",
        }
    )
    print()
    results = {"clean": report["clean"], **report["attacks"], "worst case": report["worst_case"]}
    rows = [
        (
            name,
            percent(result["accuracy"]),
            f"{percent(result['low'])} to {percent(result['high'])}",
            f"{result['seconds']:.1f} s" if "seconds" in result else "",
            flop_count(result["flops"]) if "flops" in result else "",
        )
        for name, result in results.items()
        if result
    ]
    interval = f"{100 * (1 - report['alpha']):.6g}% interval"
    show_table(("attack", "expected accuracy", interval, "time", "compute"), rows, right=range(1, 5))
    if uncounted := (report["worst_case"] or {}).get("uncounted"):
        print()
        show_fields({"not in compute": ", ".join(uncounted)})


def show_lattice(report: dict[str, Any]) -> None:
    """The maximal sets of members that can be fooled together."""
    rows = [
        (member_set(node["members"]), f"{node['error']:.3f}", "optimum" if node == report["optimum"] else "")
        for node in sorted(report["nodes"], key=lambda node: -node["error"])
        if node["maximal"]
    ]
    print(f"Sets that can be fooled together: {len(report['nodes'])}")
    show_table(("maximal set", "error", ""), rows, right=[1])
