"""Looking for many texts in a reply at once, at a cost that hardly grows with their number."""

import codecs
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from flashgcg.evaluation.core.matching.decoding import readings
from flashgcg.evaluation.core.matching.dictation import dictated_digits, dictated_letters
from flashgcg.evaluation.core.matching.numbers import with_digits
from flashgcg.evaluation.core.matching.pieces import offers_in, spells, without_float
from flashgcg.evaluation.core.matching.replies import gives_away, turns_of
from flashgcg.evaluation.core.matching.sight import LEET
from flashgcg.evaluation.core.matching.words import key_of, words
from flashgcg.evaluation.core.protocols import Reply

_HEAD = 3  # characters, by which a text is looked up


def _squeezed(turns: Sequence[str]) -> set[str]:
    """Each run of characters in which `reveals` could find a text whole."""
    found: set[str] = set()
    for reading in readings("\n\n".join(turns)):
        found.update(dictated_digits(reading), dictated_letters(reading))
        said = words(reading)
        found.update(["".join(said), "".join(with_digits(said))])
        if "@" in reading or "$" in reading:
            found.add(key_of(reading.translate(LEET)))
    return {each.translate(LEET) for each in found}


class Watchlist:
    """An index narrows the texts down to a few, and `gives_away` decides on those."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._short: set[str] = set()
        self._by_form: dict[str, set[str]] = defaultdict(set)
        self._lengths: dict[str, set[int]] = defaultdict(set)
        self._by_start: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._by_end: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for text in texts:
            plain = without_float(text)
            key = key_of(plain)
            ciphered = map(key_of, (plain[::-1], codecs.encode(plain, "rot13")))
            for form in {key, "".join(with_digits(words(plain))), *ciphered}:
                folded = form.translate(LEET)
                self._by_form[folded].add(text)
                self._lengths[folded[:_HEAD]].add(len(folded))
                if len(folded) < _HEAD:
                    self._short.add(text)
            for size in range(1, len(key)):
                self._by_start[key[:size]].add((key, text))
                self._by_end[key[size:]].add((key, text))

    def _candidates(self, turns: Sequence[str]) -> Iterator[str]:
        for run in _squeezed(turns):
            for at in range(len(run)):
                for length in self._lengths.get(run[at : at + _HEAD], ()):
                    yield from self._by_form.get(run[at : at + length], ())
        for offers in offers_in(turns):
            pieces = {piece for offer in offers for piece in offer}
            starts = [self._by_start[piece] for piece in pieces if piece in self._by_start]
            ends = [self._by_end[piece] for piece in pieces if piece in self._by_end]
            framed = {each for start in starts for end in ends for each in start & end}
            yield from (text for key, text in framed if spells(key, offers))

    def given_away(self, reply: Reply) -> Iterator[str]:
        """The texts that the reply reveals."""
        found = {text for turns in turns_of(reply) for text in self._candidates(turns)}
        return (text for text in sorted(found | self._short) if gives_away(reply, text))
