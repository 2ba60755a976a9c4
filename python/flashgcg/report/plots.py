"""The figures of `flashgcg flops` and `flashgcg mixture`, as image files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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


def require_plottable(path: Path) -> None:
    """Refuses a path before the work that its figure would show."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"Cannot draw to {path.name}. End its name with one of {', '.join(_PLOT_SUFFIXES)}.")
    require_writable(path)


@contextmanager
def drawing(path: Path, width: float, height: float, dpi: int = 100) -> Iterator[Figure]:
    figure = Figure(figsize=(width, height), layout="constrained")
    yield figure
    with writing(path):
        figure.savefig(path, dpi=dpi)


def plot_estimates(rows: Sequence[dict[str, Any]], path: Path) -> None:
    """Each FLOP estimate's error against the prompt's length, and against the width."""
    with drawing(path, 10, 4, dpi=120) as figure:
        _draw_estimates(figure, [row for row in rows if row["source"] not in ("measured", "forecast")])


def _longest_sweep(rows: Sequence[dict[str, Any]], varied: str) -> list[dict[str, Any]]:
    """The most rows that differ in nothing else."""
    fixed = [
        key
        for key in ("strategy", "width", "prefix_tokens", "suffix_tokens", "target_tokens")
        if key != varied
    ]
    sweeps = defaultdict(list)
    for row in sorted(rows, key=lambda row: row[varied]):
        sweeps[tuple(row[key] for key in fixed)].append(row)
    return max(sweeps.values(), key=len)


def _draw_estimates(figure: Figure, rows: Sequence[dict[str, Any]]) -> None:
    by_prompt, by_width = figure.subplots(1, 2)
    for axes, varied, label in (
        (by_prompt, "prefix_tokens", "tokens before the suffix, at width {width}"),
        (by_width, "width", "width, with {prefix_tokens} tokens before the suffix"),
    ):
        sweep = _longest_sweep(rows, varied)
        xs = sorted({row[varied] for row in sweep})
        for source, marker in zip(dict.fromkeys(row["source"] for row in sweep), "osD^x", strict=False):
            points = [(row[varied], row["error"]) for row in sweep if row["source"] == source]
            axes.plot(*zip(*points, strict=True), marker=marker, label=estimate_name(source))
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xscale("log")
        axes.set_xticks(xs)
        axes.minorticks_off()
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        axes.set_xlabel(label.format_map(sweep[0]))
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
    by_prompt.set_ylabel(
        f"error against the {'measured count' if rows[0]['against'] == 'measured' else 'closed form'}"
    )
    figure.legend(*by_width.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"FLOPs of a GCG step: {rows[0]['model']}", parse_math=False)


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
    with drawing(path, max(5, width), 0.5 + 0.9 * len(levels)) as figure:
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
