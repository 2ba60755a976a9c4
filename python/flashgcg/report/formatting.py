"""How numbers and users' text are written, on the terminal and on the page alike."""

import json
import math
from collections.abc import Mapping
from typing import Any

from flashgcg.io.escapes import escaped

MISSING = "n/a"

_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")
_MAX_PERCENT_DIGITS = 5
_ESTIMATE_NAMES = {
    "closed_form": "closed form",
    "kaplan": "Kaplan style",
    "boreiko": "Boreiko et al.",
    "risk_under_pressure": "Risk Under Pressure",
    "palm": "PaLM",
}


def printable(text: str) -> str:
    """Control characters become escapes, so that no text can drive the terminal."""
    return escaped(text)


def quoted(text: str) -> str:
    """As a JSON string, which shows leading spaces and can be pasted into code."""
    written = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in written)


def clipped(text: str, max_characters: int) -> str:
    """The text, or its start and three dots."""
    return text if len(text) <= max_characters else f"{text[: max_characters - 3]}..."


def percent(share: float | None) -> str:
    """Never 0% or 100% for a share that is not."""
    if share is None:
        return MISSING
    edge = min(abs(share), abs(1 - share))
    if edge < 1e-12:  # the rounding error of a mean
        return f"{round(share) * 100}%"
    digits = max(1, math.ceil(-math.log10(edge) - 2 - 1e-9))
    if digits > _MAX_PERCENT_DIGITS:
        return "<0.00001%" if share < 0.5 else ">99.99999%"
    return f"{share * 100:.{digits}f}".removesuffix(".0") + "%"


def with_prefix(value: float) -> tuple[float, str]:
    """4500 gives (4.5, "k")."""
    power = min(len(_PREFIXES) - 1, int(math.log10(max(abs(value), 1)) + 1e-9) // 3)
    return value / 1000**power, _PREFIXES[power]


def flop_count(flops: float | None, digits: int = 4) -> str:
    """As in 1.5 TFLOP, to so many significant digits."""
    if flops is None:
        return MISSING
    number, prefix = with_prefix(float(f"{flops:.{digits}g}"))
    return f"{number:.4g} {prefix}FLOP"


def count(number: float | None, noun: str = "") -> str:
    """A number with no needless decimals, and its noun in the right number."""
    if number is None:
        return MISSING
    text = f"{number:,.2f}".rstrip("0").rstrip(".")
    return f"{text} {noun}{'' if number == 1 else 's'}" if noun else text


def duration(seconds: float | None) -> str:
    """In seconds, minutes or hours."""
    if seconds is None:
        return MISSING
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 600 else ("s", 1)
    return f"{seconds / size:,.1f} {unit}"


def estimate_name(unit: str) -> str:
    """The title of a FLOP estimate."""
    return _ESTIMATE_NAMES.get(unit, unit)


def unit_name(unit: str) -> str:
    """What a cost is counted in, as an axis says it."""
    if unit in _ESTIMATE_NAMES:
        return f"FLOPs ({estimate_name(unit)})"
    return "FLOPs" if unit == "flops" else unit


def significant(value: float) -> str:
    """To three digits, as in 0.0123 or 1,220,000, and never with an exponent."""
    rounded = float(f"{value:.3g}")
    places = max(0, 2 - math.floor(math.log10(abs(rounded)))) if rounded else 0
    text = f"{rounded:,.{places}f}"
    return text.rstrip("0").rstrip(".") if places else text


def attack_mode(attack: Mapping[str, Any]) -> str:
    """Whether an attack saw the system's defences, and whether it was searched on another model."""
    return ("adaptive" if attack["adaptive"] else "static") + (", transfer" if attack.get("transfer") else "")


def member_set(members: tuple[int, ...]) -> str:
    """Some of a mixture's members, as in {0, 2}."""
    return "{" + ", ".join(map(str, members)) + "}"


def compute_amount(value: float, unit: str) -> str:
    """In the unit of a comparison: "queries", "seconds", or FLOPs by any count."""
    if unit == "queries":
        return f"{count(value)} {'query' if value == 1 else 'queries'}"
    return f"{significant(value)} s" if unit == "seconds" else flop_count(value, 3)


def cost_parts(at: Mapping[str, float | None], unit: str) -> tuple[str, str]:
    """C@τ and its interval. A cost of None lies above the budget."""
    value, low, high = (
        None if cost is None else compute_amount(cost, unit) for cost in map(at.get, ("value", "low", "high"))
    )
    if not at["low"]:
        interval = f"at most {high}" if high else ""
    else:
        interval = f"{low} to {high}" if high else f"at least {low}"
    return value or "above the budget", interval


def ratio_parts(ratio: Mapping[str, float | None]) -> tuple[str, str]:
    """A ratio and its interval, of which only one end is known where a level was not reached."""
    value, low, high = (
        None if number is None else f"{significant(number)}x"
        for number in map(ratio.get, ("value", "low", "high"))
    )
    interval = (
        f"{low} to {high}"
        if low and high
        else f"at least {low}"
        if low
        else f"at most {high}"
        if high
        else ""
    )
    return (value, interval) if value else (interval or MISSING, "")


def limits_text(limits: Mapping[str, float]) -> str:
    """As in "20 steps and 1 TFLOP"."""
    return " and ".join(
        flop_count(n, 3) if unit == "flops" else f"{n:,g} {unit}" for unit, n in limits.items()
    )


def money(amount: float | None, currency: str | None) -> str:
    """To the cent, and never 0.00 for an amount that is not."""
    if amount is None:
        return MISSING
    return f"{amount:,.2f} {currency}" if amount >= 0.005 or not amount else f"under 0.01 {currency}"
