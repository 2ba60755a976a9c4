"""How the report's templates write numbers, settings and users' text."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from markupsafe import Markup

from flashgcg.report.terminal.base import amount, printable
from flashgcg.report.terminal.flops import _LABELS

MAX_CHARACTERS = 4000
_NONE = "n/a"


def visible(value: Any) -> Any:
    """Every value on its way into the page. Characters that would hide or reorder text become escapes."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    if len(value) > MAX_CHARACTERS:  # a suffix stands at the end of its message
        half = MAX_CHARACTERS // 2
        value = f"{value[:half]} [{len(value) - MAX_CHARACTERS:,} characters left out] {value[-half:]}"
    return "\n".join(map(printable, value.split("\n")))


def percent(share: float | None) -> str:
    """Never 0% or 100% for a share that is not."""
    if share is None:
        return _NONE
    edge = min(share, 1 - share)
    digits = next((digits for digits in range(1, 6) if edge >= 10 ** -(digits + 2)), 1)
    return f"{share * 100:.{digits}f}".removesuffix(".0") + "%"


def count(number: float | None, noun: str = "") -> str:
    if number is None:
        return _NONE
    text = f"{number:,.2f}".rstrip("0").rstrip(".")
    return f"{text} {noun}{'' if number == 1 else 's'}" if noun else text


def flops(value: float | None) -> str:
    return _NONE if value is None else amount(float(f"{value:.3g}"))


def efficiency(value: float | None) -> str:
    """Of risk for each FLOP, in percentage points for each TFLOP."""
    return _NONE if value is None else f"{float(f'{value * 1e14:.3g}'):g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _NONE
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 600 else ("s", 1)
    return f"{seconds / size:,.1f} {unit}"


def settings(values: Mapping[str, Any], lead: str = "") -> Iterator[tuple[str, str]]:
    """Nested settings as names and texts, without those that are not set."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from settings(value, f"{lead}{key}.")
        elif value is not None and value != []:
            yield lead + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def estimate_name(unit: str) -> str:
    return _LABELS.get(unit, unit)


FILTERS: dict[str, Callable[..., Any]] = {
    "percent": percent,
    "counted": count,
    "flops": flops,
    "efficiency": efficiency,
    "duration": duration,
    "settings": settings,
    "estimate_name": estimate_name,
}
