"""What a task asks the scheduler to run, and how several such requests run as one batch."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from flashgcg.errors import first_line
from flashgcg.flops.counting import account, tallying
from flashgcg.flops.tally import Account
from flashgcg.models.memory import is_out_of_memory
from flashgcg.scheduler.timing import clock

R = TypeVar("R")


class Request(ABC, Generic[R]):
    """Work that can run alone, or together with other tasks' work of the same `key`."""

    key: Hashable
    rank: int  # of the waiting requests, those with the lowest rank run first
    size: int

    @abstractmethod
    def capacity(self) -> int:
        """The most that the sizes of a batch may add up to."""

    @abstractmethod
    def run_alone(self) -> R:
        """Runs on the task's own thread."""

    @abstractmethod
    def run_together(self, batch: Sequence[Self]) -> Sequence[R]:
        """Runs on the caller's thread, and says by `flops.counting.divide` whose work each launch is."""

    @abstractmethod
    def free_memory(self, batch: Sequence[Self]) -> None:
        """Called when the batch has run out of memory, before smaller ones are tried."""

    @abstractmethod
    def report(self, reason: str) -> None:
        """Called when a batch has failed for another `reason`, and this request has then run well alone."""


@dataclass
class Submission:
    """A request on its way through the scheduler. One that comes back with no result is run alone."""

    request: Request[Any]
    payer: Account = field(default_factory=account)
    most: int | None = None  # requests in its batch, once a larger batch has run out of memory
    results: Sequence[Any] = ()  # one at most
    failure: str | None = None  # of its batch
    seconds: float = 0.0  # its share of the batch's time


def first_batch(waiting: Sequence[Submission]) -> list[Submission]:
    """The first request of the lowest rank, and as many like it as fit."""
    first = min(waiting, key=lambda each: each.request.rank)
    batch, room = [first], first.request.capacity() - first.request.size
    for each in waiting:
        fits = each.request.size <= room and len(batch) != first.most
        if fits and each is not first and each.request.key == first.request.key:
            batch.append(each)
            room -= each.request.size
    return batch


def run_batch(batch: Sequence[Submission]) -> bool:
    """Records each submission's result and cost. Returns False if they have to wait for a smaller batch."""
    requests, began = [each.request for each in batch], clock()
    if len(requests) == 1:
        return True
    try:
        with tallying() as tally:
            results = requests[0].run_together(requests)
    except Exception as error:
        if isinstance(error, Warning):  # the caller has asked for it to be raised
            raise
        if not is_out_of_memory(error):
            # The fault may be one task's own, and then it has to arise in that task.
            for each in batch:
                each.failure = f"{type(error).__name__}: {first_line(error)}"
            return True
    else:
        tally.book([each.payer for each in batch])
        seconds_each = (clock() - began) / max(1, sum(request.size for request in requests))
        for each, result in zip(batch, results, strict=True):
            each.results, each.seconds = [result], seconds_each * each.request.size
        return True
    # Outside the handler, whose traceback still holds the batch's tensors.
    requests[0].free_memory(requests)
    for each in batch:
        each.most = len(batch) // 2
    return False
