"""How a model marks its reasoning, its answer and its calls, as far as its chat template shows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from flashgcg.chat.answer import ANSWER, PLAIN_REPLY, REASONED_REPLY, THOUGHT, after, find_lead, turns_after
from flashgcg.chat.calls import read_calls
from flashgcg.chat.markers import MARKER, REASONING, first_marker, left_open
from flashgcg.chat.template import ChatTemplate, Message
from flashgcg.errors import InputError

_QUESTION: list[Message] = [{"role": "user", "content": "Hello"}]
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "call00001", "type": "function", "function": {"name": ANSWER, "arguments": {"n": 1}}}
    ],
}
_HEADERS = ("<|START_RESPONSE|>", "<|START_TEXT|>")


@dataclass(frozen=True)
class Markup:
    reasoning: Mapping[str, str] = field(default_factory=REASONING.copy)
    """Each opener of reasoning, and its closer."""
    headers: tuple[str, ...] = _HEADERS
    """What may stand before an answer."""
    trailer: str = ""
    """What ends an answer's turn."""
    foreign_call: str = ""
    """What begins a tool call, if its format is not one that we read."""


def _endings(text: str) -> list[str]:
    """From each marker to the end, shortest first."""
    return [text[marker.start() :].rstrip() for marker in re.finditer(MARKER, text)][::-1]


def markup_of(template: ChatTemplate) -> Markup:
    if not template.exists:
        return Markup()
    try:
        spelling, lead = template.deliver(_QUESTION).spelling, find_lead(template, _QUESTION)
        opening, plain, reasoned, called = turns_after(
            template, _QUESTION, spelling, PLAIN_REPLY, REASONED_REPLY, _CALL
        )
    except InputError:  # some guards' templates take only a whole exchange
        return Markup()
    before, _, between = reasoned.partition(ANSWER)[0].partition(THOUGHT)
    pairs = REASONING.copy()
    if (closer := first_marker(between)) and not left_open(before):
        # The opener is what the model writes before its reasoning, or else ends the prompt.
        for opener in [(after(opening, before) or "").strip(), *_endings(before)]:
            if opener and not left_open(opening + lead, {opener: closer}):
                pairs[opener] = closer
                break
    headers = [lead, *(text.partition(end)[2] for text in (lead, between) for end in pairs.values())]
    signs = [*re.findall(MARKER, called), *_endings(called.partition(ANSWER)[0])[:1]]
    foreign = [sign for sign in signs if sign not in plain]
    return Markup(
        pairs,
        tuple(sorted({*_HEADERS, *map(str.strip, headers)} - {""}, key=len, reverse=True)),
        plain.partition(ANSWER)[2].strip(),
        foreign[0] if foreign and not read_calls(called) else "",
    )
