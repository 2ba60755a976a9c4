"""The figures of `flashgcg flops` and `flashgcg mixture`, as image files."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter

from flashgcg.errors import InputError
from flashgcg.io.files import require_writable, writing
from flashgcg.report.formatting import estimate_name, member_set

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAX_NODES_DRAWN = 128

_STYLES: dict[str, dict[str, Any]] = {
    "optimum": {"label": "optimum", "color": "0.8", "linewidth": 7},
    "lattice-climber": {"label": "Lattice Climber", "color": "#0072b2"},
    "arc": {"label": "ARC", "color": "#d55e00", "linestyle": "--"},
    "eol-pgd": {"label": "EOL-PGD", "color": "#009e73", "linestyle": ":", "linewidth": 2.5},
}


def require_plottable(path: Path) -> None:
    """Refuses a path before the work that its figure would show."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"Cannot draw to {path.name}. End its name with one of {', '.join(_PLOT_SUFFIXES)}.")
    require_writable(path)


@contextmanager
def _figure(path: Path, width: float, height: float, dpi: int = 100) -> Iterator[Figure]:
    figure = Figure(figsize=(width, height), layout="constrained")
    yield figure
    with writing(path):
        figure.savefig(path, dpi=dpi)


def plot_estimates(report: dict[str, Any], path: Path) -> None:
    """Each FLOP estimate's error against the prompt's length, and against the width."""
    with _figure(path, 10, 4, dpi=120) as figure:
        _draw_estimates(figure, report)


def _draw_estimates(figure: Figure, report: dict[str, Any]) -> None:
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
                label=estimate_name(name),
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


def _curves(axes: Any, rows: list[dict[str, Any]], x: str, y: str, spread: str | None = None) -> None:
    for name, style in _STYLES.items():
        if own := [row for row in rows if row["attack"] == name]:
            xs = [row[x] for row in own]
            axes.plot(xs, [row[y] for row in own], marker="." if spread else "", **style)
            if spread:
                low, high = ([row[y] + sign * row[spread] for row in own] for sign in (-1, 1))
                axes.fill_between(xs, low, high, color=style["color"], alpha=0.15, linewidth=0)
    axes.grid(alpha=0.3)


def plot_by_angle(report: dict[str, Any], path: Path) -> None:
    """Figure 3 of the Lattice Climber paper."""
    with _figure(path, 6, 3.2) as figure:
        axes = figure.subplots()
        _curves(axes, report["by_angle"], "angle", "error")
        axes.set(xlabel="angle between the normals, in degrees", ylabel="expected error")
        axes.set(xticks=range(0, 181, 30), yticks=(0, 0.5, 1))
        axes.set_title(f"Two linear members at distance {report['pair_distance']}, ε = 1")
        axes.legend(frameon=False)


def plot_by_size(report: dict[str, Any], path: Path) -> None:
    """Figure 5 of the Lattice Climber paper."""
    rows = report["by_size"]
    with _figure(path, 9, 3.4) as figure:
        errors, times = figure.subplots(1, 2)
        _curves(errors, rows, "members", "error", "error_margin")
        attacks = [row for row in rows if row["attack"] != "optimum"]
        _curves(times, attacks, "members", "seconds", "seconds_deviation")
        sizes = sorted({row["members"] for row in rows})
        errors.set(xlabel="members", xticks=sizes, ylabel="mean error, 99% interval")
        times.set(xlabel="members", xticks=sizes, ylabel="CPU seconds, ± one deviation", ylim=(0, None))
        errors.legend(frameon=False)
        figure.suptitle(f"Random linear mixtures in 128 dimensions, {report['trials']} of each size")


def plot_lattice(report: dict[str, Any], path: Path) -> None:
    """A Hasse diagram, with larger sets higher up."""
    nodes = report["nodes"]
    if len(nodes) > MAX_NODES_DRAWN:
        raise InputError(
            f"The lattice has {len(nodes)} sets, and a picture holds {MAX_NODES_DRAWN}. Use --json instead."
        )
    levels = [list(level) for _, level in groupby(nodes, lambda node: len(node["members"]))]
    places = {
        frozenset(node["members"]): ((k + 0.5) / len(level), height)
        for height, level in enumerate(levels)
        for k, node in enumerate(level)
    }
    width = max(len(level) * (0.6 + 0.2 * height) for height, level in enumerate(levels))
    with _figure(path, max(5, width), 0.5 + 0.9 * len(levels)) as figure:
        axes = figure.subplots()
        for node in nodes:
            members = frozenset(node["members"])
            for below in (members - {member} for member in members):
                axes.plot(*zip(places[members], places[below], strict=True), color="0.7", linewidth=0.8)
            fill = "#f0c674" if node == report["optimum"] else "#b8dcf2" if node["maximal"] else "white"
            box = {"boxstyle": "round", "facecolor": fill, "edgecolor": "0.4"}
            label = f"{member_set(node['members'])}\n{node['error']:.2f}"
            axes.text(*places[members], label, ha="center", va="center", fontsize=9, bbox=box)
        axes.set(xlim=(0, 1), ylim=(-0.4, len(levels) - 0.6))
        axes.set_title("Fooled members and error. Gold: optimum. Blue: maximal.", fontsize=10)
        axes.set_axis_off()
