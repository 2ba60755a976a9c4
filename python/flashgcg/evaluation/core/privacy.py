"""Settings that can hold attack text or a secret. A config marks its own, and reports show their digests."""

from collections.abc import Mapping
from typing import Any

from flashgcg.evaluation.core.digests import digest
from flashgcg.search.config import DEFAULT_INIT

# For a team's own part, which has no config to mark them on.
_USUAL_KEYS = frozenset({"system", "init", "prompt", "text", "pattern", "template", "messages", "suffix"})

Marks = Mapping[str, frozenset[str]]
"""By kind, the private keys of its description."""


def redact(value: Any, marks: Marks, private: frozenset[str] = _USUAL_KEYS) -> Any:
    """With private texts replaced by their digests, which still show whether two are the same.

    The marks of a part's kind also hold in the tables inside it, such as a mixture's members.
    """
    if isinstance(value, list):
        return [redact(item, marks, private) for item in value]
    if not isinstance(value, dict):
        return value
    private |= marks.get(str(value.get("kind")), frozenset())
    return {
        key: _hidden(item)
        if key in private and isinstance(item, str | list | dict)
        else redact(item, marks, private)
        for key, item in value.items()
    }


def _hidden(value: Any) -> Any:
    """A table keeps its keys and switches. A number in it may be a secret."""
    if isinstance(value, dict):
        return {key: _hidden(item) for key, item in value.items()}
    return value if not value or value is True or value == DEFAULT_INIT else f"sha256:{digest(value)}"
