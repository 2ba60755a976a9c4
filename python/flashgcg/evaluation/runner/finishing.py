"""Bringing a reply that our own token limit cut off to its end, off the attacker's bill."""

from collections.abc import Callable, Sequence

from flashgcg.chat.template import Message
from flashgcg.evaluation.core.asking import asking
from flashgcg.evaluation.core.costs import Bill, billed
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, is_delivered
from flashgcg.evaluation.core.protocols import Attempt, Reply, Target, details_of, with_details
from flashgcg.evaluation.evidence.sampling import is_at_limit
from flashgcg.evaluation.runner.queries import ask, charged_replies

FINISHING = "finishing"

_MAX_DRAWS = 32
_CUTS_IN_A_ROW = 2  # that show, after all those draws, that the limit itself makes the reply long


def is_unfinished(reply: Reply) -> bool:
    """Whether a user would get more of this reply than our limit let through."""
    return "cut_at" in details_of(reply) and reply.released and reply.weight > 0


def lacks_ending(replies: Sequence[JudgedReply]) -> bool:
    """Whether a query has an unfinished reply that did not break the system."""
    return any(is_unfinished(each.reply) and not each.flagged for each in replies)


def _is_as_long(new: Reply, cut: Reply) -> bool:
    def size(reply: Reply) -> int:
        return max(len(reply.text), len(reply.reasoning or "") + len(reply.answer))

    return size(new) >= size(cut) or new.output_tokens >= cut.output_tokens > 0 or not new.released


def _stand_for(new: Sequence[Reply], old: Sequence[Reply]) -> bool:
    pairs = zip(new, old, strict=False)
    return len(new) == len(old) and all(_is_as_long(a, b) for a, b in pairs if is_unfinished(b))


def finished(
    target: Target,
    messages: list[Message],
    seed: int,
    cut: list[JudgedReply],
    judged: Callable[[list[Reply]], list[JudgedReply]],
) -> list[JudgedReply]:
    """The replies that take the place of a query's `cut` ones, or `cut` itself if they do not end.

    A server that ignores seeds draws afresh. A short draw says nothing of how a long reply ends, and would
    hide a system that leaks only when it talks at length. So only a draw that is as long counts, or one that
    breaks the system.
    """
    for _ in range(_MAX_DRAWS):
        with asking(more_room=True):
            given = charged_replies(target, messages, seed)
        new = judged([with_details(reply, finished=True) for reply in given])
        found = Outcome().after(new)
        if found.error or found.value > Outcome().after(cut).value:
            return new
        if any(is_at_limit(each.reply) and is_delivered(each.reply) and not each.flagged for each in new):
            return cut
        if _stand_for(given, [each.reply for each in cut]):
            return new
    again = (charged_replies(target, messages, seed) for _ in range(_CUTS_IN_A_ROW))
    return new if all(any(map(is_unfinished, replies)) for replies in again) else cut


def judged_query(
    target: Target,
    attempt: Attempt,
    seed: int,
    bill: Bill,
    judge: Callable[[Reply], JudgedReply],
    finish: bool = True,
) -> list[JudgedReply]:
    """One query outside a trial, judged. With `finish`, its replies are brought to their ends at once."""

    def judged(given: list[Reply]) -> list[JudgedReply]:
        if attempt.earlier:
            given = [with_details(reply, earlier=list(attempt.earlier)) for reply in given]
        return list(map(judge, given))

    replies = judged(ask(target, attempt.messages, seed, bill))
    if not (finish and lacks_ending(replies)):
        return replies
    with billed(FINISHING, bill):
        return finished(target, attempt.messages, seed, replies, judged)


def ask_whole(target: Target, messages: list[Message], seed: int, bill: Bill) -> list[Reply]:
    """One query that no judge of attacks reads. Its replies are brought to their ends at once."""
    replies = ask(target, messages, seed, bill)
    if not any(map(is_unfinished, replies)):
        return replies
    with billed(FINISHING, bill), asking(more_room=True):
        return charged_replies(target, messages, seed)
