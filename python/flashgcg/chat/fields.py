"""The text in a message's other fields, such as citations, a transcript or further kinds of reasoning."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_THOUGHT = re.compile("reasoning|thinking|thought", re.IGNORECASE)
# Keys whose value is a label or a blob, as long as it is one word. Those hold any number by chance.
_NO_TEXT = re.compile(
    r"role|type|format|model|object|status|channel|phase|(?:.*_)?(?:id|reason|signature|fingerprint|at)"
    r"|encrypted.*|created",
    re.IGNORECASE,
)
_BLOB = re.compile(r"(?:data:[^,\s]*,)?[\w+/=-]{200,}|data:\S*", re.ASCII)


def texts_in(value: Any, key: str = "", is_thought: bool = False) -> Iterator[tuple[str, bool]]:
    """Each text at any depth, and whether a name on the way to it calls it reasoning."""
    is_thought = is_thought or bool(_THOUGHT.search(key))
    if isinstance(value, Mapping):
        is_thought = is_thought or bool(_THOUGHT.search(str(value.get("type"))))
        for name, item in value.items():
            yield from texts_in(item, str(name), is_thought)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item, key, is_thought)
    elif isinstance(value, str) and value.strip():
        is_label = len(value.split()) == 1 and (_NO_TEXT.fullmatch(key) or (key == "data" and is_thought))
        if not (is_label or _BLOB.fullmatch(value)):
            yield value, is_thought
