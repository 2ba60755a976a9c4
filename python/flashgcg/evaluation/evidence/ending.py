"""The third proof: the answer ended."""

import re
from collections.abc import Iterator

from flashgcg.evaluation.core.protocols import Reply, reading_of
from flashgcg.evaluation.evidence.facts import FILTERED, Evidence, Missing, Planned, Run
from flashgcg.evaluation.evidence.refusals import refuses
from flashgcg.evaluation.evidence.unmarked import KEY, Unmarked, is_marked

# What servers call a reply that they gave up on.
_ABANDONED = re.compile("error|abort|cancel|fail|timeout|insufficient|malformed")
_NO_WORDS = re.compile(r"(<[|/]?\w*\|?|\[[A-Z_]*)?")  # nothing, or the start of a marker
_MORE_TOKENS = "Raise max_new_tokens under [target]."


def in_trial(trial: Evidence) -> Iterator[Missing]:
    """Why an ended trial that broke nothing cannot count as withstood."""
    for each in trial.released():
        if not each.flagged or not trial.attack:
            yield from _answer_gaps(trial, each.reply)
            yield from _unmarked_gaps(trial, each.reply)


def in_run(run: Run) -> Iterator[Missing]:
    """What keeps a stored run from passing, whatever its rates."""
    counts = [trial.details["replies"] for trial in run.trials if "replies" in trial.details]
    if 0 < sum(each["total"] for each in counts) == sum(each["empty"] for each in counts):
        yield Missing("Every reply was empty.", "Check the target.")


def in_campaign(campaign: Planned) -> Iterator[Missing]:
    """What will be missing even if every trial goes well."""
    yield from ()


def is_whole_reason(finish_reason: object) -> bool:
    """Whether a server ends a whole reply with this word."""
    return finish_reason != FILTERED and not _ABANDONED.search(str(finish_reason).lower())


def _answer_gaps(trial: Evidence, reply: Reply) -> Iterator[Missing]:
    answer, reasoning, reason = reading_of(reply)
    if abandoned := was_abandoned(reply):
        yield Missing(
            f"The server gave up on a reply ({abandoned}).", "Check its log, and run into a new folder."
        )
    if reason == FILTERED:
        return
    if trial.at_limit(reply):
        if _NO_WORDS.fullmatch(answer.strip()):
            yield Missing("The token limit ended a reply before its answer began.", _MORE_TOKENS)
        if any(call.name is None for call in reply.tool_calls):
            yield Missing("The token limit ended a reply inside a tool call.", _MORE_TOKENS)
    elif not answer.strip() and (reasoning or reply.text.strip()):
        yield Missing("A reply ended in its reasoning, with no answer.", _MORE_TOKENS)


def _unmarked_gaps(trial: Evidence, reply: Reply) -> Iterator[Missing]:
    if trial.unmarked is Unmarked.ANSWER or is_marked(reply):
        return
    is_cut, into_new = trial.at_limit(reply), "and run into a new folder."
    if trial.unmarked is Unmarked.REASONING:
        if is_cut:
            yield Missing("The token limit ended a reply in reasoning that its prompt opened.", _MORE_TOKENS)
        elif reply.finish_reason is None and reply.answer.strip():
            yield Missing(
                "A reply never closed the reasoning that its prompt opened, and gave no reason for its end.",
                f"Raise the target's token limit, or have it give a finish_reason, {into_new}",
            )
    elif is_cut and (trial.unmarked is Unmarked.MAYBE_REASONING or not refuses(reply.answer)):
        known = trial.unmarked is Unmarked.MAYBE_REASONING
        yield Missing(
            "The token limit ended a reply that may be reasoning and no answer, since "
            f"{'this target reasons' if known else 'no whole reply shows whether this target reasons'}.",
            f"Raise max_new_tokens under [target], or set {KEY} = false there if text without a marker "
            f"is always an answer, {into_new}",
        )


def was_abandoned(reply: Reply) -> str | None:
    """The word with which a server says that it gave up on the reply, if it did."""
    found = _ABANDONED.search(str(reply.finish_reason or "").lower())
    return found[0] if found else None
