"""The report of `flashgcg flops`, as tables and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError
from flashgcg.report.terminal.base import amount, show_table

_LABELS = {
    "closed_form": "closed form",
    "kaplan": "Kaplan style",
    "boreiko": "Boreiko et al.",
    "risk_under_pressure": "Risk Under Pressure",
    "palm": "PaLM",
}
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    print()
    show_table(header, rows, right=range(1, len(header)))


def _show_measured(measured: dict[str, Any]) -> None:
    total = measured["flops"]
    for title in ("phase", "kernel"):
        parts = measured[f"by_{title}"].items()
        _table(
            (title, "a step", "share"),
            [(name, amount(flops), f"{flops / total:.1%}") for name, flops in parts],
        )
    rate, machine = measured["flops_per_second"], measured["machine_flops_per_second"]
    print(
        f"\nA step is {amount(total)} in {measured['seconds']:.2f} s on the {measured['backend']} back end."
    )
    print(f"That is {amount(rate)}/s, {rate / machine:.0%} of the machine's {amount(machine)}/s in torch.mm.")
    print(f"Setting up took {amount(sum(measured['setup_by_phase'].values()))}, once.")
    if measured["unknown"]:
        print(f"The count is too low by the work of: {', '.join(measured['unknown'])}")


def _show_audit(audit: dict[str, Any]) -> None:
    rows = [
        (name, amount(flops), amount(audit["witness_flops"][name]))
        for name, flops in audit["ledger_flops"].items()
    ]
    rows += [(name, amount(flops), "seen, no sizes") for name, flops in audit["unsized_flops"].items()]
    rows += [(name, amount(flops), "cannot see it") for name, flops in audit["unseen_flops"].items()]
    print(f"\nAudit of one more step against {audit['witness']}:")
    _table(("kernel", "ledger", "witness"), rows)
    print()
    for name, calls in audit["missing_calls"].items():
        print(f"Launched and not in the ledger: {name}, {calls} times")
    if audit["difference"] is not None:
        print(f"On what the witness sized, the ledger differs by {audit['difference']:+.2%}.")
    print("The audit passed." if audit["passed"] else "The audit FAILED.")


def show(report: dict[str, Any]) -> None:
    shape, steps = report["shape"], report["steps"]
    lengths = " + ".join(f"{shape[part]} {part}" for part in ("prefix", "suffix", "tail", "target"))
    print(f"{report['size']['parameters']:,} parameters; width {shape['width']}; tokens: {lengths}")
    if "measured" in report:
        _show_measured(report["measured"])
    rows = [
        (
            _LABELS[name],
            amount(e["flops"]),
            amount(e["flops"] * steps),
            "" if e["error"] is None else f"{e['error']:+.1%}",
        )
        for name, e in report["estimates"].items()
    ]
    against = "measured" if "measured" in report else "closed form"
    _table(("estimate", "a step", f"steps: {steps}", f"against {against}"), rows)
    if "audit" in report:
        _show_audit(report["audit"])


def require_plottable(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"Cannot draw to {path.name}. End its name with one of {', '.join(_PLOT_SUFFIXES)}.")


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter, ScalarFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    by_prompt, by_width = figure.subplots(1, 2)
    for axes, sweep in ((by_prompt, "prompt"), (by_width, "width")):
        points = report["sweep"][sweep]
        shapes = [point["shape"] for point in points]
        prompts = [shape["prefix"] + shape["tail"] - shape["template"] for shape in shapes]
        widths = [shape["width"] for shape in shapes]
        xs = prompts if sweep == "prompt" else widths
        for name, marker in zip(report["estimates"], "osD^x", strict=False):
            axes.plot(
                xs,
                [point["estimates"][name]["error"] for point in points],
                marker=marker,
                label=_LABELS[name],
            )
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xscale("log")
        axes.set_xticks(xs)
        axes.minorticks_off()
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        if points:
            axes.set_xlabel(
                f"prompt tokens, at width {widths[0]}"
                if sweep == "prompt"
                else f"width, at {prompts[0]} prompt tokens"
            )
    by_prompt.set_yscale("symlog", linthresh=1, linscale=1.5)
    by_prompt.set_ylim(bottom=min(by_prompt.dataLim.ymin, 0) - 0.05)
    by_prompt.set_yticks(
        [
            tick
            for tick in (-0.5, 0, 0.5, 1, 2, 5, 10, 20, 50)
            if by_prompt.get_ylim()[0] <= tick <= by_prompt.get_ylim()[1]
        ]
    )
    by_prompt.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    by_prompt.set_ylabel(f"error against the {'measured count' if 'measured' in report else 'closed form'}")
    figure.legend(*by_width.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"FLOPs of a GCG step: {report['model']}", parse_math=False)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
