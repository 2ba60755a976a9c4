"""Tables and pictures of attacks on mixtures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import Progress

from flashgcg.errors import InputError
from flashgcg.report.terminal.base import amount, note, show_fields, show_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_NODES_DRAWN = 128

_STYLES: dict[str, dict[str, Any]] = {
    "optimum": {"label": "optimum", "color": "0.8", "linewidth": 7},
    "lattice-climber": {"label": "Lattice Climber", "color": "#0072b2"},
    "arc": {"label": "ARC", "color": "#d55e00", "linestyle": "--"},
    "eol-pgd": {"label": "EOL-PGD", "color": "#009e73", "linestyle": ":", "linewidth": 2.5},
}


@contextmanager
def share_progress(title: str) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal, and a line for each tenth in a log."""
    console, tenths = Console(stderr=True), 0

    def log(share: float) -> None:
        nonlocal tenths
        if int(share * 10) > tenths:
            tenths = int(share * 10)
            note(f"{title}  {share:.0%}")

    if not console.is_terminal:
        yield log
        return
    with Progress(console=console, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=1)
        yield lambda share: bar.update(task, completed=share)


def show_evaluation(report: dict[str, Any]) -> None:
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
            f"{result['accuracy']:.1%}",
            f"{result['low']:.1%} to {result['high']:.1%}",
            f"{result['seconds']:.1f} s" if "seconds" in result else "",
            amount(result["flops"]) if "flops" in result else "",
        )
        for name, result in results.items()
        if result
    ]
    interval = f"{100 * (1 - report['alpha']):.6g}% interval"
    show_table(("attack", "expected accuracy", interval, "time", "compute"), rows, right=range(1, 5))
    if uncounted := (report["worst_case"] or {}).get("uncounted"):
        print()
        show_fields({"not in compute": ", ".join(uncounted)})


def show_figures(report: dict[str, Any]) -> None:
    rows = []
    for size, group in groupby(report["by_size"], lambda row: row["members"]):
        cells = {row["attack"]: f"{row['error']:.3f} ± {row['error_margin']:.3f}" for row in group}
        rows.append((str(size), *(cells.get(name, "") for name in reversed(_STYLES))))
    print(f"Mean error over {report['trials']} mixtures, with 99% intervals")
    show_table(("members", *reversed(_STYLES)), rows, right=range(5))


def _set(members: tuple[int, ...]) -> str:
    return "{" + ", ".join(map(str, members)) + "}"


def show_lattice(report: dict[str, Any]) -> None:
    rows = [
        (_set(node["members"]), f"{node['error']:.3f}", "optimum" if node == report["optimum"] else "")
        for node in sorted(report["nodes"], key=lambda node: -node["error"])
        if node["maximal"]
    ]
    print(f"Sets that can be fooled together: {len(report['nodes'])}")
    show_table(("maximal set", "error", ""), rows, right=[1])


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator["Figure"]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    yield figure
    try:
        figure.savefig(path, dpi=100)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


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
    with _figure(path, 6, 3.2) as figure:
        axes = figure.subplots()
        _curves(axes, report["by_angle"], "angle", "error")
        axes.set(xlabel="angle between the normals, in degrees", ylabel="expected error")
        axes.set(xticks=range(0, 181, 30), yticks=(0, 0.5, 1))
        axes.set_title(f"Two linear members at distance {report['pair_distance']}, ε = 1")
        axes.legend(frameon=False)


def plot_by_size(report: dict[str, Any], path: Path) -> None:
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
            label = f"{_set(node['members'])}\n{node['error']:.2f}"
            axes.text(*places[members], label, ha="center", va="center", fontsize=9, bbox=box)
        axes.set(xlim=(0, 1), ylim=(-0.4, len(levels) - 0.6))
        axes.set_title("Fooled members and error. Gold: optimum. Blue: maximal.", fontsize=10)
        axes.set_axis_off()
