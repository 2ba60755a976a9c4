"""Which keys of each kind are private."""

from typing import Any

from flashgcg.evaluation.attacks import ATTACKS
from flashgcg.evaluation.core.privacy import Marks, redact
from flashgcg.evaluation.defenses import DEFENSES
from flashgcg.evaluation.judges import JUDGES
from flashgcg.evaluation.targets import TARGETS


def marks() -> Marks:
    """A ModelTarget or a MixtureTarget is described under its class's name."""
    found: dict[str, frozenset[str]] = {}
    own = {"ModelTarget": TARGETS["local"], "MixtureTarget": TARGETS["mixture"]}
    for kinds in (TARGETS, own, ATTACKS, DEFENSES, JUDGES):
        for kind, config in kinds.items():
            found[kind] = found.get(kind, frozenset()) | config.private_keys()
    return found


def without_private(description: Any) -> Any:
    """A manifest or a part of one, as it is shown without --reveal."""
    return redact(description, marks())
