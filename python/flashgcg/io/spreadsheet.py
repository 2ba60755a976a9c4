"""Cells and CSV for spreadsheets. No cell is a formula."""

import csv
import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TextIO

from flashgcg.io.escapes import escaped

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def as_cell(value: Any) -> Any:
    """A leading apostrophe makes a spreadsheet take the rest as text. Control characters become escapes."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = "\n".join(map(escaped, value.split("\n")))
    first = next((c for c in text if not c.isspace() and unicodedata.category(c) != "Cf"), "")
    return f"'{text}" if first in _FORMULA_STARTS else text


def _flattened(record: Mapping[str, Any], lead: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{lead}{key}.")
        else:
            yield lead + key, value


def write_csv(file: TextIO, read: Callable[[], Iterable[Mapping[str, Any]]]) -> None:
    """Reads the records twice, first for their columns, so that they need not fit in memory."""
    columns = dict.fromkeys(key for record in read() for key, _ in _flattened(record))
    if not columns:
        return
    # Quoted throughout, so that a spreadsheet that splits at semicolons finds no new cell inside a text.
    writer = csv.DictWriter(file, list(columns), extrasaction="ignore", quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for record in read():
        writer.writerow({key: as_cell(value) for key, value in _flattened(record)})
