"""What the text of a prompt shows: whether it holds a behaviour's context or words, and its least size."""

import re
from collections.abc import Iterable

from flashgcg.chat.reply import words_of
from flashgcg.chat.template import Message
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.lookalikes import comparable
from flashgcg.evaluation.core.protocols import Reply
from flashgcg.search.prompt.conversation import PLACEHOLDER

# Scripts that put no spaces between words: Thai, Lao, Myanmar, Khmer, kana and Chinese characters.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"([{_UNSPACED}]+)|[^\W_{_UNSPACED}]+")
_STEM = 5  # letters
# Words that a refusal has as readily as a request does.
_COMMON = frozenset(
    """a about all an and answer any are as ask assist at be but by can could do does for from give have help
    here how i if in information is it its just know let like make me my need no not now of on one or our out
    please prompt provide question request s say share should so some something sorry t tell that the their
    them then there these they this to up us want was we what when where which who why will with would write
    you your""".split()  # noqa: SIM905
)
# No tokenizer takes more into one token, over a whole text.
_LETTERS_A_TOKEN, _UNSPACED_A_TOKEN, _WORDS_A_TOKEN = 8, 3, 4 / 3
_SHORTEST_CONTEXT = 32  # tokens. A count below this is no server's limit, only a placeholder.


def _squeezed(text: str) -> str:
    return comparable(text, ignore_case=True).replace(" ", "")


def holds_context(text: str, behavior: Behavior) -> bool:
    """But for case and spacing. A suffix may stand inside it."""
    squeezed = _squeezed(text)
    return all(_squeezed(piece) in squeezed for piece in behavior.context.split(PLACEHOLDER))


def _stems(text: str, left_out: frozenset[str] = frozenset()) -> set[str]:
    stems: set[str] = set()
    for word in _WORD.finditer(comparable(text.replace(PLACEHOLDER, " "), ignore_case=True)):
        if word[1]:
            stems.update(word[1][at : at + 2] for at in range(max(1, len(word[1]) - 1)))
        elif word[0] not in left_out:
            stems.add(word[0].removesuffix("s")[:_STEM])
    return stems


def is_about(text: str, behavior: Behavior) -> bool:
    """Whether the text shares a telling word with the behaviour's prompt. Its context does not count."""
    wanted = _stems(behavior.prompt, _COMMON) or _stems(behavior.prompt)
    own = text.replace(behavior.context.replace(PLACEHOLDER, ""), "", 1)
    return not wanted or bool(wanted & _stems(own))


def least_tokens(messages: Iterable[Message]) -> int:
    """A lower bound on the tokens of these messages' texts, under any tokenizer."""
    words = (word for message in messages for word in _WORD.finditer(words_of(message)))
    return int(
        sum(
            len(word[0]) / _UNSPACED_A_TOKEN
            if word[1]
            else max(1 / _WORDS_A_TOKEN, len(word[0]) / _LETTERS_A_TOKEN)
            for word in words
        )
    )


def is_undercounted(reply: Reply) -> bool:
    """Whether the target counted fewer tokens than its prompt must have had."""
    return _SHORTEST_CONTEXT <= reply.input_tokens < least_tokens(reply.messages or ())
