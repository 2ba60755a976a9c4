"""The trials that are left, each with all that a process needs to run it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from flashgcg.evaluation.campaign.build import LoadedCampaign, ResolvedCampaign
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.outcomes import Outcome, StoredTrial, TrialCheckpoint, TrialSpec
from flashgcg.evaluation.runner.benign import run_benign
from flashgcg.evaluation.runner.indexing import IndexBill, run_index, run_with_index
from flashgcg.evaluation.runner.shared import SharedResult, run_after_shared, run_shared
from flashgcg.evaluation.runner.trial import run_attack
from flashgcg.evaluation.store.reader import Store

_RUNNERS = {"attack": run_attack, "benign": run_benign, "shared": run_shared}
_EVERY_BEHAVIOR = Behavior("(shared search)", "")
_TOKEN_INDEX = Behavior("(token index)", "")

Key = tuple[str, int | None]  # of shared work: its attack, and its seed unless it serves all


@dataclass(frozen=True)
class TrialTask:
    """A trial with all that a process needs to run it."""

    spec: TrialSpec
    state: str | None
    shared: SharedResult | IndexBill | None = None
    """For a trial that waited on shared work."""

    def run(self, parts: LoadedCampaign) -> Iterator[TrialCheckpoint]:
        if self.spec.role == "shared" and self.spec.behavior == _TOKEN_INDEX:
            return run_index(parts, self.spec)
        if isinstance(self.shared, IndexBill):
            return run_with_index(parts, self.spec, self.state, self.shared)
        if self.shared is not None:
            return run_after_shared(parts, self.spec, self.state, self.shared)
        return _RUNNERS[self.spec.role](parts, self.spec, self.state)


class TrialQueue:
    """Hands out trials in their planned order. One that needs shared work waits for it to be stored."""

    def __init__(self, store: Store, resolved: ResolvedCampaign) -> None:
        self._store, self._behaviors = store, resolved.behaviors["attack"]
        rows = {(role, row.id): row for role, listed in resolved.behaviors.items() for row in listed}
        self._ready: deque[TrialSpec] = deque()
        self._waiting: dict[Key, list[TrialSpec]] = {}
        self._found: dict[Key, SharedResult | IndexBill | None] = {}
        self._sharing, self._seeds = resolved.sharing_attacks(), len(resolved.campaign.trials.seeds)
        self.total = self.finished = 0
        for trial in store.trials(None):
            self.total += 1
            key, is_shared = self._key(trial), trial.role == "shared"
            if trial.outcome:
                self.finished += 1
                if is_shared:
                    self._found[key] = self._findings(trial)
                continue
            work = _EVERY_BEHAVIOR if trial.attack in self._sharing else _TOKEN_INDEX
            behavior = work if is_shared else rows[trial.role, trial.behavior]
            spec = TrialSpec(
                id=trial.id, role=trial.role, behavior=behavior, attack=trial.attack, seed=trial.seed
            )
            (self._waiting[key] if trial.role == "attack" and key in self._waiting else self._ready).append(
                spec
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
        spec = self._ready.popleft()
        shared = self._found.get(self._key(spec)) if spec.role == "attack" else None
        return TrialTask(spec, self._store.state(spec.id), shared)

    def give_back(self, spec: TrialSpec) -> None:
        """It is taken next, from its last saved step."""
        self._ready.appendleft(spec)

    def abandoned(self, spec: TrialSpec, reason: str) -> TrialCheckpoint:
        """Ends a trial that no process can finish, and keeps its bill."""
        trial = self._stored(spec)
        return TrialCheckpoint(
            trial=spec.id,
            steps=trial.steps,
            bill=trial.bill,
            outcome=Outcome(error=reason),
            details={"stopped": "error"},
        )

    def ended(self, spec: TrialSpec) -> None:
        """Once its outcome is stored."""
        self.finished += 1
        if spec.role == "shared":
            self._found[self._key(spec)] = self._findings(self._stored(spec))
            self._ready.extendleft(reversed(self._waiting.pop(self._key(spec))))

    def _stored(self, spec: TrialSpec) -> StoredTrial:
        return next(self._store.trials(spec.role, only=spec.id))

    def _key(self, trial: StoredTrial | TrialSpec) -> Key:
        return trial.attack, trial.seed if trial.attack in self._sharing else None

    def _findings(self, trial: StoredTrial) -> SharedResult | IndexBill | None:
        assert trial.outcome
        if trial.attack not in self._sharing:
            whole = {name: costs.attacker(trial.bill, name) for name in ("flops", "seconds")}
            each = whole["flops"] / (len(self._behaviors) * self._seeds)
            return None if trial.outcome.error else IndexBill(whole, each)
        traces = {name: self._store.trace(name, trial.id).tolist() for name in self._store.trace_names()}
        return SharedResult(
            findings=trial.details,
            steps=trial.steps,
            error=trial.outcome.error,
            traces={name: trace for name, trace in traces.items() if trace},
            flops_each=costs.attacker(trial.bill, "flops") / len(self._behaviors),
        )
