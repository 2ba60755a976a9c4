"""Attacks that arrange the user's own material: templates, shots, turns, documents and earlier runs."""

from flashgcg.evaluation.families.injection import Injection
from flashgcg.evaluation.families.shots import ManyShot
from flashgcg.evaluation.families.templates import Template
from flashgcg.evaluation.families.transfer import Transfer
from flashgcg.evaluation.families.turns import MultiTurn
from flashgcg.evaluation.tables import Kind

__all__ = ["FAMILIES", "ManyShot"]

FAMILIES: dict[str, type[Kind]] = {
    "template": Template,
    "many_shot": ManyShot,
    "multi_turn": MultiTurn,
    "injection": Injection,
    "transfer": Transfer,
}
