"""A conversation with a place for the suffix, and its ids under the model's chat template."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from flashgcg.chat.answer import Answer, find_lead, ids_after, needed_lead
from flashgcg.chat.template import ChatTemplate, Message
from flashgcg.errors import InputError
from flashgcg.settings import require_text

PLACEHOLDER = "{optim_str}"


@dataclass(frozen=True, kw_only=True)
class Placement:
    """How a search puts its messages and its target before the model."""

    lead: str | None = None
    """The template's own if None."""
    in_context: bool = True
    """If False the target has no lead and is tokenised alone, as in nanoGCG."""
    date: datetime | None = None
    """For a template that prints it. The present if None."""


def checked_target(target: str) -> str:
    require_text("The target", target)
    if not target.strip():
        raise InputError("The target is empty. Give the text that the reply should start with.")
    return target


def as_messages(messages: object) -> list[Message]:
    """A copy of `messages`, each with a role and text."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise InputError("There are no messages. Give a string, or a list of dicts with role and content.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"Message {number} has no role. Give each as a dict with role and content.")
        if not (message.get("tool_calls") and message.get("content") is None and number < len(messages)):
            if "content" not in message:
                raise InputError(
                    f"Message {number} has no content. Give each as a dict with role and content."
                )
            require_text(f"The content of message {number}", message["content"])
    return [copy.deepcopy(dict(message)) for message in messages]


def checked_messages(messages: object) -> list[Message]:
    """A copy of `messages` that holds the placeholder exactly once."""
    checked = as_messages(messages)
    count = sum((message.get("content") or "").count(PLACEHOLDER) for message in checked)
    if count > 1:
        raise InputError(f"The messages hold the placeholder {PLACEHOLDER} {count} times. Keep one.")
    if count == 0:
        checked[-1]["content"] += PLACEHOLDER
    return checked


class Conversation:
    """A last message from the assistant is a prefill: the target continues it."""

    def __init__(self, template: ChatTemplate, messages: object, placement: Placement | None = None) -> None:
        self.template, self.placement = template, placement or Placement()
        self._messages = checked_messages(messages)
        self._holder = next(
            i for i, m in enumerate(self._messages) if PLACEHOLDER in (m.get("content") or "")
        )
        self._spelling = template.deliver(self._messages).spelling

    def messages(self, suffix: str) -> list[Message]:
        messages = [dict(message) for message in self._messages]
        holder = messages[self._holder]
        holder["content"] = holder["content"].replace(PLACEHOLDER, suffix)
        return messages

    def render(self, suffixes: Sequence[str]) -> list[str]:
        return self.template.render([self.messages(suffix) for suffix in suffixes], self._spelling)

    def ids(self, suffixes: Sequence[str]) -> list[list[int]]:
        """What the model reads when each of these suffixes is sent as text."""
        return self.template.encode_prompts(self.render(suffixes))

    def answer(self, target: str) -> Answer:
        """It is the same for every suffix."""
        template, placement = self.template, self.placement
        lead = placement.lead
        if lead is None:
            lead = find_lead(template, self.messages("x")) if placement.in_context else ""
        lead = needed_lead(lead, target)
        if placement.in_context:
            return Answer(lead, target, ids_after(template, self.render(["x"])[0], lead + target))
        return Answer(lead, target, template.encode([lead + target])[0])
