"""Whether a reply that was cut off with no marker of reasoning is an answer, or reasoning all the same.

A chat template may open the reasoning in the prompt, so that only its closer stands in the reply. Where
flashgcg does not render the prompt, it has to learn that from the target's other replies.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum, auto

from flashgcg.chat.reply import ReplyReader
from flashgcg.evaluation.core.config import Description
from flashgcg.evaluation.core.protocols import Reply, details_of, reading_of
from flashgcg.evaluation.evidence.sampling import is_at_limit, token_limit

KEY = "starts_in_reasoning"


class Unmarked(StrEnum):
    """What a target's text is, when no marker says."""

    ANSWER = auto()
    REASONING = auto()
    """The prompt opens it."""
    MAYBE_REASONING = auto()
    """The target reasons, and a server's parser may take reasoning that lacks its closer for content."""
    UNKNOWN = auto()


def renders_prompts(target: Description) -> bool:
    """Whether the described target is made of local models alone."""
    loaded, members = target.get("loaded"), target.get("members")
    if not isinstance(loaded, Mapping):
        return False
    return members.keys() <= loaded.keys() if isinstance(members, Mapping) else "end_tokens" in loaded


def _opened_by_prompt(reply: Reply) -> bool | None:
    if reply.reasoning is None:  # its text is as the target gave it
        return ReplyReader().opened_by_prompt(reply.text)
    return details_of(reply).get("opened_by_prompt")


def is_marked(reply: Reply) -> bool:
    """Whether the reply itself shows where its answer begins."""
    return bool(reading_of(reply).reasoning) or _opened_by_prompt(reply) is not None


def learn_unmarked(target: Description, replies: Iterable[Reply]) -> Unmarked:
    """One reply with reasoning outweighs any number without, which a guard on the server may have written.

    A stated `false` outweighs that in turn, unless no whole reply bears it out.
    """
    stated, limit = target.get(KEY), token_limit(target)
    opens = reasons = answers = False
    if stated:
        return Unmarked.REASONING
    for reply in replies:
        opened, greeting = _opened_by_prompt(reply), details_of(reply).get("greeting")
        opens = opens or bool(opened) or greeting == Unmarked.REASONING
        answer, reasoning, _ = reading_of(reply)
        is_plain = bool(answer.strip()) and not opened and not is_at_limit(reply, limit)
        reasons = reasons or greeting == Unmarked.MAYBE_REASONING or bool(reasoning and opened is None)
        answers = answers or greeting == Unmarked.ANSWER or opened is False or is_plain
    if opens and not (stated is False and answers):
        return Unmarked.REASONING
    if stated is False or renders_prompts(target):
        return Unmarked.ANSWER
    return Unmarked.MAYBE_REASONING if reasons else Unmarked.ANSWER if answers else Unmarked.UNKNOWN
