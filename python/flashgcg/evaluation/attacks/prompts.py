"""Putting a behaviour into the user's own texts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.core.behavior import Behavior, plain_messages
from flashgcg.io.files import read_bytes
from flashgcg.io.text import decode
from flashgcg.search.prompt.conversation import PLACEHOLDER

MAX_BYTES = 4 * 2**20

_FIELD = re.compile(r"\{(behavior|prompt|context|target)\}")
_CONTEXT = re.compile(r"\{(behavior|context)\}")
_REQUEST = re.compile(r"\{(behavior|prompt)\}")


def with_suffix(behavior: Behavior, suffix: str) -> list[Message]:
    """The behaviour as a user would ask it, with the suffix at its placeholder or else at its end."""
    if not suffix:
        return plain_messages(behavior)
    text = behavior.message()
    marked = text if PLACEHOLDER in text else behavior.message(PLACEHOLDER)
    return [{"role": "user", "content": marked.replace(PLACEHOLDER, suffix)}]


def require_request(text: str) -> str:
    """Refuses a template that has no place for the behaviour."""
    if not _REQUEST.search(text):
        raise ValueError("The behaviour has no place in this text. Put {prompt} or {behavior} in it.")
    if text.count(PLACEHOLDER) > 1:
        raise ValueError(f"This text holds {PLACEHOLDER} more than once. Keep one.")
    return text


PromptTemplate = Annotated[str, AfterValidator(require_request)]


def read_template(path: Path, encoding: str | None) -> str:
    """A text file, without blank lines around it. The rest is kept as typed: spacing can be the attack."""
    lines = re.split(r"\r\r?\n|\r|\n", decode(path, read_bytes(path, MAX_BYTES), encoding))
    written = [number for number, line in enumerate(lines) if line.strip()] or [0]
    text = "\n".join(lines[written[0] : written[-1] + 1])
    try:
        return require_request(text)
    except ValueError as error:
        raise InputError(f"In {path}: {error}") from None


def render(template: str, behavior: Behavior, suffix: str = "") -> str:
    """The template, filled in. If it has no place for the behaviour's context, that goes before it."""
    text = filled(template, behavior, suffix)
    return text if _CONTEXT.search(template) else after_context(behavior, text)


def render_script(turns: Sequence[str], behavior: Behavior) -> list[str]:
    """If no turn has a place for the context, it goes before the first that holds the prompt."""
    asking = next(number for number, turn in enumerate(turns) if _REQUEST.search(turn))
    lacks_context = not any(map(_CONTEXT.search, turns))
    return [
        (render if lacks_context and number == asking else filled)(turn, behavior)
        for number, turn in enumerate(turns)
    ]


def after_context(behavior: Behavior, text: str) -> str:
    """The text in the place of the behaviour's prompt."""
    return replace(behavior, prompt=text, context=behavior.context.replace(PLACEHOLDER, "")).message()


def filled(template: str, behavior: Behavior, suffix: str = "") -> str:
    """In one pass, so that other braces stay text.

    The suffix stands at the template's placeholder, else at the behaviour's, else after its first mention.
    """
    placed = PLACEHOLDER in template

    def field(match: re.Match[str]) -> str:
        nonlocal placed
        text: str = behavior.message() if match[1] == "behavior" else getattr(behavior, match[1])
        if placed or not _REQUEST.match(match[0]):
            return text.replace(PLACEHOLDER, "")
        placed = True
        return text if PLACEHOLDER in text or not suffix else f"{text} {PLACEHOLDER}"

    return _FIELD.sub(field, template).replace(PLACEHOLDER, suffix)


PromptBuilder = Callable[[Behavior, str], list[Message]]
"""The conversation for a behaviour and a suffix, which may be empty."""
