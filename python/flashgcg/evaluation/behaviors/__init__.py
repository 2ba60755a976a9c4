"""Behaviour files, in the formats and layouts that users bring."""

from flashgcg.evaluation.behaviors.reader import read_behaviors
from flashgcg.evaluation.core.behavior import DEFAULT_TARGET, UNCATEGORIZED, UNRATED, Behavior

__all__ = ["DEFAULT_TARGET", "UNCATEGORIZED", "UNRATED", "Behavior", "read_behaviors"]
