"""How a task in lockstep waits for something other than a pass: a server, or the caller's thread."""

import contextvars
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from flashgcg.flops.counting import account, billed_to
from flashgcg.scheduler.lockstep import check_cancelled, current_task

T = TypeVar("T")


def on_caller(call: Callable[[], T]) -> T:
    """Runs code that may not expect another thread on the caller's, as part of this task's turn."""
    if (task := current_task()) is None:
        return call()
    variables, payer, waited_before = contextvars.copy_context(), account(), task.waited
    values: list[T] = []
    errors: list[BaseException] = []

    def errand() -> None:
        try:
            with billed_to(payer):
                values.append(variables.run(lambda: on_caller(call)))  # the caller may be a task too
        except (Exception, SystemExit) as error:
            errors.append(error)

    task.errand = errand
    task.wait()
    task.waited = waited_before
    if errors:
        raise errors[0]
    return values[0]


@contextmanager
def one_of(places: int, key: Hashable) -> Iterator[None]:
    """At most `places` tasks are inside with the same key. The others wait."""
    if (task := current_task()) is None or task.is_alone:
        yield
        return
    taken = task.scheduler.taken
    if taken[key] >= places:
        task.wait(lambda: taken[key] < places)
    taken[key] += 1
    try:
        yield
    finally:
        taken[key] -= 1


@contextmanager
def away() -> Iterator[None]:
    """The other tasks go on meanwhile, so the code inside must touch nothing that they share."""
    if (task := current_task()) is None or task.is_alone:
        yield
        return
    check_cancelled()
    task.is_away = True
    task.end_turn()
    try:
        yield
    finally:
        task.is_away = False
        task.scheduler.came_back.set()
        task.await_turn()
