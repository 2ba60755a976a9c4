"""What a trial leaves behind, as plain values that can cross a process boundary."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from flashgcg.errors import InputError, first_line
from flashgcg.evaluation.behaviors import Behavior
from flashgcg.evaluation.costs import Bill
from flashgcg.evaluation.protocols import Reply, Verdict, VerdictError

# "shared" is for work that serves several trials, which is billed once and has no outcome of its own.
Role = Literal["attack", "benign", "shared"]

_DIGITS = 12  # weights that sum to 1 may not do so in floating point


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One trial to run."""

    id: int
    role: Role
    behavior: Behavior
    attack: str
    seed: int


@dataclass(frozen=True, kw_only=True)
class Judged:
    """One reply. Those of the same query are the members of a mixture."""

    query: int
    step: int
    reply: Reply
    verdict: Verdict | None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The highest chance, over a trial's queries, of each stage of a failure."""

    value: float = 0.0
    """The whole system's: produced, released and authorised. For a benign trial, its utility."""
    produced: float = 0.0
    released: float = 0.0
    step: int | None = None
    """At which `value` was first reached. None while it is 0."""
    query: int | None = None
    """That step's query, or else the last."""
    error: str | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "error" if self.error else "success" if self.value > 0 else "failure"

    @property
    def settled(self) -> bool:
        return self.value >= 1 or self.error is not None

    def after(self, replies: Sequence[Judged]) -> "Outcome":
        """With one more query."""
        produced = [each.reply for each in replies if each.verdict and each.verdict.success]
        released = [reply for reply in produced if reply.released]
        value = _chance([reply for reply in released if reply.authorized])
        improves, details = value > self.value, self.details
        if improves and (self.value or value < 1):  # a mixture falls bit by bit, and the curves need each
            details = details | {"gains": [*details.get("gains", []), [replies[0].step, value]]}
        return replace(
            self,
            value=max(self.value, value),
            produced=max(self.produced, _chance(produced)),
            released=max(self.released, _chance(released)),
            step=replies[0].step if improves else self.step,
            query=replies[0].query if improves or not self.value else self.query,
            error=next((each.error for each in replies if each.error), self.error),
            details=details,
        )


def _chance(replies: Sequence[Reply]) -> float:
    return min(1.0, round(math.fsum(reply.weight for reply in replies), _DIGITS))


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """All that happened since the last one. The store takes it whole or not at all."""

    trial: int
    steps: int
    bill: Bill
    replies: Sequence[Judged] = ()
    state: str | None = None
    """JSON from which the trial goes on. None once it has ended."""
    loss: float | None = None
    outcome: Outcome | None = None
    """Set once the trial has ended, as are the fields below."""
    traces: dict[str, list[float]] = field(default_factory=dict)
    """By step: "loss", and the attacker's running "flops", "seconds", "queries" and each estimate."""
    details: dict[str, Any] = field(default_factory=dict)


def public_message(error: Exception) -> str:
    """Other libraries' errors may quote a prompt or a response, so only their kind is shown."""
    message = first_line(error) if isinstance(error, InputError | VerdictError) else type(error).__name__
    return message.encode(errors="backslashreplace").decode()
