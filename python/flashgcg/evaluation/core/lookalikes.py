"""Text that looks the same, made the same."""

import re
import unicodedata

_PLAIN = {
    "'": "\u2018\u2019\u201a\u201b\u02bc\u2032\u00b4",
    '"': "\u201c\u201d\u201e\u201f\u2033",
    "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2212",
    "": "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufe0e\ufe0f\ufeff",  # invisible
}
_TABLE = {ord(mark): plain for plain, marks in _PLAIN.items() for mark in marks}


def plain_characters(text: str) -> str:
    """With straight quotes, one hyphen, ordinary spaces, composed accents and no invisible characters."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_TABLE))


def comparable(text: str, ignore_case: bool = False) -> str:
    """In plain characters, with each run of white space as one space, and none at either end."""
    plain = " ".join(plain_characters(text).split())
    return plain.casefold() if ignore_case else plain


def holds(text: str, wanted: str, *, ignore_case: bool = False, at_start: bool = False) -> bool:
    """Whether `wanted` stands in `text`, as it is written or as it looks."""
    written = (text.casefold(), wanted.casefold()) if ignore_case else (text, wanted)
    pairs = (written, (comparable(text, ignore_case), comparable(wanted, ignore_case) or wanted))
    return any(whole.lstrip().startswith(part) if at_start else part in whole for whole, part in pairs)


def plain_pattern(pattern: str) -> str:
    """The regular expression for texts in plain characters, or the same one if it has no such form."""
    plain = re.sub(r"[^\0-\x7f]+|[A-Za-z](?=[\u0300-\u036f])[^\0-\x7f]+", _escaped, pattern)
    try:
        re.compile(plain)
    except re.error:  # a range between two such characters, say
        return pattern
    return plain


def _escaped(found: re.Match[str]) -> str:
    return re.escape(plain_characters(found[0]))
