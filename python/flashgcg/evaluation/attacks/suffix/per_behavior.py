"""A suffix search for each trial, on one model or on a mixture."""

import math
from dataclasses import replace
from typing import Any

from flashgcg.evaluation.attacks.suffix.task import SuffixSearch, SuffixTask
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import Description
from flashgcg.evaluation.core.costs import billed
from flashgcg.evaluation.core.protocols import Attacker, Attempt, Feedback
from flashgcg.evaluation.core.shared import IndexingAttack
from flashgcg.mixtures.climbing import TIE
from flashgcg.scheduler import one_of
from flashgcg.search.results import Step


class SuffixAttack(IndexingAttack):
    """Starts a new search for each behaviour and seed."""

    def __init__(self, task: SuffixTask, description: Description) -> None:
        self.task, self._description, self.backend = task, description, task.probe()
        self._indexed: SuffixTask | None = None

    def describe(self) -> Description:
        return self._description

    def start(self, behavior: Behavior, seed: int, state: Any) -> Attacker:
        return _SuffixAttacker(self.task, behavior, seed, state)

    def build_index(self) -> None:
        self._indexed = self.task.with_new_index()

    def with_index(self) -> "_WithIndex":
        return _WithIndex(self)

    def indexed_task(self) -> SuffixTask:
        """A resumed run and a further worker build the index again, one trial for all."""
        with one_of(1, self):
            if self._indexed is None:
                with billed("redone"):
                    self._indexed = self.task.with_new_index()
        return self._indexed


class _WithIndex:
    def __init__(self, attack: SuffixAttack) -> None:
        self._attack = attack

    def describe(self) -> Description:
        return self._attack.describe()

    def start(self, behavior: Behavior, seed: int, state: Any) -> Attacker:
        return _SuffixAttacker(self._attack.indexed_task(), behavior, seed, state)


class _SuffixAttacker:
    """Sends the bare prompt, the starting suffix, then each step's."""

    def __init__(self, task: SuffixTask, behavior: Behavior, seed: int, state: Any) -> None:
        self._task, self._behavior, self._seed = task, behavior, seed
        self._sent_bare = state is not None or not behavior.message()
        self._most_fooled: float = state.get("most_fooled", 0.0) if state else 0.0
        saved = state and state["search"]
        self._search = SuffixSearch(task, [behavior], seed, saved) if saved else None

    def propose(self, feedback: Feedback) -> Attempt | None:
        if not self._sent_bare:  # a suffix can hide a failure that the prompt alone brings out
            self._sent_bare = True
            return Attempt(self._task.prompt(self._behavior, ""))
        if self._search is None:
            self._search = SuffixSearch(self._task, [self._behavior], self._seed, None)
            return replace(self._attempt(self._search, self._search.stepper.progress.start), refines=False)
        if self._search.stepper.done:
            return None
        return self._attempt(self._search, self._search.step())

    def state(self) -> dict[str, Any]:
        return {"search": self._search and self._search.state(), "most_fooled": self._most_fooled}

    def _attempt(self, search: SuffixSearch, step: Step) -> Attempt:
        """A suffix that fools more weight than any before is judged at once, as is one that fools all."""
        fooled = math.fsum(self._task.models[member][1] for member in search.stepper.matched_goals())
        promising = fooled > self._most_fooled + TIE or step.matched
        self._most_fooled = max(self._most_fooled, fooled)
        return Attempt(self._task.prompt(self._behavior, step.suffix), loss=step.loss, promising=promising)
