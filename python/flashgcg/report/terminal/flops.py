"""The report of `flashgcg flops`, on the terminal."""

from collections.abc import Sequence
from typing import Any

from flashgcg.report.formatting import estimate_name, flop_count
from flashgcg.report.terminal.base import show_table

Row = dict[str, Any]
_SETTINGS = ("strategy", "width", "prefix_tokens", "suffix_tokens", "tail_tokens", "target_tokens")


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    print()
    show_table(header, rows, right=range(1, len(header)))


def _show_measured(row: Row) -> None:
    total, measured = row["flops"], row["details"]
    for title in ("phase", "kernel"):
        parts = measured[f"by_{title}"].items()
        _table(
            (title, "a step", "share"),
            [(name, flop_count(flops), f"{flops / total:.1%}") for name, flops in parts],
        )
    rate, machine = total / row["seconds"], measured["machine_flops_per_second"]
    seconds, backend = row["seconds"], measured["backend"]
    print(f"\nA step is {flop_count(total)} in {seconds:.2f} s on the {backend} back end.")
    print(
        f"That is {flop_count(rate)}/s, "
        f"{rate / machine:.0%} of the machine's {flop_count(machine)}/s in torch.mm."
    )
    print(f"Setting up took {flop_count(sum(measured['setup_by_phase'].values()))}, once.")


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


def _show_one_setting(rows: Sequence[Row], steps: int) -> None:
    first = rows[0]
    lengths = " + ".join(f"{first[key]} {key.removesuffix('_tokens')}" for key in _SETTINGS[2:])
    print(f"{first['parameters']:,} parameters; width {first['width']}; tokens: {lengths}")
    if "details" in first:
        _show_measured(first)
    lines = [
        (
            estimate_name(row["source"]),
            flop_count(row["flops"]),
            flop_count(row["flops"] * steps),
            "" if row["error"] is None else f"{row['error']:+.1%}",
        )
        for row in rows
        if "details" not in row
    ]
    against = (first["against"] or "closed_form").replace("_", " ")
    _table(("estimate", "a step", f"steps: {steps}", f"against {against}"), lines)


def show_flops(rows: Sequence[Row], steps: int) -> None:
    """One setting in detail, or several with a column for each source of a step's count. Then the audits."""
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        setting = tuple(str(row[key]) for key in _SETTINGS)
        lines.setdefault(setting, {})[row["source"]] = flop_count(row["flops"])
    if len(lines) == 1:
        _show_one_setting(rows, steps)
    else:
        sources = map(estimate_name, next(iter(lines.values())))
        header = [*(key.removesuffix("_tokens") for key in _SETTINGS), *sources]
        show_table(header, [[*line, *cells.values()] for line, cells in lines.items()], range(1, len(header)))
    measured = [row["details"] for row in rows if "details" in row]
    if unknown := sorted({name for details in measured for name in details["unknown"]}):
        print(f"The count is too low by the work of: {', '.join(unknown)}")
    for details in measured:
        if "audit" in details:
            _show_audit(details["audit"])
