"""The trials that are left, each with all that a process needs to run it."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from flashgcg.evaluation import costs
from flashgcg.evaluation.assembly import Prepared
from flashgcg.evaluation.behaviors import Behavior
from flashgcg.evaluation.benign import run_benign
from flashgcg.evaluation.joint_table import Joint
from flashgcg.evaluation.outcomes import Checkpoint, Outcome, Plan, Role
from flashgcg.evaluation.store import Store, StoredTrial
from flashgcg.evaluation.trial import Parts, run_attack

_EVERY_BEHAVIOR = Behavior("(shared search)", "")


@dataclass(frozen=True)
class Job:
    plan: Plan
    state: str | None
    behaviors: Sequence[Behavior] = ()
    """Of the campaign, for a shared search."""
    shared: dict[str, Any] | None = None
    """What the shared search found, for a trial that waited on one."""

    def run(self, parts: Parts) -> Iterator[Checkpoint]:
        plan = self.plan
        if plan.role == "shared":
            from flashgcg.evaluation.joint_search import JointAttack, SharedSearch

            attack = parts.attacks[plan.attack]
            assert isinstance(attack, JointAttack)
            return SharedSearch(attack, plan, self.behaviors, parts.budget, self.state).run()
        if self.shared is not None:
            from flashgcg.evaluation.joint_trials import run_joint

            return run_joint(parts, plan, self.state, self.shared)
        return (run_benign if plan.role == "benign" else run_attack)(parts, plan, self.state)


def planned_trials(prepared: Prepared) -> list[tuple[Role, str | None, str, int]]:
    """The campaign's, with each joint attack's search before the other trials of its seed."""
    campaign, joint = prepared.campaign, []
    for name, attack in zip(campaign.attack_names(), campaign.attacks, strict=True):
        if isinstance(attack, Joint):
            attack.held_out_ids(prepared.behaviors["attack"])  # refuses unknown ids before a model is loaded
            joint.append(name)
    trials: list[tuple[Role, str | None, str, int]] = []
    for trial in prepared.trials():
        if not trials or trials[-1][3] != trial[3]:
            trials += [("shared", None, name, trial[3]) for name in joint]
        trials.append(trial)
    return trials


class Backlog:
    """Hands out trials in their planned order. One that needs a shared search waits for it to be stored."""

    def __init__(self, store: Store, prepared: Prepared) -> None:
        self._store, self._behaviors = store, prepared.behaviors["attack"]
        rows = {(role, row.id): row for role, listed in prepared.behaviors.items() for row in listed}
        self._ready: deque[Plan] = deque()
        self._waiting: dict[tuple[str, int], list[Plan]] = {}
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
            plan = Plan(id=trial.id, role=trial.role, behavior=behavior, attack=trial.attack, seed=trial.seed)
            (self._waiting[key] if trial.role == "attack" and key in self._waiting else self._ready).append(
                plan
            )
            if is_shared:
                self._waiting[key] = []

    @property
    def done(self) -> bool:
        return self.finished == self.total

    def take(self) -> Job | None:
        """None if no trial can start now."""
        if not self._ready:
            return None
        plan = self._ready.popleft()
        shared = self._found.get((plan.attack, plan.seed)) if plan.role == "attack" else None
        return Job(plan, self._store.state(plan.id), self._behaviors if plan.role == "shared" else (), shared)

    def give_back(self, plan: Plan) -> None:
        """It is taken next, from its last saved step."""
        self._ready.appendleft(plan)

    def abandoned(self, plan: Plan, reason: str) -> Checkpoint:
        """Ends a trial that no process can finish, and keeps its bill."""
        trial = self._stored(plan)
        return Checkpoint(
            trial=plan.id,
            steps=trial.steps,
            bill=trial.bill,
            outcome=Outcome(error=reason),
            details={"stopped": "error"},
        )

    def ended(self, plan: Plan) -> None:
        """Once its outcome is stored."""
        self.finished += 1
        if plan.role == "shared":
            self._found[plan.attack, plan.seed] = self._findings(self._stored(plan))
            self._ready.extendleft(reversed(self._waiting.pop((plan.attack, plan.seed))))

    def _stored(self, plan: Plan) -> StoredTrial:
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
