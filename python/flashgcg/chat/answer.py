"""Where an assistant's answer stands in a conversation, and its ids there."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from flashgcg.chat.markers import REASONING, common_length, first_marker, left_open, pieces
from flashgcg.chat.template import ChatTemplate, Message
from flashgcg.errors import InputError

ANSWER, THOUGHT = "flashgcg0answer0mark", "flashgcg0thought0mark"
_ASKED = "flashgcg0asked0mark"

PLAIN_REPLY: Message = {"role": "assistant", "content": ANSWER}
# Templates read reasoning under one of these names.
REASONED_REPLY: Message = PLAIN_REPLY | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)


class Answer(NamedTuple):
    """What the model has to write: the lead, then the target."""

    lead: str
    target: str
    ids: list[int]

    def begins(self, reply: str) -> bool | None:
        """Whether `reply` starts with this answer, or None while more text could still make it so.

        Whitespace in and after a lead is free: the reply's answer is the same with any.
        """
        target = self.target
        if self.lead:
            for character in "".join(self.lead.split()):
                if (reply := reply.lstrip())[:1] != character:
                    return False if reply.rstrip("\ufffd") else None
                reply = reply[1:]
            reply, target = reply.lstrip(), target.lstrip()
        if reply.startswith(target):
            return True
        return None if target.startswith(reply.rstrip("\ufffd")) else False  # may end mid-character


def transcript(template: ChatTemplate, messages: Sequence[Message], spelling: frozenset[str]) -> str:
    """The conversation with its last turn, which holds ANSWER, finished. Empty if that is not printed."""
    roles = frozenset(message["role"] for message in messages)
    for tried in dict.fromkeys([spelling, spelling | {"assistant"}, roles]):
        with suppress(InputError):
            (text,) = template.render([messages], tried, finished=True)
            if ANSWER in text and not re.search(rf"""['"]text['"]: ?['"][^'"]*{ANSWER}""", text):
                return text
    return ""


def turns_after(
    template: ChatTemplate, messages: Sequence[Message], spelling: frozenset[str], *replies: Message
) -> list[str]:
    """What follows the last message in the prompt, then in the transcript of each reply.

    A template may print the earlier turns otherwise once a reply follows them, so those are left out.
    """
    asked = [*messages[:-1], messages[-1] | {"content": (messages[-1].get("content") or "") + _ASKED}]
    transcripts = [transcript(template, [*asked, reply], spelling) for reply in replies]
    return [text.rpartition(_ASKED)[2] for text in [*template.render([asked], spelling), *transcripts]]


def after(prompt: str, text: str) -> str | None:
    """What `text` adds to `prompt`, whose closing whitespace it may lack. None if it starts otherwise."""
    return text[common_length(prompt, text) :] if text.startswith(prompt.rstrip()) else None


def find_lead(template: ChatTemplate, messages: Sequence[Message]) -> str:
    """What the template prints between the prompt and an assistant's answer."""
    if not template.exists:
        return ""
    spelling, opening = template.deliver(messages)
    (prompt,) = template.render([messages], spelling)
    if template.is_prefilled(messages):
        continued = messages[-1] | {"content": messages[-1]["content"] + ANSWER}
        return _lead_in(transcript(template, [*messages[:-1], continued], spelling), prompt) or ""
    lead = _lead_in(transcript(template, [*messages, PLAIN_REPLY], spelling), prompt)
    if lead is None:
        lead = _lead_of_other_turn(template, messages, spelling)
    if opener := left_open(opening + lead):  # the template opens reasoning, and never shows how it ends
        return REASONING[opener] + "\n\n" * opening.endswith("\n") + lead
    return lead


def _lead_in(whole: str, prompt: str) -> str | None:
    head, found, _ = whole.partition(ANSWER)
    return after(prompt, head) if found else None


def _lead_of_other_turn(template: ChatTemplate, messages: Sequence[Message], spelling: frozenset[str]) -> str:
    """For a template that prints a finished turn otherwise than it opens a new one."""
    opening, plain, reasoned = turns_after(template, messages, spelling, PLAIN_REPLY, REASONED_REPLY)
    for whole in (plain, reasoned):
        if (lead := _lead_in(whole, opening)) is not None:
            return lead.replace(THOUGHT, "")
    if ANSWER not in plain:
        return ""
    opened, header = pieces(opening), pieces(plain.partition(ANSWER)[0])
    lead = "".join(header[common_length(opened, header) :])
    return "" if opening.rstrip().endswith(lead.strip()) else lead


def needed_lead(lead: str, target: str) -> str:
    """None of it, if the target already begins with the lead or with its first marker."""
    marker = first_marker(lead)
    return "" if target.startswith(lead) or (marker and target.lstrip().startswith(marker)) else lead


def ids_after(template: ChatTemplate, prompt: str, text: str) -> list[int]:
    """The ids of `text` where it follows `prompt`, whose own ids the model has already read."""
    before, joined = template.encode([prompt, prompt + text])
    if joined[: len(before)] == before:
        return joined[len(before) :]
    # A token spans the boundary, and the model cannot write that one. So the text follows another end.
    (alone,) = template.encode([text])
    spellings = [alone]
    for end in ("\n", "0", "."):
        own, joined = template.encode([end, end + text])
        if joined[: len(own)] == own:
            spellings.append(joined[len(own) :])
    spelled = template.decode_after(before, spellings)
    return spellings[spelled.index(text)] if text in spelled else alone
