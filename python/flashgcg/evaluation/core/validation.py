"""Turns a failed validation into one message with the place, the cause and the remedy."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from flashgcg.errors import InputError

KeyPath = tuple[str | int, ...]
Settings = TypeVar("Settings", bound=BaseModel)

UNQUOTED_KEYS: set[str] = set()
"""Those that any config marks as private. No message quotes a value at or below one."""

_MAX_SHOWN = 60  # characters of a wrong value
_REMEDIES = {
    "list_type": "Give a list; tables in a list take double brackets, as in [[attacks]]",
    "model_type": "Give a table, in single brackets",
    "dict_type": "Give a table",
    "string_pattern_mismatch": "Give some text",
}


class SettingError(InputError):
    """A wrong setting. `place` is its key's path, from which a file's line is found."""

    place: KeyPath = ()


def format_path(place: KeyPath) -> str:
    """As in attacks[2].steps. Lists are counted from 1."""
    return "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")


def quoted(value: object, place: KeyPath) -> str:
    """A wrong value for a message, or only its type if it may hold private text."""
    items = value if isinstance(value, list | tuple) else [value]
    is_private = UNQUOTED_KEYS.intersection(place) and any(
        isinstance(item, str) and item.strip() for item in items
    )
    if is_private or any(isinstance(item, Mapping | list) for item in items):
        return "a text" if isinstance(value, str) else "a table" if isinstance(value, Mapping) else "a list"
    return repr(value)[:_MAX_SHOWN]


def to_input_error(failure: ValidationError) -> SettingError:
    """One message, about an unknown key if there is one, since that often causes the rest."""
    errors = failure.errors()
    first = next((error for error in errors if error["type"] == "key"), errors[0])
    place, context = first["loc"], first.get("ctx", {})
    if first["type"] == "key":
        place = (*place, context["key"])
        message = f"{format_path(place)} {context['problem']}"
    elif first["type"] == "missing":
        message = f"{format_path(place)} is missing. Add it."
    elif first["type"] == "value_error":
        message = f"In {format_path(place)}: {context['error']}" if place else str(context["error"])
    else:
        remedy = _REMEDIES.get(first["type"]) or re.sub("^Input should", "It should", first["msg"])
        message = f"{format_path(place)} is {quoted(first['input'], place)}. {remedy}."
    error = SettingError(message)
    error.place = place
    return error


def validate(table: type[Settings], settings: Mapping[str, Any]) -> Settings:
    """The config of these settings. Raises SettingError."""
    try:
        return table.model_validate(settings)
    except ValidationError as failure:
        raise to_input_error(failure) from None
