"""Trials on Ray. A worker takes one step for each request, so it is never ahead of the store by more."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from flashgcg.errors import InputError, first_line
from flashgcg.evaluation.campaign.build import ResolvedCampaign
from flashgcg.evaluation.core.digests import differences
from flashgcg.evaluation.core.outcomes import TrialCheckpoint, TrialSpec
from flashgcg.evaluation.runner.executor import OnEvent, Placement
from flashgcg.evaluation.runner.queue import TrialQueue
from flashgcg.evaluation.runner.ray.startup import cluster, local_ray
from flashgcg.evaluation.runner.ray.worker import Worker
from flashgcg.evaluation.store.manifest import ControlResults

MAX_LOSSES = 3  # of workers in a row, with nothing saved in between
_PATIENCE_SECONDS = 300


def wants_gpu(part: Any) -> bool:
    """Whether anything in a campaign may run on one. A team's own object may."""
    if isinstance(part, list):
        return any(map(wants_gpu, part))
    if isinstance(part, BaseModel):
        return getattr(part, "device", "cpu") != "cpu" or any(wants_gpu(value) for _, value in part)
    return hasattr(part, "describe") and str(getattr(getattr(part, "model", None), "device", "")) != "cpu"


def usable_gpus(placement: Placement, counted: float) -> int:
    """Of those that Ray counts. It counts a Mac's too, which cannot be shared out among workers."""
    return 0 if sys.platform == "darwin" and placement.ray_address is None else int(counted)


def allotment(placement: Placement, gpus: int, machines: int, cores: int) -> tuple[int, str]:
    """How many workers, and the threads of each. `gpus` is 0 if the campaign needs none."""
    count, is_local = placement.workers or gpus or machines, placement.ray_address is None
    if is_local and 0 < gpus < count:
        raise InputError(
            f"There are {count} workers and {gpus} GPUs, and each worker takes one. Ask for {gpus}, or hide "
            "the GPUs with CUDA_VISIBLE_DEVICES= to work on the CPU."
        )
    return count, os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // count) if is_local else 1)


class RayExecutor:
    """Hands trials to workers, and replaces a worker that dies."""

    def __init__(self, ray: Any, campaign: bytes, threads: str, gpu: bool) -> None:
        self._ray, self._campaign, self._threads = ray, ray.put(campaign), threads
        self._gpu = gpu
        self._kind = ray.remote(num_cpus=1, num_gpus=int(gpu))(Worker)
        self._asked: dict[Any, tuple[Any, TrialSpec | None]] = {}  # no spec while a worker loads
        self._idle: list[Any] = []
        self._losses: Counter[int | None] = Counter()  # by trial; None for loading
        self.manifest: dict[str, Any] = {}
        self.environment: dict[str, Any] = {}

    def start(self, count: int) -> None:
        """Returns once one worker has loaded. The others join as they are ready."""
        for _ in range(count):
            self._spawn()
        while not self._idle:
            if not self._ray.wait(list(self._asked), timeout=_PATIENCE_SECONDS)[0]:
                warnings.warn("No worker has loaded yet. Check that Ray has room for one.", stacklevel=1)
                continue
            worker, _, loaded = self._answer()
            if loaded:
                self.manifest, self.environment = loaded
                self._idle.append(worker)

    def controls(self) -> ControlResults:
        try:
            found: ControlResults = self._ray.get(self._idle[0].controls.remote())
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except self._ray.exceptions.RayError as error:
            raise InputError(f"A worker died: {first_line(error)} Repeat the command.") from error
        return found

    def shutdown(self) -> None:
        for worker in (*self._idle, *(worker for worker, _ in self._asked.values())):
            self._ray.kill(worker)

    def work(self, queue: TrialQueue, on_event: OnEvent) -> Iterator[tuple[TrialSpec, TrialCheckpoint]]:
        while not queue.done:
            while self._idle and (task := queue.take()):
                worker = self._idle.pop()
                self._asked[worker.advance.remote(task)] = worker, task.spec
            worker, spec, answer = self._answer()
            if spec is None:
                if answer:
                    self._admit(worker, answer[0], answer[1], on_event)
            elif answer is None:
                if self._losses[spec.id] < MAX_LOSSES:
                    queue.give_back(spec)
                else:
                    yield spec, queue.abandoned(spec, f"{MAX_LOSSES} workers in a row died in this trial.")
            else:
                if answer.outcome:
                    self._idle.append(worker)
                else:  # it goes on while this step is stored
                    self._asked[worker.advance.remote(None)] = worker, spec
                yield spec, answer

    def _spawn(self) -> None:
        worker = self._kind.remote()
        self._asked[worker.load.remote(self._campaign, self._threads, self._gpu)] = worker, None

    def _admit(self, worker: Any, manifest: Any, environment: Any, on_event: OnEvent) -> None:
        self._idle.append(worker)
        if change := next(differences(self.manifest, manifest), None):
            raise InputError(
                f"Two workers loaded different things: {change[0]} differs. Give every machine the same "
                "files and flashgcg, then repeat the command."
            )
        if environment != self.environment:
            on_event("resume", {"environment": environment})

    def _answer(self) -> tuple[Any, TrialSpec | None, Any]:
        """The next to arrive. It is None if the worker was lost, and another is then on its way."""
        errors = self._ray.exceptions
        (ready,), _ = self._ray.wait(list(self._asked))
        worker, spec = self._asked.pop(ready)
        trial = spec.id if spec else None
        try:
            answer = self._ray.get(ready)
        except errors.RayTaskError as error:
            self._ray.kill(worker)
            if isinstance(error.cause, ModuleNotFoundError):
                raise InputError(
                    f"A worker has no {error.cause.name}. Install it on every machine."
                ) from error
            raise error.cause from error
        except errors.RayError as error:
            self._ray.kill(worker)
            self._losses[trial] += 1
            if spec is None and self._losses[trial] >= MAX_LOSSES + len(self._asked):
                raise InputError(
                    f"Workers keep dying as they load: {first_line(error)} Check their memory."
                ) from error
            self._spawn()
            while self._idle:  # they may have died with it, which the next trial must not be blamed for
                other = self._idle.pop()
                self._asked[other.describe.remote()] = other, None
            return worker, spec, None
        del self._losses[trial]
        return worker, spec, answer


@contextmanager
def ray_executor(
    resolved: ResolvedCampaign, began: datetime, placement: Placement, trials: int
) -> Iterator[RayExecutor]:
    """Starts or joins Ray, and yields once a worker has loaded the campaign."""
    with ExitStack() as stack:
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):  # or the caller's own serves
            address = placement.ray_address
            stack.enter_context(
                cluster(address) if address else local_ray(min(placement.workers or 1, trials))
            )
        import ray
        from ray import cloudpickle

        try:
            campaign = cloudpickle.dumps((resolved, began))
        except Exception as error:
            raise InputError(
                f"The campaign cannot be sent to workers: {first_line(error)}. Have your own parts open "
                "their files, locks and connections on first use."
            ) from error
        counted = ray.cluster_resources().get("GPU", 0)
        gpus = usable_gpus(placement, counted) if wants_gpu(resolved.campaign) else 0
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count, threads = allotment(placement, gpus, sum(node["Alive"] for node in ray.nodes()), cores)
        executor = RayExecutor(ray, campaign, threads, gpus > 0)
        stack.callback(executor.shutdown)
        executor.start(min(count, trials))
        yield executor
