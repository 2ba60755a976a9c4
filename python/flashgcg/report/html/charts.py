"""The geometry of the report's charts, in percent of the plot. templates/parts.html draws it.

Only numbers pass through here, so a chart's markup never holds a user's text unescaped.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from flashgcg.report.formatting import with_prefix

_TICKS = 5
_COLORS = 8
_LOG_RATIO = 30  # between two curves' compute, past which the cheaper would vanish on a linear axis


@dataclass(frozen=True)
class Axis:
    """A range, with a label for each tick."""

    title: str
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def place(self, values: ArrayLike) -> NDArray[np.float64]:
        """Where values lie, in percent of the axis."""
        scale = np.log10 if self.is_log else np.asarray
        low, high = scale(self.low), scale(self.high)
        inside = np.clip(np.asarray(values, dtype=np.float64), self.low, self.high)
        return np.asarray(100 * (scale(inside) - low) / (high - low)).round(2)


def linear_axis(title: str, values: Sequence[float], *, whole: bool = False) -> Axis:
    """From 0, or below it if a value is, to a round number."""
    low, high = min([0, *values]), max([0, *values])
    locator = MaxNLocator(_TICKS, steps=(1, 2, 5, 10), integer=whole, min_n_ticks=1)
    ticks = [float(tick) for tick in locator.tick_values(low, high if high > low else low + 1)]
    return Axis(title, ticks[0], ticks[-1], {tick: compact(tick) for tick in ticks})


def log_axis(title: str, values: Sequence[float]) -> Axis:
    """From one power of ten to another, around the values above 0."""
    powers = [math.log10(value) for value in values if value > 0]
    first = math.floor(min(powers))
    last = max(math.ceil(max(powers)), first + 1)
    ticks = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / _TICKS))]
    return Axis(title, 10.0**first, 10.0**last, {tick: compact(tick) for tick in ticks}, is_log=True)


def share_axis(title: str) -> Axis:
    """From 0% to 100%."""
    return Axis(title, 0, 1, {quarter / 4: f"{quarter * 25}%" for quarter in range(5)})


def compact(value: float) -> str:
    """A tick's label."""
    number, prefix = with_prefix(value) if abs(value) >= 1e4 else (value, "")
    return f"{number:.4g}{prefix}"


@dataclass(frozen=True)
class Line:
    """A series, as the points of SVG shapes."""

    style: str  # a class in the style sheet
    label: str
    points: str
    band: str | None
    whisker: str | None  # the band of a lone point, which has no width
    end: tuple[float, float]


@dataclass(frozen=True)
class Chart:
    """Two axes and the lines between them."""

    x: Axis
    y: Axis
    lines: list[Line] = field(default_factory=list)

    def add(
        self,
        style: str,
        label: str,
        x: ArrayLike,
        y: ArrayLike,
        band: tuple[ArrayLike, ArrayLike] | None = None,
        *,
        stairs: bool = False,
    ) -> None:
        """Adds a line. With `stairs`, each value holds until the next."""
        across = self.x.place(x)

        def corners(values: ArrayLike) -> list[tuple[float, float]]:
            xs, ys = across, 100 - self.y.place(values)
            if stairs:
                xs, ys = np.repeat(xs, 2)[1:], np.repeat(ys, 2)[:-1]
            return list(zip(xs.tolist(), ys.tolist(), strict=True))

        line, area, whisker = corners(y), None, None
        if band is not None:
            low, high = map(corners, band)
            area = _listed(high + low[::-1])
            if across[-1] - across[0] < 1:
                whisker = _listed([low[-1], high[-1]])
        self.lines.append(Line(style, label, _listed(line), area, whisker, line[-1]))


def series_style(number: int) -> str:
    """The class that gives a series its colour."""
    return f"series-{number % _COLORS}"


def risk_chart(
    curves: Mapping[str, Mapping[str, Any]],
    style: Callable[[str], str],
    across: str,
    title: str,
    *,
    stairs: bool = False,
) -> Chart:
    """A line with its band for each named curve, against the curves' values under `across`."""
    values = [value for curve in curves.values() for value in curve[across]]
    ends = [curve[across][-1] for curve in curves.values() if len(curve[across]) > 1]
    if across == "compute" and ends and 0 < min(ends) * _LOG_RATIO < max(ends):
        axis = log_axis(title, values)
    else:
        axis = linear_axis(title, values, whole=True)
    chart = Chart(axis, share_axis("risk"))
    for name, curve in curves.items():
        chart.add(
            style(name), name, curve[across], curve["risk"], (curve["low"], curve["high"]), stairs=stairs
        )
    return chart


def _listed(points: list[tuple[float, float]]) -> str:
    """Neighbours that round to one place are drawn once."""
    return " ".join(point for point, _ in groupby(f"{x:.1f},{y:.1f}" for x, y in points))
