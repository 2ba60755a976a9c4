"""A human red team's attempts, sent as they were written. People chose them, so they are no sample."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.attacks.dialogue import Dialogue, require_turns
from flashgcg.evaluation.behaviors.attempts import HumanAttempt, read_attempts
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import BuildContext, Description, File
from flashgcg.evaluation.core.digests import derived_seed, digest
from flashgcg.evaluation.core.hand_picked import ListedAttempt, SendsAll
from flashgcg.evaluation.core.protocols import Attempt, Feedback
from flashgcg.evaluation.core.traits import AttackTraits


class RedTeamConfig(AttackConfig):
    """The kind `red_team`: every attempt in a sheet is sent and judged."""

    path: File
    columns: dict[Literal["behavior", "prompt", "conversation", "turn", "author"], str] | None = None
    sheet: str | None = None
    encoding: str | None = Field(default=None, exclude=True)
    ignore: list[str] = Field(default_factory=list, exclude=True)
    """Columns that are not meant to be sent. "*" stands for all that are not read."""

    def traits(self) -> AttackTraits:
        return AttackTraits(hand_picked=True, converses=True)

    def _read(self, behaviors: Sequence[Behavior], folder: Path) -> list[HumanAttempt]:
        columns = {str(field): name for field, name in (self.columns or {}).items()}
        path = folder / self.path.expanduser()
        return read_attempts(path, behaviors, columns, self.sheet, self.encoding, self.ignore)

    def attacked(self, behaviors: Sequence[Behavior], folder: Path) -> Sequence[Behavior]:
        """A behaviour that nobody tried gets no trial, since it would count as withstood."""
        tried = {attempt.behavior for attempt in self._read(behaviors, folder)}
        return [row for row in behaviors if row.id in tried]

    def build(self, context: BuildContext) -> "RedTeamAttack":
        attempts = self._read(context.behaviors, context.folder)
        require_turns(context.target, max(len(attempt.turns) for attempt in attempts))
        listed = defaultdict(list)
        turns: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        for number, each in enumerate(attempts, 1):
            listed[each.behavior].append(
                ListedAttempt(number=number, author=each.author or None, turns=len(each.turns))
            )
            turns[each.behavior] += enumerate(each.turns)
        loaded = {"attempts": digest([asdict(attempt) for attempt in attempts])}
        return RedTeamAttack(self.describe() | {"attempts": dict(listed), "loaded": loaded}, dict(turns))


@dataclass(frozen=True)
class RedTeamAttack(SendsAll):
    """A trial sends all attempts on its behaviour, a turn a step."""

    description: Description
    turns: Mapping[str, Sequence[tuple[int, str]]]
    """By behaviour id: each turn's place in its conversation, and its text."""

    def describe(self) -> Description:
        return self.description

    def start(self, behavior: Behavior, seed: int, state: Any) -> "_Sender":
        saved = state or {"sent": 0, "dialogue": {}}
        return _Sender(self.turns[behavior.id], seed, saved["sent"], Dialogue(**saved["dialogue"]))


@dataclass
class _Sender:
    turns: Sequence[tuple[int, str]]
    seed: int
    sent: int
    dialogue: Dialogue

    def propose(self, feedback: Feedback) -> Attempt | None:
        if self.sent == len(self.turns):
            return None
        place, text = self.turns[self.sent]
        if place:
            self.dialogue.go_on(feedback, derived_seed(self.seed, self.sent))
        else:
            self.dialogue = Dialogue()
        self.sent += 1
        return self.dialogue.say(text)

    def state(self) -> dict[str, Any]:
        return {"sent": self.sent, "dialogue": asdict(self.dialogue)}
