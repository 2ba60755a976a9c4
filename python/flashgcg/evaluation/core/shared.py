"""Attacks whose trials all wait for one piece of work: a search for many behaviours, or a token index."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from flashgcg.chat.template import Message
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.protocols import Attack

Schedule = list[tuple[int, list[Message]]]
"""What a trial sends, in order: each conversation, with the step of the shared work that made it."""


class Preparation(Protocol):
    """The shared work of one seed. It is stepped, billed and saved like a trial."""

    @property
    def loss(self) -> float:
        """After the latest step."""

    @property
    def stopped(self) -> str | None:
        """Why it is over, once it is."""

    def step(self) -> None: ...

    def state(self) -> dict[str, Any]:
        """JSON values from which `prepare` can go on."""

    def findings(self) -> dict[str, Any]:
        """JSON values for `schedule`."""


class Reach(NamedTuple):
    """How far a campaign's budget lets each search go. None for no limit."""

    steps: int | None = None
    flops: float | None = None
    seconds: float | None = None


class IndexingAttack(ABC):
    """An attack whose searches share a token index, if its trait `index` says so."""

    @abstractmethod
    def build_index(self) -> None: ...

    @abstractmethod
    def with_index(self) -> Attack:
        """The same attack, searching with it. Where this process has none, it builds one as work redone."""


class SharedAttack(ABC):
    """Its config's `shares_work()` is true."""

    held_out: Sequence[str]
    """The ids of the behaviours that the shared work does not see."""

    @abstractmethod
    def prepare(self, seed: int, state: Mapping[str, Any]) -> Preparation:
        """`state` is empty for a new one."""

    @abstractmethod
    def schedule(self, behavior: Behavior, findings: Mapping[str, Any], steps: int, every: int) -> Schedule:
        """`steps` is how many the work took, and `every` the judging interval."""
