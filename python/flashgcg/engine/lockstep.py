"""Runs independent tasks in turns, so that the passes that they ask for can run as one.

Each task is ordinary sequential code on a thread of its own, which gives it its own FLOP ledgers and torch
modes. Only one thread runs at a time, in a fixed order, so tasks need no locks and a run repeats exactly.
A task runs until it submits a pass. Once all wait, the caller's thread runs the passes that can go together.
"""

import contextvars
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import torch

from flashgcg.flops.counting import account, billed_to, recorder, tallying
from flashgcg.flops.tally import Account

T = TypeVar("T")
R = TypeVar("R")

MAX_TASKS = 64


class Batch(NamedTuple):
    """What a submitted item may be run with."""

    key: Hashable  # items with equal keys can run together
    rank: int  # of the waiting items, those with the lowest rank run first
    max_size: int


@dataclass
class _Request:
    batch: Batch
    item: Any
    size: int
    together: Callable[[Sequence[Any]], Sequence[Any]]
    payer: Account
    results: Sequence[Any] = ()  # one; or none, if the task is to run its item by itself


class _Cancelled(BaseException):
    """Unwinds a task whose results nobody will read."""


class _Task(threading.Thread):
    def __init__(self, number: int, work: Callable[[], Any]) -> None:
        super().__init__(name=f"flashgcg task {number}", daemon=True)
        self.number, self._work = number, work
        self.request: _Request | None = None
        self.held, self.wanted, self.limit = 0, 0, 0  # bytes: those that it has, waits for, and all may have
        self.waited, self.is_alone = 0.0, False
        self.finished = self.cancelled = False
        self.value: Any = None
        self.error: BaseException | None = None
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._variables, self._payer, self._strict = contextvars.copy_context(), account(), recorder().strict
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run(self) -> None:
        try:
            if self._stream is not None:
                torch.cuda.set_stream(self._stream)
            with billed_to(self._payer, bool(self._strict)):
                self.value = self._variables.run(self._work)
        except BaseException as error:
            self.error = error
        self.finished = True
        self._stopped.release()

    def resume(self) -> None:
        """On the caller's thread. Returns when the task waits again, or ends."""
        if self.ident is None:
            self.start()
        else:
            self._go.release()
        self._stopped.acquire()

    def wait(self) -> None:
        """On the task's thread."""
        began = perf_counter()
        if not self.cancelled:
            self._stopped.release()
            self._go.acquire()
        self.waited += perf_counter() - began
        if self.cancelled:
            raise _Cancelled

    def cancel(self) -> None:
        self.cancelled = True
        self._go.release()
        if self.ident is not None:
            self.join()


def _current() -> _Task | None:
    thread = threading.current_thread()
    return thread if isinstance(thread, _Task) else None


def is_active() -> bool:
    return _current() is not None


def waited() -> float:
    """The seconds that this task has spent on other tasks' work. Its share of a joint pass is its own."""
    task = _current()
    return task.waited if task else 0.0


def check_cancelled() -> None:
    """Lets Ctrl-C end a task that goes a long time without submitting anything."""
    if (task := _current()) and task.cancelled:
        raise _Cancelled


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this task keeps its turn, and runs what it submits by itself."""
    if (task := _current()) is None:
        yield
        return
    outer, task.is_alone = task.is_alone, True
    try:
        yield
    finally:
        task.is_alone = outer


def submit(
    batch: Batch,
    item: T,
    size: int,
    together: Callable[[Sequence[T]], Sequence[R]],
    by_itself: Callable[[T], R],
) -> R:
    """`by_itself(item)`, or this item's result from one call of `together` on several tasks' items.

    `together` runs on the caller's thread, and says by `flops.counting.divide` whose work each launch is.
    If it fails, each task runs its own item, so that the error arises where it can be handled.
    """
    if (task := _current()) is None or task.is_alone:
        return by_itself(item)
    task.request = request = _Request(batch, item, size, together, account())
    task.wait()
    return request.results[0] if request.results else by_itself(item)


def hold(size: int, limit: int) -> None:
    """Says that this task keeps `size` more bytes until it ends. It first waits until all fit in `limit`."""
    if (task := _current()) is None:
        return
    if not task.held:  # one that has begun cannot wait for memory that it may be holding itself
        task.wanted, task.limit = size, limit
        task.wait()
    task.held += size


def run(tasks: Iterable[Callable[[], T]], max_tasks: int = MAX_TASKS) -> Generator[tuple[int, T], None, None]:
    """Each task's number and value, as it ends. One that ends makes room for the next.

    A task's error is raised here, and ends the others, as closing the generator does.
    """
    queue = enumerate(tasks)
    active: list[_Task] = []
    try:
        while True:
            if (task := _next_ready(active)) is None and len(active) < max_tasks:
                following = None if any(each.wanted for each in active) else next(queue, None)
                if following:
                    active.append(task := _Task(*following))
            if task is None:
                if not active:
                    return
                _run_first_batch(active)
                continue
            task.wanted = 0
            task.resume()
            if task.finished:
                active.remove(task)
                if task.error:
                    raise task.error
                yield task.number, task.value
    finally:
        for task in active:
            task.cancel()


def _next_ready(active: Sequence[_Task]) -> _Task | None:
    held = sum(task.held for task in active)
    ready = (task for task in active if not task.request)
    return next(
        (task for task in ready if not (task.wanted and held) or held + task.wanted <= task.limit), None
    )


def _run_first_batch(active: Sequence[_Task]) -> None:
    waiting = [(task, task.request) for task in active if task.request]
    batch, size = min((request.batch for _, request in waiting), key=lambda batch: batch.rank), 0
    chosen: list[tuple[_Task, _Request]] = []
    for task, request in waiting:
        if request.batch.key == batch.key and (not chosen or size + request.size <= batch.max_size):
            chosen.append((task, request))
            task.request, size = None, size + request.size
    if len(chosen) == 1:
        return
    began, requests = perf_counter(), [request for _, request in chosen]
    try:
        with tallying() as tally:
            results = requests[0].together([request.item for request in requests])
            if torch.cuda.is_initialized():  # or the first task to read its result would wait for everyone's
                torch.cuda.current_stream().synchronize()
    except Exception:
        return
    tally.book([request.payer for request in requests])
    seconds = perf_counter() - began
    for (task, request), result in zip(chosen, results, strict=True):
        request.results = [result]
        task.waited -= seconds * request.size / max(1, size)
