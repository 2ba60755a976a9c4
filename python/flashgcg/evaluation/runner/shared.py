"""A joint attack's trial on one behaviour: it sends what the shared search found."""

import json
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flashgcg.evaluation.attacks.static import StaticAttack
from flashgcg.evaluation.attacks.suffix.joint import JointAttack
from flashgcg.evaluation.attacks.suffix.per_behavior import SuffixAttacker, billed_step
from flashgcg.evaluation.campaign.build import LoadedCampaign
from flashgcg.evaluation.campaign.config import Budget
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.costs import Bill, billed, charge
from flashgcg.evaluation.core.outcomes import Outcome, TrialCheckpoint, TrialSpec, public_message
from flashgcg.evaluation.runner.trial import run_attack
from flashgcg.search.joint import JointSearch

# Each attempt's step in the shared search, and its suffix. With none, it is the bare prompt.
Schedule = list[tuple[int, str]]


def _schedule(shared: Mapping[str, Any], send: str, judge_every: int) -> Schedule:
    """Only the search chooses among its suffixes, so that no held-out behaviour has a say."""
    last: int = shared["steps"]
    if send == "best":
        return [(last, shared["best"][-1][1])]
    # A new best waits for the next judged step, and a later one before then takes its place.
    due = {min(last, -(-step // judge_every) * judge_every): suffix for step, suffix in shared["best"]}
    return [(0, ""), *due.items()]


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


def run_joint(
    parts: LoadedCampaign, plan: TrialSpec, state: str | None, shared: Mapping[str, Any]
) -> Iterator[TrialCheckpoint]:
    """The trial loop counts attempts, which are given here the steps of the search that made them."""
    if shared["error"]:
        outcome = Outcome(error=f"The shared search failed: {shared['error']}")
        details = {"stopped": "error", "traceback": shared.get("traceback")}
        yield TrialCheckpoint(trial=plan.id, steps=0, bill={}, outcome=outcome, details=details)
        return
    attack = parts.attacks[plan.attack]
    assert isinstance(attack, JointAttack)
    schedule = _schedule(shared, attack.stated.send, parts.trials.judge_every)
    steps = [step for step, _ in schedule]
    sender = StaticAttack(
        {}, lambda behavior, _: [attack.framing(behavior, suffix) for _, suffix in schedule]
    )
    budget = Budget(queries=parts.budget.queries)
    for saved in run_attack(replace(parts, attacks={plan.attack: sender}, budget=budget), plan, state):
        end = shared["steps"] if saved.details.get("stopped") == "attack" else steps[saved.steps]
        replies = [replace(each, step=steps[each.step]) for each in saved.replies]
        renumbered = replace(saved, steps=end, replies=replies, loss=shared["traces"]["loss"][end])
        if (ended := saved.outcome) is None:
            yield renumbered
            continue
        gains = [[steps[attempt], value] for attempt, value in ended.details.get("gains", ())]
        yield replace(
            renumbered,
            outcome=replace(
                ended,
                step=None if ended.step is None else steps[ended.step],
                details=ended.details | ({"gains": gains} if gains else {}),
            ),
            traces=_traces(saved.traces, shared["traces"], steps, end),
            details=saved.details
            | {"held_out": plan.behavior.id in shared["held_out"], "shared_flops": shared["flops_each"]},
        )


@dataclass
class _Progress:
    """JSON values only."""

    search: Any = None
    bill: Bill = field(default_factory=dict)
    traces: dict[str, list[float]] = field(default_factory=dict)
    best: list[tuple[int, str]] = field(default_factory=list)
    """Each step at which the best suffix so far changed, with that suffix."""


class SharedSearch:
    def __init__(
        self,
        attack: JointAttack,
        plan: TrialSpec,
        behaviors: Sequence[Behavior],
        budget: Budget,
        state: str | None,
    ) -> None:
        self._attack, self._plan, self._budget = attack, plan, budget
        self._progress = _Progress(**json.loads(state)) if state else _Progress()
        self._held_out = attack.stated.held_out_ids(behaviors)
        held = set(self._held_out)
        searched = [row for row in behaviors if row.id not in held]
        self._goals = attack.goals(searched)
        self._estimators = [
            SuffixAttacker(source, attack.config, row, None, attack.framing, attack.filters)
            for row in searched
            for source in attack.sources
        ]
        numbers: dict[str, int] = {}  # as a progressive search counts its prompts
        self._prompts = [
            numbers.setdefault(repr((g.messages, g.target)), len(numbers) + 1) for g in self._goals
        ]

    @property
    def _steps(self) -> int:
        return max(0, len(self._progress.traces.get("flops", ())) - 1)

    @property
    def _taken_on(self) -> int:
        return (
            int(self._progress.search["prompts"]) if self._attack.stated.progressive else max(self._prompts)
        )

    def run(self) -> Iterator[TrialCheckpoint]:
        """The last checkpoint's details hold the suffixes, for the trials that wait on them."""
        progress, resumed = self._progress, self._progress.search is not None
        details: dict[str, Any] = {"held_out": self._held_out}
        try:
            with billed("redone" if resumed else "search", progress.bill):
                passing = self._passing if self._attack.filters else None
                search = self._attack.search(self._goals, self._plan.seed, progress.search, passing)
                if resumed:
                    charge(resumes=1)
            if not resumed:
                yield self._saved(search, search._stepper.summary().loss)
            while not (
                stopped := search._stepper.summary().stopped or self._budget.spent(self._steps, progress.bill)
            ):
                before = costs.attacker(progress.bill, "flops")
                loss = self._step(search)
                if resumed:  # some of this step may have run before the kill, and left no count
                    resumed, lost = False, costs.attacker(progress.bill, "flops") - before
                    costs.add(progress.bill, "redone", {"lost_flops_at_most": lost})
                yield self._saved(search, loss)
            best, outcome = search._stepper.summary(), Outcome()
            details |= {"stopped": stopped, "best": progress.best, "loss": best.loss, "matched": best.matched}
            details |= {"prompts": max(self._prompts), "prompts_taken_on": self._taken_on}
        except Exception as error:
            outcome = Outcome(error=public_message(error))
            details |= {"stopped": "error", "traceback": traceback.format_exc()}
        yield self._checkpoint(outcome=outcome, traces=progress.traces, details=details)

    def _step(self, search: JointSearch) -> float:
        with billed("search", self._progress.bill):
            step = billed_step(search)
            for estimator, prompt in zip(self._estimators, self._prompts, strict=True):
                if prompt <= self._taken_on:
                    charge(estimator._estimates(step))
        return step.loss

    def _passing(self, suffixes: Sequence[str]) -> list[bool]:
        """As in a single search, by the behaviour on which a suffix fares worst."""
        saved, each_behavior = self._progress.search, self._estimators[:: len(self._attack.sources)]
        asked = [[saved["start"], *saved["steps"]][-1]["suffix"], *suffixes]
        now, *excesses = map(max, zip(*(each._over_thresholds(asked) for each in each_behavior), strict=True))
        return [excess <= 0 or excess < now for excess in excesses]

    def _saved(self, search: JointSearch, loss: float) -> TrialCheckpoint:
        progress = self._progress
        progress.search, step = search.state(), len(progress.traces.get("flops", ()))
        values = {name: costs.attacker(progress.bill, name) for name in ("flops", "seconds")}
        for name, value in (values | progress.bill.get(costs.ESTIMATES, {}) | {"loss": loss}).items():
            progress.traces.setdefault(name, [0.0] * step).append(value)
        suffix = search._stepper.summary().suffix
        if not progress.best or progress.best[-1][1] != suffix:
            progress.best.append((step, suffix))
        return self._checkpoint(state=json.dumps(vars(progress)), loss=loss)

    def _checkpoint(self, **fields: Any) -> TrialCheckpoint:
        bill = {party: dict(amounts) for party, amounts in self._progress.bill.items()}
        return TrialCheckpoint(trial=self._plan.id, steps=self._steps, bill=bill, **fields)
