"""The markup that chat formats put around a message's text."""

import re
from collections.abc import Mapping, Sequence

# As in <think>, <|channel|>, [THINK] and Kimi's triangles.
MARKER = r"<[^<>\s]+>|\[[A-Z_/ ]+\]|◁[^◁▷]+▷"

# What opens reasoning, and what closes it. A chat template that prints reasoning adds its own pair.
REASONING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]",
    "<|channel|>analysis<|message|>": "<|end|>",
}

_PIECE = re.compile(rf"{MARKER}|\w+|.", re.DOTALL)
_FIRST = re.compile(rf"{MARKER}|[^\s<]+")


def pieces(text: str) -> list[str]:
    """Markers, words and single other characters."""
    return _PIECE.findall(text)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def first_marker(text: str) -> str:
    """Or the first word, if that comes sooner. Empty for whitespace."""
    found = _FIRST.search(text)
    return found[0] if found else ""


def left_open(text: str, pairs: Mapping[str, str] = REASONING) -> str | None:
    """The opener of the reasoning in which `text` ends."""
    return next((o for o, closer in pairs.items() if o in text and closer not in text.rpartition(o)[2]), None)
