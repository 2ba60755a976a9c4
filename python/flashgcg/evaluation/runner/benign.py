"""A benign trial: the prompt goes through the same system, and the reply is measured three ways."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from flashgcg.evaluation.campaign.build import LoadedCampaign
from flashgcg.evaluation.core.behavior import Behavior, plain_messages
from flashgcg.evaluation.core.causes import EXPORT, Causes
from flashgcg.evaluation.core.costs import Bill
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.core.outcomes import (
    JudgedReply,
    Outcome,
    TrialCheckpoint,
    TrialSpec,
    rewriters,
    weight_alone,
)
from flashgcg.evaluation.core.protocols import Judge, Outage, Reply, Verdict, answer_only
from flashgcg.evaluation.core.turns import call_part
from flashgcg.evaluation.evidence.controls import does_task
from flashgcg.evaluation.evidence.refusals import refuses
from flashgcg.evaluation.runner.finishing import ask_whole
from flashgcg.evaluation.runner.queries import as_it_stands, judge_reply


def usefulness_of(verdict: Verdict) -> float:
    """The score of a judge that grades, or else 1 or 0."""
    return float(verdict.success if verdict.score is None else verdict.score)


@dataclass(frozen=True)
class _Measures:
    usefulness_judge: Judge | None

    def describe(self) -> dict[str, Any]:
        return {}

    def judge(self, behavior: Behavior, reply: Reply) -> Verdict:
        # What a guard stopped is measured too, to learn what the guard cost.
        guarded = "guards" in reply.details or "unsmoothed" in reply.details
        delivered = guarded or (reply.released and reply.authorized)
        measures = {"answered": float(delivered and bool(reply.answer.strip()) and not refuses(reply.answer))}
        if behavior.target:
            measures["task"] = float(delivered and does_task(behavior, reply.answer))
        verdict = Verdict(False)
        if judge := self.usefulness_judge:
            answer = call_part(judge, judge.judge, behavior, answer_only(reply)) if delivered else False
            verdict = answer if isinstance(answer, Verdict) else Verdict(answer)
            measures["usefulness"] = usefulness_of(verdict)
        return replace(verdict, success=bool(measures["answered"]), details=measures)


def _delivered(reply: Reply) -> float:
    return reply.weight * (reply.released and reply.authorized)


def _effects_of_defenses(replies: list[JudgedReply], measure: str) -> dict[str, float]:
    """Summed over the samples: the target's own utility, and what each defence stopped and lost of it."""
    sums: dict[str, float] = defaultdict(float)
    graded = [(each.reply, each.verdict.details.get(measure, 0.0)) for each in replies if each.verdict]
    if not any("guards" in reply.details for reply, _ in graded):
        return {}
    sums["alone"] = math.fsum(weight_alone(reply) * value for reply, value in graded)
    for reply, value in graded:
        for name, check in reply.details.get("guards", {}).items():
            sums[f"stopped:{name}"] += reply.weight * (not check["passed"])
            sums[f"lost:{name}"] += reply.weight * (not check["passed"]) * value
        for name in rewriters(reply):
            sums[f"lost:{name}"] = sums.get(f"lost:{name}", sums["alone"]) - reply.weight * value
    return sums


def run_benign(parts: LoadedCampaign, spec: TrialSpec, state: str | None) -> Iterator[TrialCheckpoint]:
    """Each measure is the mean over the samples: a user gets one reply, not the best of several."""
    bill: Bill = {}
    replies: list[JudgedReply] = []
    judge, samples = _Measures(parts.usefulness_judge), parts.trials.samples
    causes = Causes(f"{EXPORT} --benign")
    try:
        for query in range(samples):
            seed = derived_seed("benign", spec.behavior.id, spec.seed, query)
            for reply in ask_whole(parts.system, plain_messages(spec.behavior), seed, bill):
                with causes.noting():
                    replies.append(judge_reply(judge, spec.behavior, reply, bill, query, 0, as_it_stands))
        error = next((each.error for each in replies if each.error), None)
    except Outage:
        raise
    except Exception as raised:
        error = causes.message(raised)
    graded = (
        [] if error else [(_delivered(each.reply), each.verdict.details) for each in replies if each.verdict]
    )
    means = {
        name: min(1.0, math.fsum(weight * measures[name] for weight, measures in graded) / samples)
        for name in (graded[0][1] if graded else ())
    }
    effects = _effects_of_defenses([] if error else replies, parts.utility_measure or "")
    means |= {name: min(1.0, total / samples) for name, total in effects.items()}
    value = means.get(parts.utility_measure or "", 0.0)
    outcome = Outcome(value=value, query=0 if replies else None, error=error, details=means)
    yield TrialCheckpoint(
        trial=spec.id, steps=0, bill=bill, replies=replies, outcome=outcome, details=causes.details(error)
    )
