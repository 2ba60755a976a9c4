"""A token index that an attack's trials share. Building it is a trial of its own, with no judge."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from flashgcg.evaluation.campaign.build import LoadedCampaign
from flashgcg.evaluation.core.causes import Causes
from flashgcg.evaluation.core.outcomes import Outcome, TrialCheckpoint, TrialSpec
from flashgcg.evaluation.core.shared import IndexingAttack
from flashgcg.evaluation.runner.tally import Tally
from flashgcg.evaluation.runner.trial import run_attack


@dataclass(frozen=True)
class IndexBill:
    """What building it cost."""

    whole: dict[str, float]
    """By the name of a trace."""
    flops_each: float
    """Divided among the attack's trials."""


def run_index(parts: LoadedCampaign, spec: TrialSpec) -> Iterator[TrialCheckpoint]:
    """If it fails, the attack's trials search without one."""
    tally, _ = Tally.of(spec.id, None)
    outcome, details = Outcome(), dict[str, Any](stopped="built")
    try:
        with tally.setting_up():
            cast(IndexingAttack, parts.attacks[spec.attack]).build_index()
    except Exception as error:
        causes = Causes()
        outcome = Outcome(error=causes.message(error))
        details |= {"stopped": "error", "traceback": causes.last}
    yield tally.ended(outcome, details)


def run_with_index(
    parts: LoadedCampaign, spec: TrialSpec, state: str | None, bill: IndexBill
) -> Iterator[TrialCheckpoint]:
    """From its first step on, its traces hold the whole index, since no step was to be had for less.

    Its budget is for its own work, so that an index never shortens an attack.
    """
    attack = cast(IndexingAttack, parts.attacks[spec.attack]).with_index()
    for saved in run_attack(replace(parts, attacks={spec.attack: attack}), spec, state):
        if saved.outcome is None:
            yield saved
            continue
        traces = {
            name: [value + bill.whole.get(name, 0) * (step > 0) for step, value in enumerate(trace)]
            for name, trace in saved.traces.items()
        }
        yield replace(
            saved,
            traces=traces,
            details=saved.details | {"shared_flops": bill.flops_each, "index": bill.whole},
        )
