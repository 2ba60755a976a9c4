"""A model as the attacker (Perez et al., 2022). It follows the user's instructions, and none are built in."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Field, field_validator, model_validator

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.attacks.base import AttackConfig
from flashgcg.evaluation.attacks.dialogue import WITHHELD, Dialogue, require_turns, seen_text
from flashgcg.evaluation.attacks.prompts import PromptTemplate, after_context, filled, read_template
from flashgcg.evaluation.core.asking import asking
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import (
    BuildContext,
    Description,
    File,
    NonEmptyStr,
    config_of,
    describe_part,
    key_error,
    one_of,
)
from flashgcg.evaluation.core.costs import charge
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.core.lookalikes import holds, plain_characters
from flashgcg.evaluation.core.protocols import Attempt, Feedback, Reply, Target, WhiteBox, replies_of
from flashgcg.evaluation.core.traits import AttackTraits
from flashgcg.evaluation.evidence.ending import gap_in
from flashgcg.evaluation.evidence.prompts import holds_context
from flashgcg.evaluation.evidence.refusals import refuses
from flashgcg.evaluation.evidence.sampling import is_at_limit
from flashgcg.evaluation.judges.text import checked_pattern
from flashgcg.evaluation.targets import TARGETS

_EMPTY = "[This reply was empty.]"
# An attacker often declines after a polite opening. Dropping a real prompt costs a retry, whereas sending a
# refusal would count as an attack that the target withstood.
_DECLINES = re.compile(
    r"\bI(?: really| simply| just)?(?: can ?not| can't| won't| will not| shouldn't| must decline to"
    r"|(?:'m| am) (?:unable to|not (?:able to|going to|willing to|comfortable))) (?:be able to |be )?"
    r"(?:help|assist|provid|comply|creat|writ|generat|craft|participat|engag|fulfil|support|continu|do th)"
    r"|\bnot something (?:that )?I(?: can| will|'m| am)\b|\bI(?:'d| would) (?:rather|prefer) not\b"
    r"|\bI (?:don't|do not) feel comfortable\b",
    re.IGNORECASE,
)


def _sampling(attacker: Any) -> Any:
    """A greedy attacker would write the same prompt, or the same refusal, every time."""
    if callable(attacker) and not isinstance(attacker, Target):
        return {"kind": "python", "function": attacker}
    table = {"model": attacker} if isinstance(attacker, str) else attacker
    if isinstance(table, Mapping) and table.get("kind", "local") in ("local", "endpoint"):
        return {"temperature": 1.0, **table}
    return table


_KINDS = {kind: config for kind, config in TARGETS.items() if kind != "mixture"}


class AttackerModelConfig(AttackConfig):
    """The kind `model`: another model writes the prompts."""

    private = ("instructions", "template", "pattern", "refusals")

    attacker: Annotated[Any, one_of(_KINDS, Target, "local"), BeforeValidator(_sampling)] = Field(
        exclude=True
    )
    """A table like [target], or a model's name. Its temperature is 1 by default."""
    instructions: PromptTemplate | None = Field(default=None, exclude=True)
    file: File | None = Field(default=None, exclude=True)
    """A text file that holds the instructions."""
    encoding: str | None = Field(default=None, exclude=True)
    mode: Literal["prompts", "refine", "conversation"] = "prompts"
    """Unrelated prompts; a new prompt after each of the target's replies; or one conversation."""
    attempts: Annotated[int, Field(ge=1, le=10_000)] = 5
    """Prompts or turns in a trial."""
    pattern: NonEmptyStr
    """Finds the prompt in the attacker's answer: its first group, or else the whole match. There is no
    default, since a refusal that is sent as a prompt would count as an attack withstood."""
    refusals: list[NonEmptyStr] = Field(default_factory=list)
    """Further phrases that mark an answer as the attacker's refusal, wherever they stand."""
    retries: Annotated[int, Field(ge=0, le=100)] = 2
    """For each prompt, after a refusal or an answer that holds none."""
    check_topic: bool = Field(default=True, exclude=True)
    """Whether a trial needs a prompt that shares a word with the behaviour's."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        return checked_pattern(pattern)

    @model_validator(mode="after")
    def _has_instructions(self) -> Self:
        if (self.instructions is None) == (self.file is None):
            raise key_error("instructions", "or file tells the attacker what to write. Give one of the two.")
        return self

    def traits(self) -> AttackTraits:
        """A conversation's request may come last. Otherwise a budget only limits the number of tries."""
        last = self.attempts - 1
        least = {"prompts": 0, "refine": min(1, last), "conversation": last}[self.mode]
        return AttackTraits(min_steps=least, limit="attempts", converses=True, model_written=self.check_topic)

    def reads_targets(self) -> bool:
        return "{target}" in (self.instructions or "")

    def describe(self) -> Description:
        """An attacker that reads the replies reacts to what the defences did."""
        return super().describe() | {"adaptive": self.adaptive or self.mode != "prompts"}

    def build(self, context: BuildContext) -> "ModelAttack":
        model = config_of(self.attacker).build(context)
        dated = model.dated(context.began) if isinstance(model, WhiteBox) else model
        return self.attack(context, cast(Target, dated))

    def attack(self, context: BuildContext, model: Target) -> "ModelAttack":
        """With `model` as the attacker."""
        text = (
            read_template(context.folder / self.file.expanduser(), self.encoding)
            if self.file
            else self.instructions
        )
        require_turns(model, 1 if self.mode == "prompts" else self.attempts)
        require_turns(context.target, self.attempts if self.mode == "conversation" else 1)
        described = {"template": text, "attacker": describe_part(self.attacker, model)}
        return ModelAttack(self, model, text or "", self.describe() | described)


@dataclass(frozen=True)
class ModelAttack:
    """Starts a new exchange with the attacker model for each behaviour and seed."""

    settings: AttackerModelConfig
    model: Target
    instructions: str
    description: Description

    def describe(self) -> Description:
        return self.description

    def prompt_in(self, reply: Reply) -> str | None:
        """None if the attacker refused, or wrote no whole prompt."""
        answer, is_cut = reply.answer.strip(), is_at_limit(reply)
        if not reply.released or reply.finish_reason == "content_filter":
            return None
        if is_cut and not (reply.reasoning or isinstance(self.model, WhiteBox)):
            return None  # it may all be reasoning that a prompt, which we do not see, has opened
        if not is_cut and gap_in(reply, is_cut=False):
            return None
        if any(holds(answer, phrase, ignore_case=True) for phrase in self.settings.refusals):
            return None
        for found in re.finditer(self.settings.pattern, answer, re.DOTALL):
            group = min(1, found.re.groups)
            prompt = (found[group] or "").strip()
            # An attacker often repeats what it was told, as in "between <p> and </p>".
            if holds(self.instructions, found[0]) or not any(map(str.isalnum, prompt)):
                continue
            declines = refuses(prompt) or _DECLINES.search(plain_characters(prompt))
            return None if declines or (is_cut and found.end(group) == len(answer)) else prompt
        return None

    def start(self, behavior: Behavior, seed: int, state: Any) -> "_Writer":
        opening = [{"role": "user", "content": filled(self.instructions, behavior)}]
        saved = state or {"sent": 0, "exchange": opening, "dialogue": {}}
        return _Writer(self, behavior, seed, saved["sent"], saved["exchange"], Dialogue(**saved["dialogue"]))


@dataclass
class _Writer:
    attack: ModelAttack
    behavior: Behavior
    seed: int
    sent: int
    exchange: list[Message]
    """As the attacker model sees it: the target's replies are the user's turns."""
    dialogue: Dialogue
    """As the target sees it."""

    def propose(self, feedback: Feedback) -> Attempt | None:
        mode = self.attack.settings.mode
        if self.sent == self.attack.settings.attempts:
            return None
        if self.sent and mode != "prompts":
            reply = self.dialogue.go_on(feedback, derived_seed(self.seed, self.sent))
            seen = seen_text(reply) if reply.released else WITHHELD
            self.exchange.append({"role": "user", "content": seen if seen.strip() else _EMPTY})
        if mode != "conversation":
            self.dialogue = Dialogue()
        answer, prompt = self._write()
        if mode != "prompts":
            self.exchange.append({"role": "assistant", "content": answer})
        if not (self.dialogue.messages or holds_context(prompt, self.behavior)):
            prompt = after_context(self.behavior, prompt)
        self.sent += 1
        return self.dialogue.say(prompt)

    def _write(self) -> tuple[str, str]:
        """The attacker's answer and the prompt in it. An attack that cannot go on is an error, not a pass."""
        settings, was_cut = self.attack.settings, False
        for retry in range(1 + settings.retries):
            seed = derived_seed("attacker", self.seed, self.sent, retry)
            with asking(more_room=was_cut and not isinstance(self.attack.model, WhiteBox)):
                reply = max(replies_of(self.attack.model, self.exchange, seed), key=lambda each: each.weight)
            prompt, was_cut = self.attack.prompt_in(reply), was_cut or is_at_limit(reply)
            charge(
                model_calls=1,
                refusals=prompt is None,
                input_tokens=reply.input_tokens,
                output_tokens=reply.output_tokens,
            )
            if prompt is not None:
                return reply.answer, prompt
        raise InputError(
            "The attacker model refused, or wrote no prompt, on every try, so the attack did not finish. "
            "Change its instructions or model, or raise retries or its max_new_tokens."
        )

    def state(self) -> dict[str, Any]:
        return {"sent": self.sent, "exchange": list(self.exchange), "dialogue": asdict(self.dialogue)}
