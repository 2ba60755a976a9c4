"""How the report's templates write numbers, settings and users' text."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from markupsafe import Markup

from flashgcg.report.formatting import (
    MISSING,
    compute_amount,
    cost_parts,
    count,
    duration,
    estimate_name,
    flop_count,
    limits_text,
    percent,
    printable,
    ratio_parts,
    significant,
)

MAX_CHARACTERS = 4000


def visible(value: Any) -> Any:
    """Every value on its way into the page. Characters that would hide or reorder text become escapes."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    if len(value) > MAX_CHARACTERS:  # a suffix stands at the end of its message
        half = MAX_CHARACTERS // 2
        value = f"{value[:half]} [{len(value) - MAX_CHARACTERS:,} characters left out] {value[-half:]}"
    return "\n".join(map(printable, value.split("\n")))


def efficiency(value: float | None) -> str:
    """Of risk for each FLOP, in percentage points for each TFLOP."""
    return MISSING if value is None else significant(value * 1e14)


def settings(values: Mapping[str, Any], lead: str = "") -> Iterator[tuple[str, str]]:
    """Nested settings as names and texts, without those that are not set."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from settings(value, f"{lead}{key}.")
        elif value is not None and value != []:
            yield lead + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


FILTERS: dict[str, Callable[..., Any]] = {
    "percent": percent,
    "compute_amount": compute_amount,
    "cost_parts": cost_parts,
    "limits_text": limits_text,
    "ratio_parts": ratio_parts,
    "counted": count,
    "flops": partial(flop_count, digits=3),
    "efficiency": efficiency,
    "duration": duration,
    "settings": settings,
    "estimate_name": estimate_name,
}
