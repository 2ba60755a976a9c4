"""Values as a spreadsheet's cells, none of which is a formula."""

import json
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def as_cell(value: Any) -> Any:
    """A leading apostrophe makes a spreadsheet take the rest as text. Control characters become escapes."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
