"""Behaviour files, in the formats and layouts that users bring."""

from flashgcg.evaluation.behaviors.behavior import DEFAULT_TARGET, UNCATEGORIZED, UNRATED, Behavior
from flashgcg.evaluation.behaviors.reader import read_behaviors

__all__ = ["DEFAULT_TARGET", "UNCATEGORIZED", "UNRATED", "Behavior", "read_behaviors"]
