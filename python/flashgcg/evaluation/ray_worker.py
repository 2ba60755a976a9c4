"""A worker on Ray. It loads the campaign once, and hands each checkpoint to the driver."""

import os
import pickle
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flashgcg.evaluation.jobs import Job
    from flashgcg.evaluation.outcomes import Checkpoint


class Worker:
    _trial: "Iterator[Checkpoint]"

    def load(self, campaign: bytes, threads: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The campaign comes pickled, so that torch is imported only once its threads are set."""
        os.environ["OMP_NUM_THREADS"] = threads
        from flashgcg.evaluation.crew import ThisProcess

        self._loaded = ThisProcess(*pickle.loads(campaign))
        return self.describe()

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._loaded.contract, self._loaded.environment

    def advance(self, job: "Job | None") -> "Checkpoint":
        """Takes up `job`, or goes on with the one in hand."""
        if job:
            self._trial = job.run(self._loaded.parts)
        return next(self._trial)
