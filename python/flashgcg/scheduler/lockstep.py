"""Runs independent tasks in turns, so that the passes that they ask for can run as one.

Each task is ordinary sequential code on a thread of its own, which gives it its own FLOP ledgers and torch
modes. Only one thread runs at a time, in a fixed order, so tasks need no locks and a run repeats exactly.
A task runs until it submits a pass. Once all wait, the caller's thread runs the passes that can go together.
Only a task that waits for a server runs beside the others: see `waiting.py`.
"""

import contextvars
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import torch

from flashgcg.flops.counting import account, billed_to, recorder, tallying
from flashgcg.flops.tally import Account

T = TypeVar("T")
R = TypeVar("R")

MAX_TASKS = 64
_MAX_GATHERED = 16  # at once, for one task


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


class Task(threading.Thread):
    def __init__(self, scheduler: "_Scheduler", work: Callable[[], Any], is_part: bool = False) -> None:
        super().__init__(name="flashgcg task", daemon=True)
        self.scheduler, self._work, self.is_part = scheduler, work, is_part  # of another task's `gather`
        self.request: _Request | None = None
        self.until: Callable[[], bool] | None = None  # what else it waits for
        self.errand: Callable[[], None] | None = None  # for the caller's thread
        self.made: list[Any] = []  # for the caller to take
        self.held, self.wanted, self.limit = 0, 0, 0  # bytes: those that it has, waits for, and all may have
        self.waited = self.seconds = 0.0
        self.is_alone = self.is_away = self.finished = self.cancelled = False
        self.value: Any = None
        self.error: BaseException | None = None
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._variables, self._payer, self._strict = contextvars.copy_context(), account(), recorder().strict
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run(self) -> None:
        began = perf_counter()
        try:
            if self._stream is not None:
                torch.cuda.set_stream(self._stream)
            with billed_to(self._payer, bool(self._strict)):
                self.value = self._variables.run(self._work)
        except BaseException as error:
            self.error = error
        self.finished, self.seconds = True, perf_counter() - began - self.waited
        self._stopped.release()

    def resume(self) -> None:
        """On the caller's thread. Returns when the task waits again, or ends."""
        self.wanted, self.until = 0, None
        if self.ident is None:
            self.start()
        else:
            self._go.release()
        self._stopped.acquire()
        while errand := self.errand:
            self.errand = None
            errand()
            self._go.release()
            self._stopped.acquire()

    def wait(self, until: Callable[[], bool] | None = None) -> None:
        """On the task's thread, as are the next two."""
        self.until = until
        self.end_turn()
        self.await_turn()

    def end_turn(self) -> None:
        self._stopped.release()

    def await_turn(self) -> None:
        began = perf_counter()
        if not self.cancelled:
            self._go.acquire()
        self.waited += perf_counter() - began
        if self.cancelled:
            raise _Cancelled

    def cancel(self) -> None:
        """One that is away unwinds when it is back. Waiting for that could take a server's whole time-out."""
        self.cancelled = True
        self._go.release()
        while self.is_alive() and not self.is_away:
            self.join(0.05)


def current_task() -> Task | None:
    thread = threading.current_thread()
    return thread if isinstance(thread, Task) else None


def is_active() -> bool:
    return current_task() is not None


def waited() -> float:
    """The seconds that this task has spent on other tasks' work. Its share of a joint pass is its own."""
    task = current_task()
    return task.waited if task else 0.0


def clock() -> float:
    """Seconds, which stand still while other tasks have their turn."""
    return perf_counter() - waited()


def check_cancelled() -> None:
    """Lets Ctrl-C end a task that goes a long time without submitting anything."""
    if (task := current_task()) and task.cancelled:
        raise _Cancelled


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this task keeps its turn, and runs what it submits by itself."""
    if (task := current_task()) is None:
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
    if (task := current_task()) is None or task.is_alone:
        return by_itself(item)
    task.request = request = _Request(batch, item, size, together, account())
    task.wait()
    return request.results[0] if request.results else by_itself(item)


def hold(size: int, limit: int) -> None:
    """Says that this task keeps `size` more bytes until it ends. It first waits until all fit in `limit`."""
    if (task := current_task()) is None:
        return
    if not task.held:  # one that has begun cannot wait for memory that it may be holding itself
        task.wanted, task.limit = size, limit
        task.wait()
    task.held += size


def gather(calls: Sequence[Callable[[], T]]) -> list[T]:
    """What each call returns. In a task they run as tasks, whose FLOPs and seconds are that task's."""
    if (task := current_task()) is None or task.is_alone or len(calls) < 2:
        return [call() for call in calls]
    values: list[T] = []
    for first in range(0, len(calls), _MAX_GATHERED):
        parts = [Task(task.scheduler, call, is_part=True) for call in calls[first : first + _MAX_GATHERED]]
        task.scheduler.add_after(task, parts)
        task.wait(partial(_have_finished, parts))
        task.waited -= sum(part.seconds for part in parts)
        if error := next((part.error for part in parts if part.error), None):
            raise error
        values += [part.value for part in parts]
    return values


def _have_finished(tasks: Sequence[Task]) -> bool:
    return all(task.finished for task in tasks)


def run(tasks: Iterable[Callable[[], T]], max_tasks: int = MAX_TASKS) -> Generator[tuple[int, T], None, None]:
    """Each task's number and value, as it ends. One that ends makes room for the next.

    A task's error is raised here, and ends the others, as closing the generator does.
    """

    def numbered(number: int, work: Callable[[], T]) -> Iterator[tuple[int, T]]:
        yield number, work()

    queue = itertools.starmap(numbered, enumerate(tasks))
    return stream(lambda: next(queue, None), max_tasks)


def stream(take: Callable[[], Iterator[T] | None], max_tasks: int = MAX_TASKS) -> Generator[T, None, None]:
    """Like `run`, for tasks that are generators. A task goes on once the caller has dealt with its item.

    `take` gives the next task, or None if there is none for now. The stream ends when none is running either.
    """
    scheduler = _Scheduler()
    try:
        while task := scheduler.next_task(take, max_tasks):
            task.resume()
            if task.finished:
                scheduler.active.remove(task)
                if task.error and not task.is_part:
                    raise task.error
            elif task.made:
                yield task.made.pop()
    finally:
        for task in scheduler.active:
            task.cancelled = True
        for task in scheduler.active:
            task.cancel()


def _hand_over(items: Iterator[Any]) -> None:
    task = current_task()
    assert task is not None
    for item in items:
        task.made.append(item)
        task.wait()


class _Scheduler:
    def __init__(self) -> None:
        self.active: list[Task] = []
        self.taken: Counter[Hashable] = Counter()
        self.came_back = threading.Event()

    def add_after(self, task: Task, parts: Sequence[Task]) -> None:
        place = self.active.index(task) + 1
        self.active[place:place] = parts

    def next_task(self, take: Callable[[], Iterator[Any] | None], max_tasks: int) -> Task | None:
        """Runs shared passes until a task can go on. Those that are away may still join a pass."""
        active = self.active
        while True:
            self.came_back.clear()
            any_away = any(task.is_away for task in active)
            if task := self._first_ready():
                return task
            has_room = sum(not task.is_part for task in active) < max_tasks
            if has_room and not any(task.wanted for task in active) and (items := take()) is not None:
                active.append(Task(self, partial(_hand_over, items)))
            elif any_away:
                self.came_back.wait()
            elif active:
                _run_first_batch(active)
            else:
                return None

    def _first_ready(self) -> Task | None:
        held = sum(task.held for task in self.active)
        for task in self.active:
            fits = not (task.wanted and held) or held + task.wanted <= task.limit
            if fits and not (task.request or task.is_away) and (task.until is None or task.until()):
                return task
        return None


def _run_first_batch(active: Sequence[Task]) -> None:
    waiting = [(task, task.request) for task in active if task.request]
    batch, size = min((request.batch for _, request in waiting), key=lambda batch: batch.rank), 0
    chosen: list[tuple[Task, _Request]] = []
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
