"""Curves of risk and of loss for a paper: as tidy rows, and as figures."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flashgcg.errors import InputError
from flashgcg.io.files import require_writable, writing
from flashgcg.io.spreadsheet import write_csv
from flashgcg.report.formatting import printable, unit_name
from flashgcg.stats import RiskCurve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = Mapping[str, Any]

_SUFFIXES = (".csv", ".pdf", ".svg", ".png")
# Okabe and Ito's, which stay apart under colour blindness. The dashes keep them apart in grey.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#000000", "#e69f00")
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_PANEL_INCHES = (4.8, 3.4)
_LOG_RATIO = 30  # between the costs on one axis, past which the cheapest would vanish on a linear one


def require_savable(path: Path) -> None:
    """Refuses a path before the work whose curves would go there."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"Cannot tell what to write as {path.name}. End its name in {', '.join(_SUFFIXES)}.")
    require_writable(path)


def curve_rows(curves: Mapping[str, RiskCurve], unit: str) -> Iterator[Row]:
    """One for each point of each curve."""
    for name, curve in curves.items():
        points = (curve.caps, curve.risk, *curve.band(curve.risk))
        yield from _points({"curve": name, "unit": unit}, [each.tolist() for each in points])


def comparison_rows(comparison: Mapping[str, Any]) -> Iterator[Row]:
    """As `curve_rows`, with a curve for each run, and the attack beside it."""
    for attack, found in comparison["compute"].items():
        for run, entry in zip(comparison["runs"], found["runs"], strict=True):
            columns = [entry["by_cap"][key] for key in ("compute", "risk", "low", "high")]
            yield from _points({"attack": attack, "curve": run["name"], "unit": found["unit"]}, columns)


def _points(labels: Row, columns: Sequence[Sequence[float]]) -> Iterator[Row]:
    for cap, risk, low, high in zip(*columns, strict=True):
        yield {**labels, "cap": cap, "risk": risk, "low": low, "high": high}


def save_curves(
    curves: Mapping[str, RiskCurve], path: str | os.PathLike[str], *, unit: str = "flops"
) -> None:
    """Writes named risk curves as one figure (.pdf, .svg or .png), or as a row for each point (.csv).

    `unit` names the unit of their costs.
    """
    if not isinstance(curves, Mapping) or not all(isinstance(each, RiskCurve) for each in curves.values()):
        raise InputError('curves must map names to curves, as in {"gcg": stats.risk_curve(costs, broken)}.')
    save_risk(list(curve_rows(curves, unit)), Path(path))


def save_risk(rows: Sequence[Row], path: Path) -> None:
    """The rows of `curve_rows` or `comparison_rows`. A figure has a panel for each attack compared."""
    if _saved_as_table(rows, path, "There is no curve to save. Give trials of at least one attack."):
        return
    from flashgcg.report.plots import drawing

    panels, (width, height) = _grouped(rows, "attack"), _PANEL_INCHES
    with drawing(path, width, height * len(panels), dpi=300) as figure:
        for axes, ((title,), shown) in zip(
            figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True
        ):
            _draw_risk(axes, shown)
            axes.set_title(printable(title or ""), parse_math=False)


def save_losses(rows: Sequence[Row], path: Path, unit: str) -> None:
    """The rows of `read_losses`. A figure has each trial's lowest loss so far against its cost in `unit`."""
    if _saved_as_table(rows, path, "No trial that has ended has a loss. Only attacks that search give one."):
        return
    from flashgcg.report.plots import drawing

    with drawing(path, *_PANEL_INCHES, dpi=300) as figure:
        axes, handles = figure.subplots(), {}
        for ((name,), own), color, dashes in zip(
            _grouped(rows, "attack").items(), cycle(_COLORS), cycle(_DASHES)
        ):
            for trial in _grouped(own, "behavior", "seed").values():
                costs, losses = ([row[key] for row in trial] for key in (unit, "best_loss"))
                style: dict[str, Any] = {"color": color, "linestyle": dashes, "linewidth": 1, "alpha": 0.7}
                (handles[name],) = axes.step(costs, losses, where="post", marker=".", markevery=[-1], **style)
        axes.set_ylabel("lowest loss so far")
        _finish(axes, handles, [row[unit] or 0 for row in rows], f"a trial's {unit_name(unit)}")


def _saved_as_table(rows: Sequence[Row], path: Path, if_empty: str) -> bool:
    require_savable(path)
    if not rows:
        raise InputError(if_empty)
    if is_table := path.suffix.lower() == ".csv":
        with writing(path), path.open("w", encoding="utf-8", newline="") as file:
            write_csv(file, lambda: rows)
    return is_table


def _grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(map(row.get, keys))].append(row)
    return groups


def _draw_risk(axes: "Axes", rows: Sequence[Row]) -> None:
    from matplotlib.ticker import PercentFormatter

    handles = {}
    for ((name,), points), color, dashes in zip(
        _grouped(rows, "curve").items(), cycle(_COLORS), cycle(_DASHES)
    ):
        caps, risk, low, high = ([row[key] for row in points] for key in ("cap", "risk", "low", "high"))
        axes.fill_between(caps, low, high, step="post", color=color, alpha=0.15, linewidth=0)
        axes.vlines(
            caps[-1], low[-1], high[-1], color=color, alpha=0.3, linewidth=3
        )  # this step has no width
        (handles[name],) = axes.step(
            caps, risk, where="post", color=color, linestyle=dashes, marker="o", markersize=4, markevery=[-1]
        )
    axes.set(ylim=(-0.02, 1.02), ylabel="trials broken")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _finish(axes, handles, [row["cap"] for row in rows], f"cap on a trial's {unit_name(rows[0]['unit'])}")


def _finish(axes: "Axes", handles: Mapping[str, Any], costs: Sequence[float], label: str) -> None:
    from matplotlib.ticker import EngFormatter

    positive = [cost for cost in costs if cost > 0]
    if positive and min(positive) * _LOG_RATIO < max(positive):
        axes.set_xscale("log")
        axes.set_xlim(min(positive) / 1.5, max(positive) * 1.5)
    else:
        axes.set_xlim(left=0)
    if positive and max(positive) >= 1e4:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel(printable(label), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    names = [printable(str(name)) for name in handles]
    legend = axes.legend(list(handles.values()), [" "] * len(names), frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):  # a leading _ or a $ must stay text
        text.set(text=name, parse_math=False)
