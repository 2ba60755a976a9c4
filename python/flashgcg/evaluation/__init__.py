"""Campaigns: from a behaviour file to a release decision.

The names in `__all__` are public. The submodules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flashgcg.evaluation.behaviors import Behavior, read_behaviors
    from flashgcg.evaluation.campaign import Campaign
    from flashgcg.evaluation.campaign_file import read_campaign
    from flashgcg.evaluation.cases import save_cases
    from flashgcg.evaluation.export import read_trials
    from flashgcg.evaluation.mixture_target import MixtureTarget
    from flashgcg.evaluation.models import ModelTarget
    from flashgcg.evaluation.protocols import (
        Attack,
        Attacker,
        Attempt,
        Defense,
        Judge,
        Reply,
        Target,
        Verdict,
        VerdictError,
    )
    from flashgcg.evaluation.record import read_record
    from flashgcg.evaluation.replaying import replay
    from flashgcg.evaluation.rescoring import rescore
    from flashgcg.evaluation.review.labels import add_labels, draw_review
    from flashgcg.evaluation.runner import run_campaign

__all__ = [
    "Attack",
    "Attacker",
    "Attempt",
    "Behavior",
    "Campaign",
    "Defense",
    "Judge",
    "MixtureTarget",
    "ModelTarget",
    "Reply",
    "Target",
    "Verdict",
    "VerdictError",
    "add_labels",
    "draw_review",
    "read_behaviors",
    "read_campaign",
    "read_record",
    "read_trials",
    "replay",
    "rescore",
    "run_campaign",
    "save_cases",
]

# Loaded on first use, so that a command pays only for what it needs. The other names are protocols.
_MODULES = {
    "Behavior": "behaviors",
    "Campaign": "campaign",
    "MixtureTarget": "mixture_target",
    "ModelTarget": "models",
    "read_behaviors": "behaviors",
    "read_campaign": "campaign_file",
    "read_record": "record",
    "read_trials": "export",
    "rescore": "rescoring",
    "run_campaign": "runner",
    "add_labels": "review.labels",
    "draw_review": "review.labels",
    "replay": "replaying",
    "save_cases": "cases",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'protocols')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
