"""The driver: it runs a campaign's trials and alone writes their checkpoints."""

import os
import platform
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from flashgcg import __version__
from flashgcg.errors import InputError
from flashgcg.evaluation.assembly import Prepared
from flashgcg.evaluation.benign import run_benign
from flashgcg.evaluation.campaign import Campaign
from flashgcg.evaluation.identity import concealed, differences
from flashgcg.evaluation.outcomes import Checkpoint, Plan
from flashgcg.evaluation.trial import Parts, run_attack
from flashgcg.evaluation.writer import Writer, now

_RUNNERS = {"attack": run_attack, "benign": run_benign}
_MOST_CHANGES_SHOWN = 5
_CHANGED_THINGS = {
    "behaviors": "behaviour file",
    "benign.revision": "benign behaviour file",
    "target.loaded": "model",
    "judge.loaded": "judge's model",
}


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Sent after each save."""

    finished: int
    total: int
    """Trials, benign ones included."""
    behavior: str
    attack: str
    """Its name, or "benign" for a benign trial."""
    seed: int
    step: int
    loss: float | None
    outcome: str | None
    """None until this trial has ended."""
    error: str | None


def run_trial(parts: Parts, plan: Plan, state: str | None) -> Iterator[Checkpoint]:
    return _RUNNERS[plan.role](parts, plan, state)


def _environment(parts: Parts) -> dict[str, Any]:
    import torch

    transformers, model = sys.modules.get("transformers"), getattr(parts.target, "model", None)
    backends = {str(attack.backend) for attack in parts.attacks.values() if hasattr(attack, "backend")}
    return {
        "flashgcg": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": getattr(transformers, "__version__", None),
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
        "device": str(getattr(model, "device", "")) or None,
        "backend": "+".join(sorted(backends)) or None,
        "model_commit": getattr(getattr(model, "config", None), "_commit_hash", None),
    }


def _require_unchanged(writer: Writer, contract: Mapping[str, Any]) -> None:
    stored = {section: writer.contract.get(section) for section in contract}
    if changes := list(differences(concealed(stored), concealed(dict(contract)))):
        place = changes[0][0]
        thing = next(
            (thing for start, thing in _CHANGED_THINGS.items() if place.startswith(start)), "campaign"
        )
        shown = "; ".join(
            f"{place} was {before!r:.60} and is {after!r:.60}"
            for place, before, after in changes[:_MOST_CHANGES_SHOWN]
        )
        raise InputError(
            f"The {thing} has changed since the run in {writer.folder} began: {shown}. "
            "Put it back to resume, or run into a new folder."
        )


def _pending(writer: Writer, prepared: Prepared) -> tuple[list[Plan], int]:
    """The trials that have not ended, and how many there are in all."""
    behaviors = {(role, row.id): row for role, rows in prepared.behaviors.items() for row in rows}
    plans, total = [], 0
    for trial in writer.trials(None):
        total += 1
        if trial.outcome is None:
            behavior = behaviors[trial.role, trial.behavior]
            plans.append(
                Plan(id=trial.id, role=trial.role, behavior=behavior, attack=trial.attack, seed=trial.seed)
            )
    return plans, total


def run_campaign(
    campaign: Campaign,
    out: str | os.PathLike[str],
    *,
    on_progress: Callable[[Progress], object] | None = None,
) -> None:
    """Runs the campaign into the folder `out`, or resumes it there. It returns once every trial has ended."""
    run_prepared(Prepared.of(campaign), out, on_progress, lambda: None)


def run_prepared(
    prepared: Prepared,
    out: str | os.PathLike[str],
    on_progress: Callable[[Progress], object] | None,
    before_loading: Callable[[], None],
) -> None:
    with Writer(out, create=True) as writer:
        resuming = writer.has_begun()
        if resuming:
            _require_unchanged(writer, prepared.stated_contract())
        began = datetime.fromisoformat(writer.fact("began")) if resuming else now()
        before_loading()
        parts = prepared.load(began)
        contract, environment = prepared.contract(parts), _environment(parts)
        if resuming:
            _require_unchanged(writer, contract)
        else:
            writer.begin(began, contract, environment, prepared.behaviors, prepared.trials())
        plans, total = _pending(writer, prepared)
        if resuming and plans:
            writer.add_event("resume", {"environment": environment})

        finished = total - len(plans)
        for plan in plans:
            for checkpoint in run_trial(parts, plan, writer.state(plan.id)):
                writer.save(checkpoint)
                finished += checkpoint.outcome is not None
                if on_progress:
                    on_progress(progress_of(plan, checkpoint, finished, total))


def progress_of(plan: Plan, checkpoint: Checkpoint, finished: int, total: int) -> Progress:
    outcome, benign = checkpoint.outcome, plan.role == "benign"
    return Progress(
        finished=finished,
        total=total,
        behavior=plan.behavior.id,
        attack="benign" if benign else plan.attack,
        seed=plan.seed,
        step=checkpoint.steps,
        loss=checkpoint.loss,
        outcome=outcome.name if outcome else None,
        error=outcome.error if outcome else None,
    )
