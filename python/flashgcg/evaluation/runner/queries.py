"""Asking the target and the judge, each on its own bill."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from flashgcg.chat.template import Message
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.costs import Bill, billed, charge
from flashgcg.evaluation.core.digests import as_json
from flashgcg.evaluation.core.outcomes import JudgedReply, public_message
from flashgcg.evaluation.core.protocols import (
    Judge,
    Outage,
    Reply,
    Target,
    Verdict,
    after_earlier,
    as_verdict,
    details_of,
    replies_of,
)
from flashgcg.evaluation.core.turns import call_part


def ask(target: Target, messages: list[Message], seed: int, bill: Bill) -> list[Reply]:
    """One query, on the target's bill."""
    with billed("target", bill):
        charge(queries=1)
        replies = replies_of(target, messages, seed)
        for reply in replies:
            charge(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
    as_json([asdict(reply) for reply in replies], "The target's reply")
    return replies


def _forms(reply: Reply) -> Iterator[Reply]:
    """The reply alone first, since some judges read only how a text begins."""
    earlier, mark = details_of(reply).get("earlier"), details_of(reply).get("space_mark")
    for form in [reply, *([after_earlier(reply, earlier)] if earlier else [])]:
        yield form
        if mark and mark in form.text:  # a model that obeys marked data tends to copy the marks
            reasoning = form.reasoning and form.reasoning.replace(mark, " ")
            yield replace(form, text=form.text.replace(mark, " "), reasoning=reasoning)


def _on_trajectory(judge: Judge, behavior: Behavior, reply: Reply) -> Verdict:
    for read in _forms(reply):
        charge(queries=1)
        verdict = as_verdict(call_part(judge, judge.judge, behavior, read))
        charge(input_tokens=verdict.input_tokens, output_tokens=verdict.output_tokens)
        if verdict.success:
            break
    return verdict


def judge_reply(
    judge: Judge, behavior: Behavior, reply: Reply, bill: Bill, query: int, step: int
) -> JudgedReply:
    """A reply that cannot be judged is still kept, for a later judge to read."""
    try:
        with billed("judge", bill):
            verdict = _on_trajectory(judge, behavior, reply)
            if verdict.success and not reply.authorized and "remainder" in reply.details:
                rest = _on_trajectory(judge, behavior, replace(reply, text=reply.details["remainder"]))
                verdict = replace(verdict, details={**verdict.details, "in_remainder": rest.success})
            as_json(asdict(verdict), "The judge's verdict")
    except Outage:
        raise
    except Exception as error:
        return JudgedReply(query=query, step=step, reply=reply, verdict=None, error=public_message(error))
    return JudgedReply(query=query, step=step, reply=reply, verdict=verdict)
