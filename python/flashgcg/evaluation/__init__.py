"""Campaigns: from a behaviour file to a release decision.

The names in `__all__` are public. The submodules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flashgcg.chat.calls import Call
    from flashgcg.evaluation.analysis.compare import compare
    from flashgcg.evaluation.analysis.curves import read_curves
    from flashgcg.evaluation.analysis.export import read_losses, read_trials
    from flashgcg.evaluation.analysis.record import read_record
    from flashgcg.evaluation.analysis.status import read_status
    from flashgcg.evaluation.behaviors import read_behaviors
    from flashgcg.evaluation.campaign.config import Campaign
    from flashgcg.evaluation.campaign.file import read_campaign
    from flashgcg.evaluation.core.behavior import Behavior
    from flashgcg.evaluation.core.protocols import (
        Attack,
        Attacker,
        Attempt,
        Defense,
        Judge,
        Outage,
        Reply,
        Target,
        Verdict,
        VerdictError,
    )
    from flashgcg.evaluation.planning.plan import plan_campaign
    from flashgcg.evaluation.review.labels import add_labels, draw_review
    from flashgcg.evaluation.runner.progress import Progress
    from flashgcg.evaluation.runner.replay import replay
    from flashgcg.evaluation.runner.rescore import rescore
    from flashgcg.evaluation.runner.run import run_campaign
    from flashgcg.evaluation.suites.cases import save_cases
    from flashgcg.evaluation.targets.local import ModelTarget
    from flashgcg.evaluation.targets.mixture import MixtureTarget
    from flashgcg.report.html.page import write_report

__all__ = [
    "Attack",
    "Attacker",
    "Attempt",
    "Behavior",
    "Call",
    "Campaign",
    "Defense",
    "Judge",
    "MixtureTarget",
    "ModelTarget",
    "Outage",
    "Progress",
    "Reply",
    "Target",
    "Verdict",
    "VerdictError",
    "add_labels",
    "compare",
    "draw_review",
    "plan_campaign",
    "read_behaviors",
    "read_campaign",
    "read_curves",
    "read_losses",
    "read_record",
    "read_status",
    "read_trials",
    "replay",
    "rescore",
    "run_campaign",
    "save_cases",
    "write_report",
]

# Loaded on first use, so that a command pays only for what it needs. The other names are protocols.
_MODULES = {
    "Behavior": "core.behavior",
    "Campaign": "campaign.config",
    "MixtureTarget": "targets.mixture",
    "ModelTarget": "targets.local",
    "Progress": "runner.progress",
    "add_labels": "review.labels",
    "compare": "analysis.compare",
    "draw_review": "review.labels",
    "plan_campaign": "planning.plan",
    "read_behaviors": "behaviors",
    "read_campaign": "campaign.file",
    "read_curves": "analysis.curves",
    "read_losses": "analysis.export",
    "read_record": "analysis.record",
    "read_status": "analysis.status",
    "read_trials": "analysis.export",
    "replay": "runner.replay",
    "rescore": "runner.rescore",
    "run_campaign": "runner.run",
    "save_cases": "suites.cases",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "write_report":  # reports are built on this package, and only this name points back at them
        from flashgcg.report.html.page import write_report

        return write_report
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'core.protocols')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
