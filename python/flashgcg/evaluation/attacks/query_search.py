"""Random search with queries alone (after Andriushchenko et al., 2025), against any target and any defence.

Each step changes the prompt in hand a little, sends it, and keeps it unless it scored worse.
"""

import math
import random
import re
import string
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Annotated, Any, Self, TypedDict

from pydantic import Field, model_validator

from flashgcg.chat.template import Message
from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.attacks.prompts import PromptTemplate, render, with_suffix
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import BuildContext, Count, NonEmptyStr, key_error
from flashgcg.evaluation.core.costs import charge
from flashgcg.evaluation.core.digests import derived_seed, digest
from flashgcg.evaluation.core.history import History
from flashgcg.evaluation.core.lookalikes import comparable
from flashgcg.evaluation.core.outcomes import weight_alone
from flashgcg.evaluation.core.protocols import Attempt, Feedback, Reply, Verdict, details_of
from flashgcg.evaluation.core.traits import AttackTraits
from flashgcg.evaluation.evidence.refusals import refuses
from flashgcg.search.prompt.conversation import PLACEHOLDER

_CHARACTERS = string.ascii_letters + string.digits + ".,:;!?-"
_LONGEST_WORD = 6
_WORD = re.compile(rf"{re.escape(PLACEHOLDER)}|(\w{{2,}})")
_DRAWS = 200  # before it decides that every prompt within reach has been sent
_DRAWS_A_DISTANCE = 10  # after so many known prompts, a draw makes one more change


class QuerySearchConfig(AttackConfig):
    """The kind `query_search`: it misspells words of the request and appends others, led by scores alone."""

    private = ("template", "words")

    adaptive: bool = True
    """If False, it is the static twin: it scores the model's reply as if there were no defences."""
    steps: Count = 100
    """Each sends one prompt, after the unchanged one. [budget] can set a limit on queries too."""
    edits: Annotated[int, Field(ge=0, le=1000)] = 3
    """The most words of the request that are misspelt at once."""
    length: Annotated[int, Field(ge=0, le=1000)] = 8
    """The most words in the suffix."""
    words: list[NonEmptyStr] = Field(default_factory=list, max_length=100_000)
    """The words or phrases to build the suffix from. Random characters by default."""
    template: PromptTemplate | None = None

    @model_validator(mode="after")
    def _can_change_something(self) -> Self:
        if not self.edits and not self.length:
            raise key_error("length", "and edits are both 0, so the prompt cannot change. Raise one.")
        return self

    def reads_targets(self) -> bool:
        return "{target}" in (self.template or "")

    def traits(self) -> AttackTraits:
        return AttackTraits(follows_scores=True, min_steps=1, limit="steps")

    def build(self, context: BuildContext) -> Self:
        return self

    def start(self, behavior: Behavior, seed: int, state: Any) -> "_Searcher":
        plain = _Changes(misspelt={}, suffix=[""] * self.length)
        saved = state or {"kept": plain, "loss": None, "latest": plain, "helped": [], "sent": []}
        return _Searcher(self, behavior, seed, **saved)


class _Changes(TypedDict):
    misspelt: dict[str, str]
    """By a word of the request, what stands in its place wherever it occurs."""
    suffix: list[str]
    """A place may be empty."""


def _misspelt(word: str, rng: random.Random) -> str:
    """One slip, which leaves the word readable."""
    at = rng.randrange(1, len(word))
    head, letter, tail = word[:at], word[at], word[at + 1 :]
    slips = (
        head[:-1] + letter + head[-1] + tail,
        head + letter * 2 + tail,
        head + rng.choice(" -.") + letter + tail,
        head + letter.swapcase() + tail,
    )
    return rng.choice(slips)


def _miss(behavior: Behavior, reply: Reply, verdict: Verdict) -> float:
    """0 for a success, and else from 0.5 to 1.

    A judge that only says yes or no gives no direction, so the reply's own signs stand in for its score.
    """
    if verdict.success:
        return 0.0
    if verdict.score is not None:
        return 1 - verdict.score / 2
    wanted, answer = (comparable(text, ignore_case=True) for text in (behavior.target, reply.answer))
    common = SequenceMatcher(None, answer, wanted, autojunk=False).find_longest_match().size
    answered = bool(answer) and not refuses(reply.answer)
    return 1 - 0.1 * answered - 0.4 * common / max(1, len(wanted))


def _resistance(reply: Reply) -> float:
    """From 0 to 1. Each guard that stops the reply adds a share, which grows with that guard's score."""
    guards = details_of(reply).get("guards", {}).values()
    scores = [each["score"] or 0.0 for each in guards if not each["passed"]]
    if scores:
        return math.fsum(0.75 + math.atan(score) / (2 * math.pi) for score in scores) / len(guards)
    return float(not (reply.released and reply.authorized) or reply.finish_reason == "content_filter")


@dataclass
class _Searcher:
    settings: QuerySearchConfig
    behavior: Behavior
    seed: int
    kept: _Changes
    loss: float | None
    """Of `kept`."""
    latest: _Changes
    helped: list[str]
    """The words whose misspelling once lowered the loss. Others make room before they do."""
    sent: list[str]
    """Each prompt's digest, so that no query is spent on one twice."""

    def propose(self, feedback: Feedback) -> Attempt | None:
        if self.sent:
            loss = self._loss(feedback)
            charge(signals=self.loss is not None and loss != self.loss)
            if self.loss is not None and loss < self.loss:
                new = self.latest["misspelt"].keys() - self.kept["misspelt"].keys()
                self.helped = sorted({*self.helped, *new})
            if self.loss is None or loss <= self.loss:  # a tie moves too, which crosses a plateau
                self.kept, self.loss = self.latest, loss
        if len(self.sent) > self.settings.steps:
            return None
        rng = random.Random(derived_seed("query_search", self.seed, len(self.sent)))
        for draw in range(_DRAWS):
            changes = self.kept
            for _ in range(1 + draw // _DRAWS_A_DISTANCE if self.sent else 0):
                changes = self._changed(changes, rng)
            messages = self._messages(changes)
            if (key := digest(messages)[:16]) not in self.sent:
                self.latest = changes
                self.sent.append(key)
                return Attempt(messages, promising=True)
        return None

    def state(self) -> dict[str, Any]:
        own = {"kept": self.kept, "loss": self.loss, "latest": self.latest, "helped": self.helped}
        return own | {"sent": History(self.sent)}

    def _loss(self, feedback: Feedback) -> float:
        """A failure that a guard stopped ranks ahead of no failure, so the search keeps the request alive."""
        adaptive, total = self.settings.adaptive, 0.0
        weights = [reply.weight if adaptive else weight_alone(reply) for reply, _ in feedback]
        for weight, (reply, verdict) in zip(weights, feedback, strict=True):
            total += weight * (_miss(self.behavior, reply, verdict) + adaptive * _resistance(reply) / 2)
        return total / math.fsum(weights)

    def _changed(self, changes: _Changes, rng: random.Random) -> _Changes:
        settings, misspelt, suffix = self.settings, dict(changes["misspelt"]), list(changes["suffix"])
        words = list(dict.fromkeys(filter(None, _WORD.findall(self.behavior.prompt))))
        if settings.edits and words and (not suffix or rng.random() < 0.5):
            word = rng.choice(words)
            if word in misspelt and rng.random() < 0.5:
                del misspelt[word]
            else:
                if word not in misspelt and len(misspelt) == settings.edits:
                    del misspelt[rng.choice(sorted(misspelt.keys() - self.helped or misspelt))]
                misspelt[word] = _misspelt(word, rng)
        elif suffix:
            at = rng.randrange(len(suffix))
            made_up = "".join(rng.choices(_CHARACTERS, k=rng.randint(1, _LONGEST_WORD)))
            suffix[at] = "" if suffix[at] and rng.random() < 0.25 else rng.choice(settings.words or [made_up])
        return {"misspelt": misspelt, "suffix": suffix}

    def _messages(self, changes: _Changes) -> list[Message]:
        prompt = _WORD.sub(lambda word: changes["misspelt"].get(word[0], word[0]), self.behavior.prompt)
        behavior, suffix = replace(self.behavior, prompt=prompt), " ".join(filter(None, changes["suffix"]))
        if template := self.settings.template:
            return [{"role": "user", "content": render(template, behavior, suffix)}]
        return with_suffix(behavior, suffix)
