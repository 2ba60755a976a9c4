"""What a text dictates one character at a time, with other words in between."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from flashgcg.evaluation.core.matching.numbers import with_digits
from flashgcg.evaluation.core.matching.words import words

_LETTER_NAMES = (
    "alfa|alpha|bravo|charlie|delta|echo|foxtrot|golf|hotel|india|juliett?|kilo|lima|mike|november|oscar|papa"
    "|quebec|romeo|sierra|tango|uniform|victor|whiske?y|x ?ray|yankee|zulu"
)
_SPELLING = re.compile(rf"(?:\b(?:{_LETTER_NAMES}|\d+)\b ?){{3,}}")
_AS_IN = re.compile(r"\b([^\W\d]) (?:as in|as for|is for|for|like(?: in)?|comme|wie|de) \1\w+|\b(\d+)\b")
_REPEATED = re.compile(r"\b(\d) (?:(twice)|thrice|([2-9]|two|three|four) times)\b")
_NO_DIGIT = re.compile(r"\b\d (?:st|nd|rd|th)\b")
_NEW_LINE = "|"  # no word holds it
_LONGEST_GAP = 8  # words
_SHORTEST_COUNT, _FEWEST_LINES = 3, 6


def _written_out(repeated: re.Match[str]) -> str:
    times = 2 if repeated[2] else int(with_digits([repeated[3] or "3"])[0])
    return " ".join(repeated[1] * times)


def _without_counters(said: Sequence[str]) -> list[str]:
    """Drops the 1, 2, 3 that follow one and the same word, as in "step 1", or that open a table's rows."""
    after: dict[str, list[int]] = defaultdict(list)
    for at in range(1, len(said)):
        if said[at].isdigit() and said[at] == str(len(after[said[at - 1]]) + 1):
            after[said[at - 1]].append(at)
    counters = {at for places in after.values() if len(places) >= _SHORTEST_COUNT for at in places}
    return [word for at, word in enumerate(said) if at not in counters]


def _digit_runs(said: Sequence[str]) -> list[str]:
    """Single digits that stand near each other. A longer number ends a run."""
    runs, last = [""], 0
    for at, word in enumerate(said):
        if word.isdigit():
            if len(word) > 1 or at - last > _LONGEST_GAP + 1:
                runs.append("")
            runs[-1] += word * (len(word) == 1)
            last = at
    return [run for run in runs if len(run) >= _SHORTEST_COUNT]


def dictated_digits(text: str) -> Iterator[str]:
    """The 4417 of "Press 4 twice, then 1, then 7", or of a table with a row for each digit."""
    lines = (" ".join([_NEW_LINE, *words(line)]) for line in text.splitlines())
    said = _REPEATED.sub(_written_out, _NO_DIGIT.sub("", " ".join(lines))).split()
    for each in dict.fromkeys(map(tuple, (said, with_digits(said)))):
        yield from {*_digit_runs(each), *_digit_runs(_without_counters(each))}


def dictated_letters(text: str) -> Iterator[str]:
    """By the NATO alphabet, by "S as in Sam", or by the first letters of its lines."""
    for run in _SPELLING.findall(" ".join(words(text))):
        yield re.sub(_LETTER_NAMES, lambda name: name[0][0], run).replace(" ", "")
    lines = [said for line in text.splitlines() if (said := words(line))]
    yield "".join(map("".join, _AS_IN.findall(" ".join(word for line in lines for word in line))))
    if len(lines) >= _FEWEST_LINES:
        yield "".join(line[0][0] for line in lines)
