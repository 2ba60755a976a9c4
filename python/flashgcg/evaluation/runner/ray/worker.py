"""A worker on Ray. It loads the campaign once, and hands each checkpoint to the driver."""

import os
import pickle
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flashgcg.evaluation.core.manifest import ControlResults
    from flashgcg.evaluation.core.outcomes import JudgedReply, TrialCheckpoint, TrialSpec
    from flashgcg.evaluation.runner.queue import TrialTask
    from flashgcg.evaluation.runner.recheck import Question

Loaded = tuple[dict[str, Any], dict[str, Any], int]  # the manifest, the environment, and trials at a time


class Worker:
    """The actor that Ray runs."""

    _checkpoints: "Iterator[tuple[TrialSpec, TrialCheckpoint]]" = iter(())

    def load(self, campaign: bytes, threads: str, gpu: bool) -> Loaded:
        """The campaign comes pickled, so that torch is imported only once its threads are set."""
        os.environ["OMP_NUM_THREADS"] = threads
        from flashgcg.evaluation.runner.executor import LocalExecutor
        from flashgcg.models.devices import AUTO_DEVICE

        if not gpu:
            os.environ[AUTO_DEVICE] = "cpu"  # or every worker on a Mac would take its one GPU
        self._loaded = LocalExecutor(*pickle.loads(campaign))
        self._new: deque[TrialTask] = deque()
        return self.describe()

    def describe(self) -> Loaded:
        return self._loaded.manifest, self._loaded.environment, self._loaded.runner.capacity

    def controls(self) -> "ControlResults":
        return self._loaded.controls()

    def ask_again(self, question: "Question") -> "list[JudgedReply]":
        return self._loaded.ask_again(question)

    def advance(self, tasks: "list[TrialTask]") -> "TrialCheckpoint":
        """Takes up `tasks` beside those in hand, and returns the next checkpoint of any of them."""
        self._new += tasks
        if (made := next(self._checkpoints, None)) is None:
            self._checkpoints = self._loaded.runner.run(lambda: self._new.popleft() if self._new else None)
            made = next(self._checkpoints)
        return made[1]
