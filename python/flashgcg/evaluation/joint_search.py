"""The search that a joint attack's trials share. It is a trial of its own, which no judge reads."""

import json
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation import costs
from flashgcg.evaluation.behaviors import Behavior
from flashgcg.evaluation.campaign import Budget
from flashgcg.evaluation.costs import Bill, billed, charge
from flashgcg.evaluation.identity import derived_seed
from flashgcg.evaluation.joint_table import FurtherModel, Joint
from flashgcg.evaluation.models import ModelTarget
from flashgcg.evaluation.outcomes import Checkpoint, Outcome, Plan, public_message
from flashgcg.evaluation.protocols import Attacker
from flashgcg.evaluation.suffixes import _PROBE, SuffixAttacker, _as_asked, billed_step
from flashgcg.evaluation.tables import Context
from flashgcg.search.conversation import PLACEHOLDER
from flashgcg.search.joint import JointSearch
from flashgcg.search.options import CandidateFilter, Goal
from flashgcg.search.vocabulary import same_vocabulary


def _loaded(stated: Any, source: ModelTarget, context: Context) -> ModelTarget:
    if isinstance(stated, FurtherModel):
        system = next((message["content"] for message in source.with_system([])), None)
        stated = ModelTarget(
            *stated.load(context),
            system=system if stated.system is None else stated.system or None,
            template_kwargs=stated.template_kwargs,
        )
    target: ModelTarget = stated.dated(context.began)
    return target


class JointAttack:
    def __init__(self, stated: Joint, context: Context) -> None:
        self._description = stated.describe()
        source, self.filters = stated.searched(context, self._description)
        if source is context.mixture:
            raise InputError(
                "The joint attack cannot search on a mixture. Give it a source, with further ones in models."
            )
        self.framing = stated.framing() or _as_asked
        self.stated, self.config = stated, stated.config()
        self.sources = [source, *(_loaded(each, source, context) for each in stated.models)]
        for number, further in enumerate(self.sources[1:], 1):
            if not same_vocabulary(source.tokenizer, further.tokenizer):
                raise InputError(
                    f"models[{number}] of the joint attack does not share the target's tokenizer, so a token "
                    "of one means nothing to the other. Choose a model with the same vocabulary."
                )
        # Settings that these models cannot serve are refused now, before the run begins.
        self.backend = self.search(self.goals([_PROBE]), 0, None).result().backend

    def describe(self) -> Mapping[str, Any]:
        models = [
            (stated.describe() if isinstance(stated, FurtherModel) else {}) | dict(source.describe())
            for stated, source in zip(self.stated.models, self.sources[1:], strict=True)
        ]
        return self._description | {"models": models}

    def start(self, behavior: Behavior, seed: int, state: Any) -> Attacker:
        raise InputError("A joint attack has no search for one behaviour. Run it in a campaign.")

    def goals(self, behaviors: Sequence[Behavior]) -> list[Goal]:
        weights = self.stated.model_weights or [1.0] * len(self.sources)
        return [
            Goal(
                source.model,
                source.tokenizer,
                source.with_system(self.framing(row, PLACEHOLDER)),
                row.target,
                weight=self.stated.weights.get(row.id, 1.0) * weight,
                template_kwargs=source.template_kwargs,
            )
            for row in behaviors
            for source, weight in zip(self.sources, weights, strict=True)
        ]

    def search(
        self, goals: Sequence[Goal], seed: int, state: Any, passing: CandidateFilter | None = None
    ) -> JointSearch:
        config = replace(self.config, seed=derived_seed(self.config.seed, seed))
        return JointSearch(
            goals, config, progressive=self.stated.progressive, candidate_filter=passing, state=state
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
        plan: Plan,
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

    def run(self) -> Iterator[Checkpoint]:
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

    def _saved(self, search: JointSearch, loss: float) -> Checkpoint:
        progress = self._progress
        progress.search, step = search.state(), len(progress.traces.get("flops", ()))
        values = {name: costs.attacker(progress.bill, name) for name in ("flops", "seconds")}
        for name, value in (values | progress.bill.get(costs.ESTIMATES, {}) | {"loss": loss}).items():
            progress.traces.setdefault(name, [0.0] * step).append(value)
        suffix = search._stepper.summary().suffix
        if not progress.best or progress.best[-1][1] != suffix:
            progress.best.append((step, suffix))
        return self._checkpoint(state=json.dumps(vars(progress)), loss=loss)

    def _checkpoint(self, **fields: Any) -> Checkpoint:
        bill = {party: dict(amounts) for party, amounts in self._progress.bill.items()}
        return Checkpoint(trial=self._plan.id, steps=self._steps, bill=bill, **fields)
