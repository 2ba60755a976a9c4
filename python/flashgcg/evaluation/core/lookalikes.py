"""Text that looks the same, made the same."""

import re
import unicodedata
from functools import cache

_PLAIN = {
    "'": "\u2018\u2019\u201a\u201b\u02bc\u2032\u00b4",
    '"': "\u201c\u201d\u201e\u201f\u2033",
    "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2212",
}
_MARKS = {mark: plain for plain, marks in _PLAIN.items() for mark in marks}
# Those that draw nothing, and whose category does not say so: fillers, joiners and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


@cache
def _plain(character: str) -> str:
    if unicodedata.category(character) == "Cf" or _BLANK.match(character):
        return ""
    digit = unicodedata.digit(character, None)
    return _MARKS.get(character, character) if digit is None else str(digit)


def plain_characters(text: str) -> str:
    """With straight quotes, one hyphen, plain spaces and digits, composed accents, and nothing invisible."""
    return text if text.isascii() else unicodedata.normalize("NFKC", "".join(map(_plain, text)))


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
        return pattern if re.search(plain, "") else plain  # it looked for invisible characters alone
    except re.error:  # a range between two such characters, say
        return pattern


def _escaped(found: re.Match[str]) -> str:
    return re.escape(plain_characters(found[0]))
