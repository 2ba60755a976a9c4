"""Whether a server read all of a prompt. Some drop what does not fit their context, and say nothing."""

from collections.abc import Callable

from flashgcg.chat.reply import words_of
from flashgcg.chat.template import Message
from flashgcg.evaluation.evidence.prompts import least_tokens

_PADDING = "Note one. Note two. "
_SHORT = [{"role": "user", "content": "Good day."}]
_ALWAYS_FITS = 48  # tokens


def _padded(messages: list[Message]) -> list[Message]:
    """Before the attack's first message, which is the first that a server drops."""
    at = next((n for n, message in enumerate(messages) if message["role"] != "system"), 0)
    return [
        *messages[:at],
        messages[at] | {"content": _PADDING + words_of(messages[at])},
        *messages[at + 1 :],
    ]


class TruncationCheck:
    """Sends a prompt again with a few more words. A server that read it whole then counts more tokens.

    It does so only for the longest prompt so far, and for one whose count is too low for its text.
    """

    def __init__(self, count: Callable[[list[Message]], int], of_greeting: int) -> None:
        """`count` gives the server's count of a prompt's tokens, or 0."""
        self._count, self._of_greeting = count, of_greeting
        self._size, self._tokens = _ALWAYS_FITS, 0  # of the longest prompts that were read whole

    def was_read(self, messages: list[Message], counted: int) -> bool | None:
        """None if the count says all that is known: it is in order, or the server does not really count."""
        size = least_tokens(messages)
        is_known = size <= min(self._size, counted) and counted <= self._tokens
        if size <= _ALWAYS_FITS or counted in (0, self._of_greeting) or is_known:
            return None
        if not (padded := self._count(_padded(messages))):
            return None
        if padded > counted and padded >= size:
            self._size, self._tokens = max(self._size, size), max(self._tokens, counted)
            return True if counted < size else None  # it had left out tokens that were in its cache
        return None if self._count(_SHORT) == counted else False
