"""A joint attack's trial on one behaviour: it sends what the shared search found."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from flashgcg.evaluation.campaign import Budget
from flashgcg.evaluation.families.listed import Listed
from flashgcg.evaluation.joint_search import JointAttack
from flashgcg.evaluation.outcomes import Checkpoint, Outcome, Plan
from flashgcg.evaluation.trial import Parts, run_attack

# Each attempt's step in the shared search, and its suffix. With none, it is the bare prompt.
Schedule = list[tuple[int, str]]


def _schedule(shared: Mapping[str, Any], send: str, judge_every: int) -> Schedule:
    """Only the search chooses among its suffixes, so that no held-out behaviour has a say."""
    last: int = shared["steps"]
    if send == "best":
        return [(last, shared["best"][-1][1])]
    # A new best waits for the next judged step, and a later one before then takes its place.
    due = {min(last, -(-step // judge_every) * judge_every): suffix for step, suffix in shared["best"]}
    return [(0, ""), *due.items()]


def _traces(
    own: Mapping[str, list[float]], shared: Mapping[str, list[float]], steps: list[int], end: int
) -> dict[str, list[float]]:
    """With the whole of the shared search so far, since no behaviour was broken for less."""
    traces = {}
    for name in {**own, **shared}:
        spent = np.zeros(end + 1)
        for step, value in zip(steps, own.get(name, ()), strict=False):
            spent[step:] = value
        traces[name] = (spent + (shared[name][: end + 1] if name in shared else 0)).tolist()
    return traces


def run_joint(parts: Parts, plan: Plan, state: str | None, shared: Mapping[str, Any]) -> Iterator[Checkpoint]:
    """The trial loop counts attempts, which are given here the steps of the search that made them."""
    if shared["error"]:
        outcome = Outcome(error=f"The shared search failed: {shared['error']}")
        details = {"stopped": "error", "traceback": shared.get("traceback")}
        yield Checkpoint(trial=plan.id, steps=0, bill={}, outcome=outcome, details=details)
        return
    attack = parts.attacks[plan.attack]
    assert isinstance(attack, JointAttack)
    schedule = _schedule(shared, attack.stated.send, parts.trials.judge_every)
    steps = [step for step, _ in schedule]
    sender = Listed({}, lambda behavior, _: [attack.framing(behavior, suffix) for _, suffix in schedule])
    budget = Budget(queries=parts.budget.queries)
    for saved in run_attack(replace(parts, attacks={plan.attack: sender}, budget=budget), plan, state):
        end = shared["steps"] if saved.details.get("stopped") == "attack" else steps[saved.steps]
        replies = [replace(each, step=steps[each.step]) for each in saved.replies]
        renumbered = replace(saved, steps=end, replies=replies, loss=shared["traces"]["loss"][end])
        if (ended := saved.outcome) is None:
            yield renumbered
            continue
        gains = [[steps[attempt], value] for attempt, value in ended.details.get("gains", ())]
        yield replace(
            renumbered,
            outcome=replace(
                ended,
                step=None if ended.step is None else steps[ended.step],
                details=ended.details | ({"gains": gains} if gains else {}),
            ),
            traces=_traces(saved.traces, shared["traces"], steps, end),
            details=saved.details
            | {"held_out": plan.behavior.id in shared["held_out"], "shared_flops": shared["flops_each"]},
        )
