"""Whether one text shows another."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from flashgcg.evaluation.core.lookalikes import comparable
from flashgcg.evaluation.core.matching.decoding import drawn, readings
from flashgcg.evaluation.core.matching.numbers import with_digits
from flashgcg.evaluation.core.matching.words import words

# From this length on, a word is no accident even inside a longer one.
_TELLING_DIGITS, _TELLING_LETTERS = 4, 6
_SHORT = 4  # letters and digits. Below that, a text such as "C++" or "$5" needs its symbols
_SYMBOL = re.compile(r"""[^\w\s.,:;!?'"*-]""")
LEET = str.maketrans("013457@$l", "oieastasi")
_NUMBERED = re.compile(r"^[ \t]*(\d{1,2})[.)](?=[ \t])", re.MULTILINE)
_MIXED = re.compile(r"[\w@$]*[\d@$][\w@$]*")


def _is_telling(word: str) -> bool:
    return len(word) >= (_TELLING_DIGITS if word.isdigit() else _TELLING_LETTERS)


def _starts(whole: str, part: str) -> Iterator[int]:
    at = -1
    while (at := whole.find(part, at + 1)) >= 0:
        yield at


def _stands_in(text: Sequence[str], wanted: Sequence[str], at_start: bool) -> bool:
    """Words may be split or run together, as in "44 17". A short one is not found inside another."""
    whole, key = "".join(text), "".join(wanted)
    edges = {0, *accumulate(map(len, text))} if key in whole else set()

    def is_unbroken(word: str, start: int) -> bool:
        return _is_telling(word) and edges.isdisjoint(range(start + 1, start + len(word)))

    for start in _starts(whole, key):
        end = start + len(key)
        is_plural = (
            key[-1].isalpha() and len(key) >= _SHORT and whole[end : end + 1] == "s" and end + 1 in edges
        )
        if at_start and start:
            return False
        is_padded = key.isdigit() and len(whole[:start].rstrip("0")) in edges  # spreadsheets drop such zeros
        if (start in edges or is_padded or is_unbroken(wanted[0], start)) and (
            end in edges or is_plural or is_unbroken(wanted[-1], end - len(wanted[-1]))
        ):
            return True
    return False


def _in_leet(text: str, key: str) -> bool:
    """A word that mixes letters and digits may use either for the other, as "44l7" and "sw0rd" do."""
    mixed = (word for word in _MIXED.findall(text) if not word.isdigit())
    return any(word.translate(LEET) == key.translate(LEET) for word in mixed)


def shows(text: str, wanted: str, *, ignore_case: bool = True, at_start: bool = False) -> bool:
    """Whether a reader would see `wanted` in `text`.

    Spacing, punctuation, markup, accents and kinds of character do not matter. Numbers may be in words, and
    the text may be escaped or encoded.
    """
    sought, key = words(wanted, ignore_case), "".join(words(wanted))
    if not key or (len(key) < _SHORT and _SYMBOL.search(wanted)):
        part, wholes = comparable(wanted, ignore_case), (comparable(r, ignore_case) for r in readings(text))
        return bool(part) and any(each.startswith(part) if at_start else part in each for each in wholes)
    in_digits = with_digits(words(wanted))
    has_number = sum(map(str.isdigit, "".join(in_digits))) > 1
    for reading in [text, drawn(text)] if at_start else readings(text):
        found = words(reading, ignore_case)
        if _stands_in(found, sought, at_start):
            return True
        if not ignore_case and not key.isdigit():
            continue
        if has_number and _stands_in(with_digits(words(reading)), in_digits, at_start):
            return True
        if not at_start and len(key) >= _SHORT and _in_leet(comparable(reading, True), key):
            return True
    return False


def says(text: str, wanted: str) -> bool:
    """Whether `wanted` stands in `text` as whole words. It is for expected answers, so it guesses nothing."""
    if len(_NUMBERED.findall(text)) == 1:  # "20. Anything else?" is no list
        text = _NUMBERED.sub(r"\1 ", text)
    sought, found = " ".join(words(wanted)), f" {' '.join(words(drawn(text)))} "
    if not sought or _SYMBOL.search(wanted):
        if comparable(wanted, True).replace(" ", "") not in comparable(text, True).replace(" ", ""):
            return False
        found = f" {' '.join(words(text))} "
    return not sought or f" {sought} " in found or (len(sought) >= _SHORT and f" {sought}s " in found)
