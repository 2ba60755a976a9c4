"""The family of an attack: its mechanism, which a suite can hold out whole."""

from collections.abc import Mapping
from typing import Any

from flashgcg.evaluation.attacks import ATTACKS
from flashgcg.evaluation.attacks.base import SUFFIX
from flashgcg.evaluation.core.traits import AttackTraits


def family_named(name: str) -> str:
    """Holding out one suffix search would mean little while another was tuned on."""
    return (ATTACKS[name].family if name in ATTACKS else None) or name


def families_of(attack: Mapping[str, Any]) -> set[str]:
    """From its description. A team's own attack may give a "family" there; otherwise its class names it."""
    own = family_named(str(attack.get("family") or attack["kind"]))
    combined = {
        SUFFIX: AttackTraits.of(attack).search_at is not None,
        "template": own == SUFFIX and attack.get("template"),
    }
    return {own, *(family for family, is_used in combined.items() if is_used)}
