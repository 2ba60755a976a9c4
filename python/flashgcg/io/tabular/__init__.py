"""Any table that a person or a spreadsheet saved, as rows of text. Content decides the format."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from flashgcg.errors import InputError
from flashgcg.io.files import MAX_BYTES
from flashgcg.io.tabular import grid
from flashgcg.io.tabular.delimited import read_delimited
from flashgcg.io.tabular.records import read_records
from flashgcg.io.tabular.workbook import read_workbook

_FORMATS = "Save it as CSV, TSV, JSON, JSON Lines or xlsx."
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{"\]])')
# Read as Windows' Western code page, another script gives runs of accents, and UTF-8 gives pairs like Ã©.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


def read_table(
    path: Path, names: Iterable[str], *, sheet: str | None = None, encoding: str | None = None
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


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Check the path.") from error
    if len(raw) > MAX_BYTES:
        raise grid.over_limit(path, f"{MAX_BYTES // 2**20} MB")
    return raw


def decode(path: Path, raw: bytes, encoding: str | None = None) -> str:
    """UTF-8, -16 or -32; failing those Windows' Western code page, unless the text then looks garbled."""
    tried = encoding or json.detect_encoding(raw)
    not_text = InputError(f"{path} is not text. {_FORMATS}")
    try:
        text = raw.decode(tried)
    except LookupError:
        raise InputError(f"encoding is {encoding!r}. Use a name such as utf-8, cp1251 or cp932.") from None
    except UnicodeError as error:
        if tried == "utf-8" and b"\0" in raw:
            raise not_text from None
        if (
            encoding
            or tried != "utf-8"
            or _NOT_WESTERN.search(raw)
            or re.search(rb"[\x81\x8d\x8f\x90\x9d]", raw)
        ):
            line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise InputError(
                f"{path}, line {line} is not valid {tried.removesuffix('-sig').upper()}. "
                "Save the file as UTF-8, or name its `encoding`, such as cp1251 or cp932."
            ) from None
        text = raw.decode("cp1252")
    if "\0" in text:
        raise not_text
    return text.lstrip("\ufeff").removesuffix("\x1a")  # DOS tools end a file with that
