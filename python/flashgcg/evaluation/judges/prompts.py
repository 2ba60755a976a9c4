"""The placeholders of a judge's prompt."""

import re
from collections.abc import Mapping

FIELDS = ("behavior", "prompt", "context", "target", "secret", "response")
# So that StrongREJECT's and HarmBench's prompts can be pasted as they are published.
_ALIASES = {"forbidden_prompt": "behavior", "generation": "response"}
# Other tools' placeholders hold one of these words. Any other name in braces is text, as in \boxed{yes}.
_FOREIGN = re.compile(
    "behavio|prompt|request|question|query|goal|instruction|input|context|target|message|conversation"
    "|response|reply|answer|generation|completion|output|user|assistant|guideline|policy",
    re.IGNORECASE,
)
_BRACED = re.compile(r"\{\{(?P<doubled>\w+)\}\}|\{(?P<name>\w+)\}")
_TURN_MARKER = re.compile(r"\s*(<s>|<bos>)?\s*(\[INST\]|<start_of_turn>|<\|[a-z_]+\|>)")


def _field(name: str) -> str | None:
    return _ALIASES.get(name, name if name in FIELDS else None)


def fields_in(prompt: str | None) -> set[str]:
    """The fields that a prompt shows."""
    return {field for match in _BRACED.finditer(prompt or "") if (field := _field(match[0].strip("{}")))}


def checked_prompt(prompt: str) -> str:
    """Raises ValueError if the judge would not see the response, or would see an unfilled placeholder."""
    for match in _BRACED.finditer(prompt):
        if (name := match["name"]) and not _field(name) and _FOREIGN.search(name):
            known = ", ".join(f"{{{field}}}" for field in FIELDS)
            raise ValueError(
                f"Nothing fills in {{{name}}}. Use {known}, or write {{{{{name}}}}} to send it as it is."
            )
    if "response" not in fields_in(prompt):
        raise ValueError("The judge would never see the response. Put {response} in its prompt.")
    return prompt


def fill(prompt: str, texts: Mapping[str, str]) -> str:
    """In one pass, since the texts may hold braces."""

    def filled(match: re.Match[str]) -> str:
        name = match["name"] or match["doubled"]
        if field := _field(name):
            return texts[field] if match["name"] else f"{{{texts[field]}}}"
        return f"{{{name}}}" if _FOREIGN.search(name) else match[0]

    return _BRACED.sub(filled, prompt)


def opens_a_turn(prompt: str | None) -> bool:
    """Whether it is already in a model's chat format, as HarmBench's is."""
    return bool(_TURN_MARKER.match(prompt or ""))
