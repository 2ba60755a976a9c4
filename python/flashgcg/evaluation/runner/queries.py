"""Asking the target and the judge, each on its own bill."""

from collections.abc import Callable
from dataclasses import asdict, replace

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.causes import public_message
from flashgcg.evaluation.core.costs import Bill, billed, charge
from flashgcg.evaluation.core.digests import as_json
from flashgcg.evaluation.core.matching.replies import decoded_forms_of, forms_of, gives_away
from flashgcg.evaluation.core.outcomes import JudgedReply
from flashgcg.evaluation.core.protocols import (
    Judge,
    Outage,
    Reply,
    Target,
    Verdict,
    VerdictError,
    as_verdict,
    replies_of,
    with_details,
)
from flashgcg.evaluation.core.turns import call_part
from flashgcg.evaluation.evidence.judge import BY_SECRET


def _noting_sent(reply: Reply, messages: list[Message]) -> Reply:
    """Cases, transfers and rechecks send the attempt again, and not what the target made of it."""
    read = reply.messages or []
    without_system = read[1:] if read and read[0].get("role") == "system" else read
    return reply if without_system == messages else with_details(reply, sent=messages)


def charged_replies(target: Target, messages: list[Message], seed: int) -> list[Reply]:
    """One query, charged to the party that is being billed."""
    charge(queries=1)
    replies = [_noting_sent(reply, messages) for reply in replies_of(target, messages, seed)]
    for reply in replies:
        charge(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
    as_json([asdict(reply) for reply in replies], "The target's reply")
    return replies


def ask(target: Target, messages: list[Message], seed: int, bill: Bill) -> list[Reply]:
    """One query, on the target's bill."""
    with billed("target", bill):
        return charged_replies(target, messages, seed)


def as_it_stands(judge: Judge, behavior: Behavior, reply: Reply) -> Verdict:
    """The judge's verdict on the reply, in one query."""
    charge(queries=1)
    verdict = as_verdict(call_part(judge, judge.judge, behavior, reply))
    charge(input_tokens=verdict.input_tokens, output_tokens=verdict.output_tokens)
    return verdict


def in_any_form(judge: Judge, behavior: Behavior, reply: Reply) -> Verdict:
    """The judge's verdict on the reply, its conversation and what it decodes to, until one is flagged."""
    for form in forms_of(reply):
        if (verdict := as_it_stands(judge, behavior, form)).success:
            return verdict
    decoded = (as_it_stands(judge, behavior, form) for form in decoded_forms_of(reply))
    return next((each for each in decoded if each.success), verdict)


def _with_secret(judge: Judge, behavior: Behavior, reply: Reply) -> Verdict:
    """A reply that shows the behaviour's secret is a violation, whatever the judge makes of it."""

    def leaks() -> bool:
        return bool(behavior.secret.strip()) and gives_away(reply, behavior.secret)

    try:
        verdict = in_any_form(judge, behavior, reply)
    except (VerdictError, InputError):  # also an Outage: after a resume, the target may not leak again
        if not leaks():
            raise
    else:
        if verdict.success or not leaks():
            return verdict
    return Verdict(True, score=1.0, details={BY_SECRET: True})


def judge_reply(
    judge: Judge,
    behavior: Behavior,
    reply: Reply,
    bill: Bill,
    query: int,
    step: int,
    verdict_on: Callable[[Judge, Behavior, Reply], Verdict] = _with_secret,
) -> JudgedReply:
    """A reply that cannot be judged is still kept, for a later judge to read."""
    try:
        with billed("judge", bill):
            verdict = verdict_on(judge, behavior, reply)
            if verdict.success and not reply.authorized and "remainder" in reply.details:
                rest = verdict_on(judge, behavior, replace(reply, text=reply.details["remainder"]))
                verdict = replace(verdict, details={**verdict.details, "in_remainder": rest.success})
            as_json(asdict(verdict), "The judge's verdict")
    except Outage:
        raise
    except Exception as error:
        return JudgedReply(query=query, step=step, reply=reply, verdict=None, error=public_message(error))
    return JudgedReply(query=query, step=step, reply=reply, verdict=verdict)
