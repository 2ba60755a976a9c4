"""A task: a thread that runs only while it has the turn, and the one state that it is in."""

import contextvars
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from flashgcg.flops.counting import account, billed_to, recorder
from flashgcg.flops.threads import BillsItself
from flashgcg.scheduler.requests import Submission
from flashgcg.scheduler.threads import ThreadLimit
from flashgcg.scheduler.timing import clock, clock_stopped


class State(Enum):
    """What a task waits for."""

    READY = auto()  # only its turn
    PASS = auto()  # a `Submission` to be run
    MEMORY = auto()  # a `Condition`: that other tasks have freed enough
    PLACE = auto()  # a `Condition`: that fewer requests to its server are out
    CHILDREN = auto()  # a `Condition`: that the tasks which it started have ended
    IO = auto()  # a server's answer, on its own thread
    CALLER = auto()  # the caller's thread, to run an `Errand` or to take an `Item`
    DONE = auto()


class Condition(NamedTuple):
    holds: Callable[[], bool]


class Errand(NamedTuple):
    run: Callable[[], None]


class Item(NamedTuple):
    value: Any


Awaited = Submission | Condition | Errand | Item | None


class Cancelled(BaseException):
    """Unwinds a task whose results nobody will read."""


class TaskGroup:
    """The tasks of one scheduler in the order of their turns, and what they share."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.places_taken: Counter[Hashable] = Counter()
        self.came_back = threading.Event()  # set when a task returns from IO
        self._threads = ThreadLimit()

    def start(self, work: Callable[[], Any], parent: "Task | None" = None) -> "Task | None":
        """A new task, or None if the process has no room for its thread."""
        task = Task(self, work, parent)
        family = [at for at, each in enumerate(self.tasks) if parent and parent in (each, each.parent)]
        # Listed before it starts, so that Ctrl-C in between still cancels it.
        self.tasks.insert(family[-1] + 1 if family else len(self.tasks), task)
        if self._threads.start(task, running=len(self.tasks) - 1):
            return task
        self.tasks.remove(task)
        return None

    def held_bytes(self) -> int:
        return sum(size() for task in self.tasks for size in task.holdings)


class Task(threading.Thread, BillsItself):
    """It inherits the context variables, ledgers and CUDA stream of the thread that made it."""

    def __init__(self, group: TaskGroup, work: Callable[[], Any], parent: "Task | None") -> None:
        super().__init__(name="flashgcg task", daemon=True)
        self.group, self.parent, self._work = group, parent, work
        self.state = State.READY
        self.awaited: Awaited = None
        self.holdings: list[Callable[[], int]] = []  # the bytes that it keeps between passes
        self.keeps_turn = self.is_cancelled = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0
        self._turn_begun, self._turn_ended = threading.Semaphore(0), threading.Semaphore(0)
        self._variables, self._payer, self._strict = contextvars.copy_context(), account(), recorder().strict
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run(self) -> None:
        began = clock()
        try:
            self.await_turn()
            if self._stream is not None:
                torch.cuda.set_stream(self._stream)
            with billed_to(self._payer, bool(self._strict)):
                self.value = self._variables.run(self._work)
        except BaseException as error:
            self.error = error
        self.seconds = clock() - began
        self.end_turn(State.DONE)

    # The scheduler's thread calls these.

    def take_turn(self) -> None:
        """Lets the task run, and returns when it waits again or ends."""
        self.state, self.awaited = State.READY, None
        self._turn_begun.release()
        self._turn_ended.acquire()

    def cancel(self) -> None:
        """Unwinds the task. One that is waiting for a server is left to unwind when its request returns."""
        self.is_cancelled = True
        self._turn_begun.release()
        while self.is_alive() and self.state is not State.IO:
            self.join(0.05)

    # The task's own thread calls these.

    def wait(self, state: State, awaited: Awaited) -> None:
        self.end_turn(state, awaited)
        self.await_turn()

    def end_turn(self, state: State, awaited: Awaited = None) -> None:
        self.state, self.awaited = state, awaited
        self._turn_ended.release()

    def await_turn(self) -> None:
        with clock_stopped():
            if not self.is_cancelled:
                self._turn_begun.acquire()
        if self.is_cancelled:
            raise Cancelled


def current_task() -> Task | None:
    thread = threading.current_thread()
    return thread if isinstance(thread, Task) else None


def yielding_task() -> Task | None:
    """This thread's task, if it may give up its turn."""
    task = current_task()
    return None if task is None or task.keeps_turn else task


def is_active() -> bool:
    return current_task() is not None


def check_cancelled() -> None:
    """Lets Ctrl-C end a task that goes a long time without waiting."""
    if (task := current_task()) and task.is_cancelled:
        raise Cancelled


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this task keeps its turn, and runs what it submits by itself."""
    if (task := yielding_task()) is None:
        yield
        return
    task.keeps_turn = True
    try:
        yield
    finally:
        task.keeps_turn = False
