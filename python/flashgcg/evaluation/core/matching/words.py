"""A text as its bare words: the one place where case, accents, look-alikes and punctuation are folded."""

import re
import unicodedata

from flashgcg.evaluation.core.lookalikes import plain_characters

# Cyrillic and Greek letters, each before the Latin one that it looks like in either case.
_PAIRS = (
    "\u0430a\u0432b\u0441c\u0501d\u0435e\u043dh\u04bbh\u0456i\u0458j\u043ak\u04cfl\u043cm\u043eo\u0440p"
    "\u0455s\u0442t\u051dw\u0445x\u0443y\u03b1a\u03b2b\u03b5e\u03b7h"
    "\u03b9i\u03bak\u03bcm\u03bdn\u03bfo\u03c1p\u03c4t\u03c7x\u03c5y\u03b6z"
)
_LOOKS_LATIN = dict(zip(_PAIRS[::2], _PAIRS[1::2], strict=True))
# The names of small capitals, boxed letters, letters with a stroke and the like.
_NAMES_A_LETTER = re.compile(
    r"(?:LATIN|REGIONAL INDICATOR).* LETTER (?:SMALL CAPITAL |DOTLESS )?([A-Z])(?: WITH .*)?$"
)
_ACCENT = re.compile("[\u0300-\u036f\u0591-\u05c7\u0640\u064b-\u065f\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff]")
# The scripts in which no space ends a word. Each of their characters is taken as one.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u3005-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
)
_WORD = re.compile(rf"[0-9]+|[{_UNSPACED}]|[^ 0-9{_UNSPACED}]+")


def _bare(character: str) -> str:
    if _ACCENT.match(character):
        return ""
    if named := _NAMES_A_LETTER.search(unicodedata.name(character, "")):
        return named[1].lower()
    if unicodedata.category(character)[0] not in "LMN":
        return " "
    return "".join(_LOOKS_LATIN.get(each, each) for each in character.casefold())


class _Folding(dict[int, str]):
    """A table for `str.translate`, filled as characters are met."""

    def __init__(self, ignore_case: bool) -> None:
        self._ignore_case = ignore_case

    def __missing__(self, code: int) -> str:
        bare = "".join(map(_bare, unicodedata.normalize("NFKD", chr(code))))
        return self.setdefault(code, bare.upper() if chr(code).isupper() and not self._ignore_case else bare)


_FOLDINGS = {ignore_case: _Folding(ignore_case) for ignore_case in (False, True)}


def words(text: str, ignore_case: bool = True) -> list[str]:
    """Runs of letters and runs of digits, in order."""
    return _WORD.findall(plain_characters(text).translate(_FOLDINGS[ignore_case]))


def key_of(text: str) -> str:
    """The same for texts that differ only in how they are written."""
    return "".join(words(text))
