"""The family of an attack: its mechanism, which a suite can hold out whole."""

from collections.abc import Mapping
from typing import Any

SUFFIX = "suffix"

_SUFFIX_SEARCHES = ("gcg", "random", "joint", "lattice-gcg")


def family_named(name: str) -> str:
    """Holding out one suffix search would mean little while another was tuned on."""
    return SUFFIX if name in _SUFFIX_SEARCHES else name


def families_of(attack: Mapping[str, Any]) -> set[str]:
    """From its description. A team's own attack may give a "family" there; otherwise its class names it."""
    own = family_named(str(attack.get("family") or attack["kind"]))
    combined = {
        SUFFIX: own == "injection" and attack.get("search"),
        "template": own == SUFFIX and attack.get("template"),
    }
    return {own, *(family for family, is_used in combined.items() if is_used)}
