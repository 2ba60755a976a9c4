"""Attacks on classifiers that draw one of several models at random. The names in `__all__` are public."""

from flashgcg.mixtures.arc import ARC
from flashgcg.mixtures.attack import AttackResult, worst_case
from flashgcg.mixtures.climber import LatticeClimber
from flashgcg.mixtures.lattice import AdversarialLattice, LatticeNode
from flashgcg.mixtures.mixture import Mixture
from flashgcg.mixtures.pgd import EOLPGD, LOEPGD
from flashgcg.mixtures.training import train_adversarially

__all__ = [
    "ARC",
    "EOLPGD",
    "LOEPGD",
    "AdversarialLattice",
    "AttackResult",
    "LatticeClimber",
    "LatticeNode",
    "Mixture",
    "train_adversarially",
    "worst_case",
]
