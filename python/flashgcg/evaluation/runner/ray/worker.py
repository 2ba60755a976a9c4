"""A worker on Ray. It loads the campaign once, and hands each checkpoint to the driver."""

import os
import pickle
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flashgcg.evaluation.core.outcomes import TrialCheckpoint
    from flashgcg.evaluation.runner.queue import TrialTask
    from flashgcg.evaluation.store.manifest import ControlResults


class Worker:
    """The actor that Ray runs."""

    _trial: "Iterator[TrialCheckpoint]"

    def load(self, campaign: bytes, threads: str, gpu: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """The campaign comes pickled, so that torch is imported only once its threads are set."""
        os.environ["OMP_NUM_THREADS"] = threads
        from flashgcg.evaluation.runner.executor import LocalExecutor
        from flashgcg.runtime.devices import AUTO_DEVICE

        if not gpu:
            os.environ[AUTO_DEVICE] = "cpu"  # or every worker on a Mac would take its one GPU
        self._loaded = LocalExecutor(*pickle.loads(campaign))
        return self.describe()

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._loaded.manifest, self._loaded.environment

    def controls(self) -> "ControlResults":
        return self._loaded.controls()

    def advance(self, task: "TrialTask | None") -> "TrialCheckpoint":
        """Takes up `task`, or goes on with the one in hand."""
        if task:
            self._trial = task.run(self._loaded.parts)
        return next(self._trial)
