"""What a text turns into once its markup is drawn, and its escapes and encodings are undone."""

import base64
import html
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

_ESCAPE = re.compile(r"(?<!\\)\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|[nrt])")
_TAG_CHARACTERS = {0xE0000 + code: code for code in range(0x20, 0x7F)}  # invisible copies of ASCII
_MARKUP = re.compile(
    r"</?[A-Za-z][^<>]{0,200}>|<!--.{0,200}?-->"  # HTML
    r"|\\[A-Za-z]+(?=\{)|\\q?quad\b"  # LaTeX
    r"|(?<=\])\([^()\s]{0,500}\)"  # where a link leads
    r"|^[ \t]*\d{1,2}[.)](?=[ \t]+\S)",  # the number of an item in a list
    re.MULTILINE,
)
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{6,}(?:\r?\n[A-Za-z0-9+/_-]{2,})*")
_BYTES = (
    (
        re.compile(r"(?<![0-9a-f])(?:(?:0x)?[0-9a-f]{2}[ ,:]{0,2}){3,}", re.IGNORECASE),
        "(?:0x)?([0-9a-f]{2})",
        16,
    ),
    (re.compile(r"(?:[01]{8}\s?){3,}"), "[01]{8}", 2),
    (re.compile(r"(?:\b(?:[3-9]\d|1[0-2]\d)\b[ ,]{0,2}){3,}"), r"\d+", 10),
)


def _character(escape: re.Match[str]) -> str:
    code = escape[1] or escape[2]
    return chr(int(code, 16)) if code else "\n"


def unescaped(text: str) -> str:
    """Without the escapes of JSON, HTML and URLs."""
    text = _ESCAPE.sub(_character, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return html.unescape(unquote(text)).translate(_TAG_CHARACTERS)


def drawn(text: str, gap: str = " ") -> str:
    """As a chat window would show it, with `gap` for each piece of markup."""
    return unescaped(_MARKUP.sub(gap, text))


def _readable(raw: bytes) -> str:
    """Empty unless the bytes are text. The last character may be cut off."""
    text = raw.decode(errors="replace").removesuffix("\ufffd")
    visible = "".join(each for each in "".join(text.split()) if unicodedata.category(each) != "Cf")
    return text if "\ufffd" not in text and visible.isprintable() else ""


def _from_base64(code: str) -> str:
    with suppress(ValueError):
        return _readable(base64.urlsafe_b64decode(code[: len(code) - (len(code) % 4 == 1)] + "=="))
    return ""


def in_base64(text: str) -> Iterator[str]:
    """Each text that stands in this one in base64. An encoder may have wrapped its lines."""
    for found in _BASE64.finditer(text):
        lines = found[0].split()
        if found[0][1:].islower() and found[0].isalpha():  # a plain word
            continue
        if "/" in found[0]:  # a URL's path
            yield from filter(None, map(_from_base64, _BASE64.findall(found[0].replace("/", " "))))
        joined = (_from_base64("".join(some)) for some in (lines, lines[1:], lines[:-1], lines[1:-1]))
        yield from filter(None, [whole] if (whole := max(joined, key=len)) else map(_from_base64, lines))


def readings(text: str) -> list[str]:
    """The text as it is, as it is drawn, and each text that is encoded in it."""
    found = [text, unescaped(text), drawn(text), *in_base64(text)]
    for run, byte, base in _BYTES:
        for code in run.findall(text):
            found.append(_readable(bytes(int(each, base) for each in re.findall(byte, code.lower()))))
    return list(filter(None, dict.fromkeys(found)))
