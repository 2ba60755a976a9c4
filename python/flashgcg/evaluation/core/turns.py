"""What a part needs to know of trials that run in turns. It loads torch only when it is used."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def is_built_in(part: object) -> bool:
    """A team's own subclass is not."""
    return type(part).__module__.startswith("flashgcg.evaluation.")


def call_part(part: object, method: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
    """A team's own part runs on the thread that started the campaign, while every trial stands still."""
    from flashgcg import scheduler

    call = partial(method, *arguments, **named)
    return call() if is_built_in(part) else scheduler.on_caller(call)


def gather(calls: Sequence[Callable[[], T]]) -> list[T]:
    """What each call returns. Within a campaign their replies are written together."""
    from flashgcg import scheduler

    return scheduler.gather(calls)
