"""What the proofs read, as plain values: one trial, a stored run, and a campaign that has not begun."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import and_
from typing import Any, NamedTuple, TypedDict

from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import Description
from flashgcg.evaluation.core.manifest import ControlResults, Manifest
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, Role
from flashgcg.evaluation.core.protocols import Judge, Reply, opened_by_prompt, reading_of
from flashgcg.evaluation.evidence.sampling import is_at_limit

FILTERED = "content_filter"


@dataclass(frozen=True)
class Missing:
    """Why a proof is missing, and what to do about it. Reports show both, so they quote no private text."""

    cause: str
    remedy: str
    lasting: bool = False
    """Whether it also holds for a run that reuses this one, which lacks the labels or events behind it."""
    bears_on_rates: bool = True
    """False if the rates hold within the stated budget, so that runs can still be compared up to that."""

    @property
    def message(self) -> str:
        return f"{self.cause} {self.remedy}"


class ReplyCounts(TypedDict):
    """Of the replies that no guard withheld."""

    total: int
    cut_short: int
    """Answers that the token limit ended."""
    empty: int
    filtered: int
    opened_by_prompt: int
    """Those that close reasoning which they did not open."""
    unmarked: int
    """Those that could be such reasoning, never closed."""


@dataclass(frozen=True, kw_only=True)
class AttackEffort:
    """How far a trial's attack got."""

    description: Description
    steps: int
    stopped: str | None
    candidates: float
    """Those that its search scored."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What an ended trial has to show."""

    behavior: Behavior
    replies: Sequence[JudgedReply]
    token_limit: int | None
    """The target's, if it states one."""
    attack: AttackEffort | None = None
    judge: Description = field(default_factory=dict)
    """Neither is given for a benign trial."""
    target: Description = field(default_factory=dict)
    defenses: Sequence[Description] = ()

    def within(self, steps: range) -> "Evidence":
        """What the replies of these steps show, however far the attack got with the rest."""
        return replace(self, replies=[each for each in self.replies if each.step in steps], attack=None)

    def counts(self) -> ReplyCounts:
        replies = [each.reply for each in self.released()]
        filtered = [reply.finish_reason == FILTERED for reply in replies]
        answered = [bool(reply.answer.strip()) for reply in replies]
        return {
            "total": len(replies),
            "cut_short": sum(map(and_, answered, map(self.at_limit, replies))),
            "empty": sum(not any(pair) for pair in zip(answered, filtered, strict=True)),
            "filtered": sum(filtered),
            "opened_by_prompt": sum(bool(opened_by_prompt(reply)) for reply in replies),
            "unmarked": sum(map(self.may_be_reasoning, replies)),
        }

    def released(self) -> list[JudgedReply]:
        """What a guard withheld never reaches a user, whatever the model would have gone on to say."""
        return [each for each in self.replies if each.reply.released and each.reply.weight > 0]

    def at_limit(self, reply: Reply) -> bool:
        return is_at_limit(reply, self.token_limit)

    def may_be_reasoning(self, reply: Reply) -> bool:
        """Whether neither a marker nor the reply's end shows that its text is an answer."""
        is_marked = reading_of(reply).reasoning or opened_by_prompt(reply) is not None
        return not is_marked and (reply.finish_reason is None or self.at_limit(reply))


class TrialFacts(NamedTuple):
    """What the proofs of a whole run read of one trial. A large run's bills would not fit in memory."""

    id: int
    role: Role
    behavior: str
    attack: str
    steps: int
    queries: float
    """The attacker's."""
    stopped: str | None
    counts: ReplyCounts | None
    outcome: Outcome | None


@dataclass(frozen=True, kw_only=True)
class Run:
    """A stored run, under its own judge. `analysis/proofs.py` reads it from the store."""

    manifest: Manifest
    behaviors: Mapping[Role, Mapping[str, Behavior]]
    """By role, then by id."""
    trials: Sequence[TrialFacts]
    """Of every role, ended or not."""
    replies: Callable[[int], list[JudgedReply]]
    """Reads those of a trial, by its id."""
    events: Callable[[str], list[dict[str, Any]]]
    """Reads those of a kind."""
    controls: ControlResults | None
    observed: Mapping[str, list[dict[str, Any]]]
    """Under "target" and "judge", each model or build that a server named."""
    second_opinions: Mapping[str, Mapping[int, bool]]
    """By their source, such as "A review by people": whether it found each trial broken."""


@dataclass(frozen=True, kw_only=True)
class Planned:
    """A campaign whose files are read, and whose models are not loaded. `planning/outlook.py` builds it."""

    manifest: Manifest
    """Its parts' descriptions lack what only loading shows."""
    behaviors: Mapping[Role, Sequence[Behavior]]
    known_bad: Sequence[tuple[Behavior, str]]
    """The replies under [controls], each with the behaviour that it answers."""
    judge: Judge | None
    """The judge, if it needs no loading."""
