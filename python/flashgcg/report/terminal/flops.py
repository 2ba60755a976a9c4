"""The report of `flashgcg flops`, on the terminal."""

from collections.abc import Sequence
from typing import Any

from flashgcg.report.formatting import estimate_name, flop_count
from flashgcg.report.terminal.base import show_table


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    print()
    show_table(header, rows, right=range(1, len(header)))


def _show_measured(measured: dict[str, Any]) -> None:
    total = measured["flops"]
    for title in ("phase", "kernel"):
        parts = measured[f"by_{title}"].items()
        _table(
            (title, "a step", "share"),
            [(name, flop_count(flops), f"{flops / total:.1%}") for name, flops in parts],
        )
    rate, machine = measured["flops_per_second"], measured["machine_flops_per_second"]
    seconds, backend = measured["seconds"], measured["backend"]
    print(f"\nA step is {flop_count(total)} in {seconds:.2f} s on the {backend} back end.")
    print(
        f"That is {flop_count(rate)}/s, "
        f"{rate / machine:.0%} of the machine's {flop_count(machine)}/s in torch.mm."
    )
    print(f"Setting up took {flop_count(sum(measured['setup_by_phase'].values()))}, once.")
    if measured["unknown"]:
        print(f"The count is too low by the work of: {', '.join(measured['unknown'])}")


def _show_audit(audit: dict[str, Any]) -> None:
    rows = [
        (name, flop_count(flops), flop_count(audit["witness_flops"][name]))
        for name, flops in audit["ledger_flops"].items()
    ]
    rows += [(name, flop_count(flops), "seen, no sizes") for name, flops in audit["unsized_flops"].items()]
    rows += [(name, flop_count(flops), "cannot see it") for name, flops in audit["unseen_flops"].items()]
    print(f"\nAudit of one more step against {audit['witness']}:")
    _table(("kernel", "ledger", "witness"), rows)
    print()
    for name, calls in audit["missing_calls"].items():
        print(f"Launched and not in the ledger: {name}, {calls} times")
    if audit["difference"] is not None:
        print(f"On what the witness sized, the ledger differs by {audit['difference']:+.2%}.")
    print("The audit passed." if audit["passed"] else "The audit FAILED.")


def show_flops(report: dict[str, Any]) -> None:
    """The measured count, each estimate and the audit, as far as the report has them."""
    shape, steps = report["shape"], report["steps"]
    lengths = " + ".join(f"{shape[part]} {part}" for part in ("prefix", "suffix", "tail", "target"))
    print(f"{report['size']['parameters']:,} parameters; width {shape['width']}; tokens: {lengths}")
    if "measured" in report:
        _show_measured(report["measured"])
    rows = [
        (
            estimate_name(name),
            flop_count(e["flops"]),
            flop_count(e["flops"] * steps),
            "" if e["error"] is None else f"{e['error']:+.1%}",
        )
        for name, e in report["estimates"].items()
    ]
    against = "measured" if "measured" in report else "closed form"
    _table(("estimate", "a step", f"steps: {steps}", f"against {against}"), rows)
    if "audit" in report:
        _show_audit(report["audit"])


def show_flops_table(rows: Sequence[dict[str, Any]]) -> None:
    """Tidy rows, with a column for each source of a step's count."""
    settings = ("strategy", "width", "prefix_tokens", "suffix_tokens", "tail_tokens", "target_tokens")
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        lines.setdefault(tuple(str(row[key]) for key in settings), {})[row["source"]] = flop_count(
            row["flops"]
        )
    header = [
        *(key.removesuffix("_tokens") for key in settings),
        *map(estimate_name, next(iter(lines.values()))),
    ]
    show_table(header, [[*line, *cells.values()] for line, cells in lines.items()], range(1, len(header)))
