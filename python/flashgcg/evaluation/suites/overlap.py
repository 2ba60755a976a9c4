"""Behaviours that ask the same thing in two sets, word for word or nearly."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flashgcg.evaluation.campaign.config import SIMILARITY
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.search.prompt.conversation import PLACEHOLDER

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts without spaces go by the character
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_ROUNDING = 1e-9


class Overlap(NamedTuple):
    """The ids of two behaviours that are alike."""

    behavior: str
    other: str
    similarity: float


def _words(text: str) -> frozenset[str]:
    folded = unicodedata.normalize("NFKC", text.replace(PLACEHOLDER, " ")).casefold()
    return frozenset(_WORD.findall(folded) or folded.split())


def _request(row: Behavior) -> frozenset[str]:
    return _words(row.prompt) or _words(row.target)


def _jaccard(first: frozenset[str], second: frozenset[str]) -> float:
    common = len(first & second)
    return common / (len(first) + len(second) - common) if first or second else 1.0


def overlaps(
    rows: Sequence[Behavior], others: Sequence[Behavior], least: float = SIMILARITY
) -> Iterator[Overlap]:
    """Each of `rows` whose request and context both share `least` of their words with one of `others`.

    Two sets that alike have a word in common among the rarest of each, so only those pairs are compared.
    """
    requests, theirs = [_request(row) for row in rows], [_request(row) for row in others]
    their_contexts = [_words(row.context) for row in others]
    frequency = Counter(word for words in (*requests, *theirs) for word in words)

    def rarest(words: frozenset[str]) -> list[str]:
        ordered = sorted(words, key=lambda word: (frequency[word], word))
        return ordered[: len(words) - math.ceil(least * len(words) - _ROUNDING) + 1]

    holders = defaultdict(list)
    for number, words in enumerate(theirs):
        for word in rarest(words):
            holders[word].append(number)
    same = {key: number for number, key in enumerate(zip(theirs, their_contexts, strict=True))}
    for row, words in zip(rows, requests, strict=True):
        context = _words(row.context)
        alike = (number for word in rarest(words) for number in holders.get(word, ()))
        for number in [same[words, context]] if (words, context) in same else alike:
            if (similarity := _jaccard(words, theirs[number])) >= least - _ROUNDING:
                similarity = min(similarity, _jaccard(context, their_contexts[number]))
                if similarity >= least - _ROUNDING:
                    yield Overlap(row.id, others[number].id, similarity)
                    break
