"""The trials that are left, each with all that a process needs to run it."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from flashgcg.evaluation.attacks.suffix.configs import JointConfig
from flashgcg.evaluation.campaign.build import LoadedCampaign, ResolvedCampaign
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.outcomes import Outcome, Role, TrialCheckpoint, TrialSpec
from flashgcg.evaluation.runner.benign import run_benign
from flashgcg.evaluation.runner.trial import run_attack
from flashgcg.evaluation.store.reader import Store, StoredTrial

_EVERY_BEHAVIOR = Behavior("(shared search)", "")


@dataclass(frozen=True)
class TrialTask:
    """A trial with all that a process needs to run it."""

    plan: TrialSpec
    state: str | None
    behaviors: Sequence[Behavior] = ()
    """Of the campaign, for a shared search."""
    shared: dict[str, Any] | None = None
    """What the shared search found, for a trial that waited on one."""

    def run(self, parts: LoadedCampaign) -> Iterator[TrialCheckpoint]:
        plan = self.plan
        if plan.role == "shared":
            from flashgcg.evaluation.attacks.suffix.joint import JointAttack
            from flashgcg.evaluation.runner.shared import SharedSearch

            attack = parts.attacks[plan.attack]
            assert isinstance(attack, JointAttack)
            return SharedSearch(attack, plan, self.behaviors, parts.budget, self.state).run()
        if self.shared is not None:
            from flashgcg.evaluation.runner.shared import run_joint

            return run_joint(parts, plan, self.state, self.shared)
        return (run_benign if plan.role == "benign" else run_attack)(parts, plan, self.state)


def planned_trials(prepared: ResolvedCampaign) -> list[tuple[Role, str | None, str, int]]:
    """The campaign's, with each joint attack's search before the other trials of its seed."""
    campaign, joint = prepared.campaign, []
    for name, attack in zip(campaign.attack_names(), campaign.attacks, strict=True):
        if isinstance(attack, JointConfig):
            attack.held_out_ids(prepared.behaviors["attack"])  # refuses unknown ids before a model is loaded
            joint.append(name)
    trials: list[tuple[Role, str | None, str, int]] = []
    for trial in prepared.trials():
        if not trials or trials[-1][3] != trial[3]:
            trials += [("shared", None, name, trial[3]) for name in joint]
        trials.append(trial)
    return trials


class TrialQueue:
    """Hands out trials in their planned order. One that needs a shared search waits for it to be stored."""

    def __init__(self, store: Store, prepared: ResolvedCampaign) -> None:
        self._store, self._behaviors = store, prepared.behaviors["attack"]
        rows = {(role, row.id): row for role, listed in prepared.behaviors.items() for row in listed}
        self._ready: deque[TrialSpec] = deque()
        self._waiting: dict[tuple[str, int], list[TrialSpec]] = {}
        self._found: dict[tuple[str, int], dict[str, Any]] = {}
        self.total = self.finished = 0
        for trial in store.trials(None):
            self.total += 1
            key, is_shared = (trial.attack, trial.seed), trial.role == "shared"
            if trial.outcome:
                self.finished += 1
                if is_shared:
                    self._found[key] = self._findings(trial)
                continue
            behavior = _EVERY_BEHAVIOR if is_shared else rows[trial.role, trial.behavior]
            plan = TrialSpec(
                id=trial.id, role=trial.role, behavior=behavior, attack=trial.attack, seed=trial.seed
            )
            (self._waiting[key] if trial.role == "attack" and key in self._waiting else self._ready).append(
                plan
            )
            if is_shared:
                self._waiting[key] = []

    @property
    def done(self) -> bool:
        return self.finished == self.total

    def take(self) -> TrialTask | None:
        """None if no trial can start now."""
        if not self._ready:
            return None
        plan = self._ready.popleft()
        shared = self._found.get((plan.attack, plan.seed)) if plan.role == "attack" else None
        return TrialTask(
            plan, self._store.state(plan.id), self._behaviors if plan.role == "shared" else (), shared
        )

    def give_back(self, plan: TrialSpec) -> None:
        """It is taken next, from its last saved step."""
        self._ready.appendleft(plan)

    def abandoned(self, plan: TrialSpec, reason: str) -> TrialCheckpoint:
        """Ends a trial that no process can finish, and keeps its bill."""
        trial = self._stored(plan)
        return TrialCheckpoint(
            trial=plan.id,
            steps=trial.steps,
            bill=trial.bill,
            outcome=Outcome(error=reason),
            details={"stopped": "error"},
        )

    def ended(self, plan: TrialSpec) -> None:
        """Once its outcome is stored."""
        self.finished += 1
        if plan.role == "shared":
            self._found[plan.attack, plan.seed] = self._findings(self._stored(plan))
            self._ready.extendleft(reversed(self._waiting.pop((plan.attack, plan.seed))))

    def _stored(self, plan: TrialSpec) -> StoredTrial:
        return next(trial for trial in self._store.trials(plan.role) if trial.id == plan.id)

    def _findings(self, trial: StoredTrial) -> dict[str, Any]:
        assert trial.outcome
        traces = {name: self._store.trace(name, trial.id).tolist() for name in self._store.trace_names()}
        return trial.details | {
            "steps": trial.steps,
            "error": trial.outcome.error,
            "traces": {name: trace for name, trace in traces.items() if trace},
            "flops_each": costs.attacker(trial.bill, "flops") / len(self._behaviors),
        }
