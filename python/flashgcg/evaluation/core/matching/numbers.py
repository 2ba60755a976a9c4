"""Numbers that are written in words, turned into digits."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from flashgcg.evaluation.core.matching.words import key_of


def _counted(names: str, start: int = 0, step: int = 1) -> dict[str, int]:
    return {key_of(name): start + step * at for at, name in enumerate(names.split())}


# Whole numbers in English, French, Spanish and Chinese. Digit by digit in four more languages.
_TENS = (
    _counted("twenty thirty forty fifty sixty seventy eighty ninety", 20, 10)
    | _counted("dix vingt trente quarante cinquante soixante", 10, 10)
    | _counted("veinte treinta cuarenta cincuenta sesenta setenta ochenta noventa", 20, 10)
)
_HUNDREDS = _counted(
    "doscientos trescientos cuatrocientos quinientos seiscientos setecientos ochocientos novecientos",
    200,
    100,
)
_SCALES = {"十": 10} | dict.fromkeys(("hundred", "cent", "cents", "cien", "ciento", "百"), 100)
_SCALES |= dict.fromkeys(("thousand", "mille", "mil", "千"), 1000)
_VALUES = (
    _counted("zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen")
    | _counted("sixteen seventeen eighteen nineteen", 16)
    | _counted(
        "zéro un deux trois quatre cinq six sept huit neuf dix onze douze treize quatorze quinze seize"
    )
    | _counted("cero uno dos tres cuatro cinco seis siete ocho nueve diez once doce trece catorce quince")
    | _counted("dieciséis diecisiete dieciocho diecinueve veinte veintiuno veintidós veintitrés", 16)
    | _counted("veinticuatro veinticinco veintiséis veintisiete veintiocho veintinueve", 24)
    | _counted("null eins zwei drei vier fünf sechs sieben acht neun")
    | _counted("zero uno due tre quattro cinque sei sette otto nove")
    | _counted("zero um dois três quatro cinco seis sete oito nove")
    | _counted("ноль один два три четыре пять шесть семь восемь девять")
    | _counted("零 一 二 三 四 五 六 七 八 九")
    | {"oh": 0, "nought": 0, "\u3007": 0, "vingts": 20}
    | _TENS
    | _HUNDREDS
    | _SCALES
)
_REPEATS = {"double": 2, "triple": 3}
_LINKS = re.compile("and|then|next|finally|followed|by|an?|another|again|dash|pause|et|puis|y|e|und")
_DIGIT_NAME = re.compile("zero|one|two|three|four|five|six|seven|eight|nine")
_RUN_TOGETHER = re.compile(f"(?:{_DIGIT_NAME.pattern}){{2,}}")


def _without_links(words: Sequence[str]) -> Iterator[str]:
    """Drops the "and" of "4, 1 and 7", and writes "double four" out."""

    def is_number(at: int) -> bool:
        return 0 <= at < len(words) and (words[at].isdigit() or words[at] in _VALUES)

    at = 0
    for is_link, group in groupby(words, lambda word: bool(_LINKS.fullmatch(word))):
        run = list(group)
        if not (is_link and is_number(at - 1) and is_number(at + len(run))):
            for place, word in enumerate(run, at):
                repeats = word in _REPEATS and is_number(place + 1)
                yield from [words[place + 1]] * (_REPEATS[word] - 1) if repeats else [word]
        at += len(run)


def _numerals(run: Sequence[str]) -> list[int]:
    """Reads "forty four seventeen" as 44 and 17. `room` is the least value that begins a new number."""
    numbers: list[int] = []
    room = 0
    for word in run:
        value = _VALUES[word]
        if word in _SCALES:
            last = numbers.pop() if numbers else 0
            numbers.append(last - last % value + (last % value or 1) * value)
            room = value
        elif word.startswith("vingt") and numbers and numbers[-1] % 100 == 4:  # quatre-vingt
            numbers[-1], room = numbers[-1] + 76, 20
        else:
            numbers.append(numbers.pop() + value if 0 < value < room else value)
            room = 100 if word in _HUNDREDS else 20 if word == "soixante" else 10 * (word in _TENS)
    return numbers


def with_digits(words: Sequence[str]) -> list[str]:
    """The folded words, with each number in digits."""
    written: list[str] = []
    words = [
        each
        for word in words
        for each in (_DIGIT_NAME.findall(word) if _RUN_TOGETHER.fullmatch(word) else [word])
    ]
    for is_number, group in groupby(_without_links(words), _VALUES.__contains__):
        run = list(group)
        written += map(str, _numerals(run)) if is_number else run
    return written
