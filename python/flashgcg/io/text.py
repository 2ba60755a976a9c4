"""The one place where a file's bytes become text."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError
from flashgcg.io.files import MAX_BYTES, read_bytes

_NAME_IT = "Save it as UTF-8, or name its `encoding`, such as cp1252 (Western), cp1251 (Cyrillic) or cp932."
# Joined files keep their byte order marks, and DOS tools end a file with a mark of their own.
_FILE_MARKS = re.compile(r"(?<![^\r\n])\ufeff+|\x1a\Z")


def decode(path: Path, raw: bytes, encoding: str | None, remedy: str = _NAME_IT) -> str:
    """The text of `path`, whose content is `raw`. `encoding` is for a file that is not Unicode.

    A legacy code page is never guessed: the same bytes are plausible text in several.
    """
    name: str = json.detect_encoding(raw)  # UTF-8, -16 or -32, by the first four bytes
    if encoding and name == "utf-8" and not _is_beyond_ascii_in_utf8(raw):
        name = encoding
    try:
        text = raw.decode(name)
    except LookupError:
        raise InputError(f"encoding is {encoding!r}. Use a name such as utf-8, cp1251 or cp932.") from None
    except UnicodeError as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        expected = name if name == encoding else name.removesuffix("-sig").upper()
        raise InputError(f"{path} is not text: line {line} is not valid {expected}. {remedy}") from None
    if "\0" in text:
        raise InputError(f"{path} is not text. Check that it is the right file.")
    return _FILE_MARKS.sub("", text)


def _is_beyond_ascii_in_utf8(raw: bytes) -> bool:
    """One `encoding` may serve several files, or outlive a file's conversion. It must not garble those."""
    with suppress(UnicodeError):
        return not raw.decode().isascii()
    return False


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A whole file in a format that prescribes Unicode, such as TOML or JSON. Line ends stay as saved."""
    return decode(path, read_bytes(path, max_bytes), None, "Save it with the encoding UTF-8.")


def read_json(path: Path, encoding: str | None = None) -> Any:
    """The one JSON value that a file holds."""
    text = decode(path, read_bytes(path), encoding) if encoding else read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it there.") from error
