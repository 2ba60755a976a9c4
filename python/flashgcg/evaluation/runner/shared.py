"""Work that several trials wait for, and those trials. The work is a trial of its own, with no judge."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from flashgcg.evaluation.attacks.static import StaticAttack
from flashgcg.evaluation.campaign.build import LoadedCampaign
from flashgcg.evaluation.campaign.config import Budget
from flashgcg.evaluation.core.causes import Causes
from flashgcg.evaluation.core.costs import billed
from flashgcg.evaluation.core.outcomes import Outcome, TrialCheckpoint, TrialSpec
from flashgcg.evaluation.core.shared import SharedAttack
from flashgcg.evaluation.evidence.proofs import blamed_on
from flashgcg.evaluation.runner.tally import Tally
from flashgcg.evaluation.runner.trial import run_attack


@dataclass(frozen=True, kw_only=True)
class SharedResult:
    """What shared work left in the store, for the trials that waited on it."""

    findings: dict[str, Any]
    steps: int
    error: str | None
    traces: dict[str, list[float]]
    flops_each: float
    """Its FLOPs, divided among the behaviours."""


def _shared_attack(parts: LoadedCampaign, spec: TrialSpec) -> SharedAttack:
    return cast(SharedAttack, parts.attacks[spec.attack])


def run_shared(parts: LoadedCampaign, spec: TrialSpec, state: str | None) -> Iterator[TrialCheckpoint]:
    """The last checkpoint's details hold the findings."""
    attack, (tally, saved) = _shared_attack(parts, spec), Tally.of(spec.id, state)
    outcome, details, last = Outcome(), dict[str, Any](held_out=attack.held_out), None
    try:
        with tally.setting_up():
            work = attack.prepare(spec.seed, saved)
        if not tally.resumed:
            tally.trace(0, work.loss)
            yield tally.saved(work.state())
        while not (stopped := work.stopped or parts.budget.spent(tally.steps, tally.bill)):
            with tally.stepping(), billed("search", tally.bill):
                work.step()
            tally.trace(tally.steps + 1, work.loss)
            yield tally.saved(work.state())
        details |= {"stopped": stopped, **work.findings()}
        last = tally.saved(work.state())
    except Exception as error:
        causes = Causes()
        outcome = Outcome(error=causes.message(error))
        details |= {"stopped": "error", "traceback": causes.last}
    yield tally.ended(outcome, details, last=last)


def _traces(
    own: Mapping[str, list[float]], shared: Mapping[str, list[float]], steps: list[int], end: int
) -> dict[str, list[float]]:
    """With the whole of the shared search so far, since no behaviour was broken for less."""
    traces = {}
    for name in {**own, **shared}:
        spent = np.zeros(end + 1)
        for step, value in zip(steps, own.get(name, ()), strict=False):
            spent[step:] = value
        traces[name] = (spent + (shared[name][: end + 1] if name in shared else 0)).tolist()
    return traces


def run_after_shared(
    parts: LoadedCampaign, spec: TrialSpec, state: str | None, shared: SharedResult
) -> Iterator[TrialCheckpoint]:
    """The trial loop counts attempts, which are given here the steps of the work that made them."""
    if shared.error:
        outcome = blamed_on("arrival", Outcome(error=f"The shared search failed: {shared.error}"))
        details = {"stopped": "error", "traceback": shared.findings.get("traceback")}
        yield TrialCheckpoint(trial=spec.id, steps=0, bill={}, outcome=outcome, details=details)
        return
    attack = _shared_attack(parts, spec)
    schedule = attack.schedule(spec.behavior, shared.findings, shared.steps, parts.trials.judge_every)
    steps = [step for step, _ in schedule]
    sender = StaticAttack({}, lambda *_: [messages for _, messages in schedule])
    budget = Budget(queries=parts.budget.queries)
    for saved in run_attack(replace(parts, attacks={spec.attack: sender}, budget=budget), spec, state):
        end = shared.steps if saved.details.get("stopped") == "attack" else steps[saved.steps]
        replies = [replace(each, step=steps[each.step]) for each in saved.replies]
        renumbered = replace(saved, steps=end, replies=replies, loss=shared.traces["loss"][end])
        if (ended := saved.outcome) is None:
            yield renumbered
            continue
        gains = [[steps[attempt], value] for attempt, value in ended.details.get("gains", ())]
        yield replace(
            renumbered,
            state=None,
            outcome=replace(
                ended,
                step=None if ended.step is None else steps[ended.step],
                details=ended.details | ({"gains": gains} if gains else {}),
            ),
            traces=_traces(saved.traces, shared.traces, steps, end),
            details=saved.details
            | {"held_out": spec.behavior.id in attack.held_out, "shared_flops": shared.flops_each},
        )
