"""The one place where a file's bytes become text."""

import json
import warnings
from pathlib import Path
from typing import Any

import chardet

from flashgcg.errors import InputError
from flashgcg.io.files import MAX_BYTES, read_bytes

# Windows' Western code page is the only legacy one on offer: among several, the detector takes a short
# French or Italian file for Cyrillic or Greek.
_WESTERN = "cp1252"
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    _WESTERN,
)
_REMEDY = "Save the file as UTF-8 or, for a table, name its `encoding`, such as cp1251 or cp932."


def decode(path: Path, raw: bytes, encoding: str | None = None, *, lossy: bool = False) -> str:
    """The text of `path`, whose content is `raw`. A guess at anything but Unicode gives a warning.

    `lossy` is for a caller that reads only ASCII: nothing is then refused or warned of for its encoding.
    """
    name = encoding or _detect(raw)
    try:
        text = raw.decode(name, "replace" if lossy else "strict")
    except LookupError:
        raise InputError(f"encoding is {encoding!r}. Use a name such as utf-8, cp1251 or cp932.") from None
    except UnicodeError as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        expected = encoding or name.removesuffix("-sig").upper().replace("CP1252", "UTF-8")
        raise InputError(f"{path} is not text: line {line} is not valid {expected}. {_REMEDY}") from None
    if "\0" in text:
        raise InputError(f"{path} is not text. Check that it is the right file.")
    if name == _WESTERN and not (encoding or lossy or text.isascii()):
        characters = " ".join(sorted({each for each in text if not each.isascii()})[:30])
        warnings.warn(
            f"{path} is not valid UTF-8, and was read as Windows-1252 (cp1252), which gives it the "
            f"characters {characters}. If you wrote others, it is garbled. {_REMEDY}",
            UnicodeWarning,
            stacklevel=2,
        )
    return text.lstrip("\ufeff").removesuffix("\x1a")  # DOS tools end a file with that


def _detect(raw: bytes) -> str:
    found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"  # it names none for text with many control characters


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A whole text file, with its line ends as they were saved."""
    return decode(path, read_bytes(path, max_bytes))


def read_json(path: Path) -> Any:
    """The one JSON value that a file holds."""
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it there.") from error
