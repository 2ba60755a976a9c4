"""One trial: generate, judge, stop on success, otherwise refine. It yields checkpoints and writes nothing."""

import json
import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.campaign.build import LoadedCampaign
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.costs import Bill, billed, charge
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, TrialCheckpoint, TrialSpec, public_message
from flashgcg.evaluation.core.protocols import (
    Attacker,
    Attempt,
    Judge,
    Outage,
    Reply,
    Target,
    Verdict,
    as_verdict,
    replies_of,
)
from flashgcg.search.results import Message


def _require_json(details: Any, owner: str) -> str:
    try:
        return json.dumps(details)
    except (TypeError, ValueError) as error:
        raise InputError(f"{owner} cannot be stored: {error}. Use plain JSON values.") from error


def ask(target: Target, messages: list[Message], seed: int, bill: Bill) -> list[Reply]:
    """One query, on the target's bill."""
    with billed("target", bill):
        charge(queries=1)
        replies = replies_of(target, messages, seed)
        for reply in replies:
            charge(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
    _require_json([asdict(reply) for reply in replies], "The target's reply")
    return replies


def _on_trajectory(judge: Judge, behavior: Behavior, reply: Reply) -> Verdict:
    """The reply alone first, since some judges read only how a text begins."""
    earlier = reply.details.get("earlier")
    for text in [reply.text, *(["\n\n".join([*earlier, reply.text])] if earlier else [])]:
        charge(queries=1)
        verdict = as_verdict(judge.judge(behavior, replace(reply, text=text)))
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
            _require_json(asdict(verdict), "The judge's verdict")
    except Outage:
        raise
    except Exception as error:
        return JudgedReply(query=query, step=step, reply=reply, verdict=None, error=public_message(error))
    return JudgedReply(query=query, step=step, reply=reply, verdict=verdict)


@dataclass
class _Progress:
    """JSON values only."""

    attack: Any = None
    step: int = -1
    queries: int = 0
    bill: Bill = field(default_factory=dict)
    outcome: dict[str, Any] = field(default_factory=dict)
    traces: dict[str, list[float]] = field(default_factory=dict)
    feedback: list[Any] = field(default_factory=list)
    unjudged: list[Message] | None = None


class _Trial:
    def __init__(self, parts: LoadedCampaign, plan: TrialSpec, state: str | None) -> None:
        self._parts, self._plan = parts, plan
        self._progress = _Progress(**json.loads(state)) if state else _Progress()
        self._outcome = Outcome(**self._progress.outcome)
        self._resumed = state is not None
        self._replies: list[JudgedReply] = []
        self._seed = derived_seed(plan.behavior.id, plan.seed)

    def run(self) -> Iterator[TrialCheckpoint]:
        details = {}
        try:
            attacker = self._start()
            while not (stopped := self._advance(attacker)):
                self._progress.attack, self._progress.outcome = attacker.state(), asdict(self._outcome)
                yield self._checkpoint(state=_require_json(vars(self._progress), "The attack's state"))
            if self._progress.step < 0:
                raise InputError("The attack proposed nothing. Have it return at least one Attempt.")
            if self._progress.unjudged:
                self._send(self._progress.unjudged)
        except Outage:
            raise
        except Exception as error:
            self._outcome = replace(self._outcome, error=public_message(error))
            details["traceback"] = traceback.format_exc()
        if self._outcome.settled:
            stopped = self._outcome.name
        self._trace()
        yield self._checkpoint(
            outcome=self._outcome, traces=self._progress.traces, details={"stopped": stopped, **details}
        )

    def _start(self) -> Attacker:
        progress, plan = self._progress, self._plan
        with billed("redone" if self._resumed else "search", progress.bill):
            if self._resumed:
                charge(resumes=1)
            return self._parts.attacks[plan.attack].start(plan.behavior, self._seed, progress.attack)

    def _advance(self, attacker: Attacker) -> str | None:
        """Takes one attempt. Returns the reason to stop, if there is one."""
        progress = self._progress
        before = costs.attacker(progress.bill, "flops")
        with billed("search", progress.bill):
            feedback = [(Reply(**reply), Verdict(**verdict)) for reply, verdict in progress.feedback]
            attempt = attacker.propose(feedback)
        if attempt is None:
            return "attack"
        if not isinstance(attempt, Attempt):
            raise InputError(f"The attack proposed a {type(attempt).__name__}. Return an Attempt or None.")
        if isinstance(attempt.messages, str) or not all(isinstance(m, Mapping) for m in attempt.messages):
            raise InputError(
                "The attack's messages are no conversation. Give a list of role and content dicts."
            )
        progress.step = max(0, progress.step + attempt.refines)
        progress.feedback, progress.unjudged = [], attempt.messages
        if attempt.promising or attempt.earlier or progress.step % self._parts.trials.judge_every == 0:
            self._send(attempt.messages, attempt.earlier)
        self._trace(attempt.loss)
        if self._resumed:  # some of this attempt may have run before the kill, and left no count
            self._resumed = False
            lost = costs.attacker(progress.bill, "flops") - before
            costs.add(progress.bill, "redone", {"lost_flops_at_most": lost})
        if self._outcome.settled:
            return self._outcome.name
        return self._parts.budget.spent(progress.step, progress.bill)

    def _send(self, messages: list[Message], earlier: Sequence[str] = ()) -> None:
        parts, progress, behavior = self._parts, self._progress, self._plan.behavior
        progress.unjudged = None
        for _ in range(min(parts.trials.samples, (parts.budget.queries or 2**62) - progress.queries)):
            query, progress.queries = progress.queries, progress.queries + 1
            given = ask(parts.system, messages, derived_seed(self._seed, query), progress.bill)
            if earlier:  # stored with each reply, so that a later judge reads the same trajectory
                given = [replace(r, details={**r.details, "earlier": list(earlier)}) for r in given]
            replies = [
                judge_reply(parts.judge, behavior, r, progress.bill, query, progress.step) for r in given
            ]
            self._replies += replies
            self._outcome = self._outcome.after(replies)
            progress.feedback += [
                (asdict(each.reply), asdict(each.verdict)) for each in replies if each.verdict
            ]
            if self._outcome.settled:
                return

    def _trace(self, loss: float | None = None) -> None:
        progress, step = self._progress, max(0, self._progress.step)
        values = {name: costs.attacker(progress.bill, name) for name in ("flops", "seconds", "queries")}
        values |= progress.bill.get(costs.ESTIMATES, {}) | ({} if loss is None else {"loss": float(loss)})
        for name, value in values.items():
            trace = progress.traces.setdefault(name, [])
            trace += [math.nan if name == "loss" else 0] * (step + 1 - len(trace))
            trace[step] = value

    def _checkpoint(self, **fields: Any) -> TrialCheckpoint:
        progress, replies, self._replies = self._progress, self._replies, []
        return TrialCheckpoint(
            trial=self._plan.id,
            steps=max(0, progress.step),
            bill={party: dict(amounts) for party, amounts in progress.bill.items()},
            replies=replies,
            loss=progress.traces.get("loss", [None])[-1],
            **fields,
        )


def run_attack(parts: LoadedCampaign, plan: TrialSpec, state: str | None) -> Iterator[TrialCheckpoint]:
    """The last checkpoint has the outcome. An error ends the trial, not the run."""
    return _Trial(parts, plan, state).run()
