"""Any table that a person or a spreadsheet saved, as rows of text. Content decides the format."""

import re
from collections.abc import Iterable
from pathlib import Path

from flashgcg.errors import InputError
from flashgcg.io.files import read_bytes
from flashgcg.io.tabular import grid
from flashgcg.io.tabular.delimited import read_delimited
from flashgcg.io.tabular.records import read_records
from flashgcg.io.tabular.workbook import read_workbook
from flashgcg.io.text import decode

_FORMATS = "Save it as CSV, TSV, JSON, JSON Lines or xlsx."
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{"\]])')


def read_table(
    path: Path,
    names: Iterable[str],
    *,
    sheet: str | None = None,
    encoding: str | None = None,
) -> grid.Table:
    """`names` are column names that the caller knows. They tell the header from title rows above it."""
    keys = {grid.column_key(name) for name in names} - {""}
    raw = read_bytes(path)
    if raw.startswith(b"PK\x03\x04"):
        return read_workbook(path, raw, keys, sheet)
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an old xls workbook, or has a password. {_FORMATS}")
    if sheet is not None:
        raise InputError(f"{path} is not a workbook, so it has no sheets. Leave `sheet` out.")
    text = _unfenced(decode(path, raw, encoding))
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return read_records(path, text, keys)
    return read_delimited(path, text, keys)


def _unfenced(text: str) -> str:
    """Without the code fence around a table that was copied from Markdown. Lines keep their numbers."""
    opening = re.match(r"```\w*", text)
    closed = text.rstrip() if opening else ""
    return closed[opening.end() : -3] if opening and closed.endswith("\n```") else text
