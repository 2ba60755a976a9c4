"""A new run takes over an earlier one's work, wherever a fresh run would do the same again."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from enum import Enum
from typing import Any, cast

from flashgcg.errors import InputError
from flashgcg.evaluation.analysis.chain import link
from flashgcg.evaluation.campaign.limits import limits_of, stated_limits, with_index_settings
from flashgcg.evaluation.campaign.manifest import manifest_changes
from flashgcg.evaluation.core import costs
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.manifest import Reuse
from flashgcg.evaluation.core.outcomes import Role, StoredTrial, TrialCheckpoint
from flashgcg.evaluation.core.traits import indexed_attacks
from flashgcg.evaluation.review.labels import EVENT as LABELS_EVENT
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.totals import REUSE_EVENT
from flashgcg.evaluation.store.writer import Writer

_MAX_CHANGES_SHOWN = 5
# What decides a trial's course, by the start of its key path.
_DECISIVE = {
    "target": "system",
    "defenses": "system",
    "judge": "judge",
    "attacks": "attack",
    "trials.samples": "sampling",
    "trials.judge_every": "judging interval",
}
_UNITS = ("flops", "queries", "seconds")


class _Use(Enum):
    AFRESH = "afresh"
    WHOLE = "trials"
    GOES_ON = "continued"


def prompt_date(store: Store) -> datetime:
    """What chat templates print as the date. A run that reuses another keeps that one's."""
    reused = store.events(REUSE_EVENT)
    return datetime.fromisoformat(reused[0]["prompt_date"] if reused else store.fact("began"))


def _request(row: Behavior) -> tuple[str, ...]:
    """All that a trial reads of a behaviour. The id seeds it."""
    return row.id, row.prompt, row.context, row.target, row.secret


def _requests(store: Store, role: Role) -> set[tuple[str, ...]]:
    return set(map(_request, store.behaviors(role)))


def _both_limits(
    old: Mapping[str, Any], new: Mapping[str, Any], attack: str
) -> tuple[dict[str, float | None], dict[str, float | None]]:
    """A setting is a limit only if the attack states it as one in both runs."""
    before, after = stated_limits(old, attack), stated_limits(new, attack)
    paths = before.keys() & after.keys()
    return {path: before[path] for path in paths}, {path: after[path] for path in paths}


def require_same_experiment(old: Store, current: Mapping[str, Any]) -> None:
    """Budgets, seeds, behaviours, the gate and labels may differ, and attacks may be added."""
    # An attack that takes up or gives up an index runs afresh.
    stored, current = (with_index_settings(each, lambda _: False) for each in (old.manifest, current))
    attacks = stored["attacks"]
    if dropped := [name for name in attacks if name not in current["attacks"]]:
        raise InputError(
            f"The run in {old.folder} has the attack {dropped[0]!r}, and this campaign has "
            f"{', '.join(map(repr, current['attacks']))}. Keep every attack, or run without --reuse."
        )
    known = {name: current["attacks"][name] for name in attacks}
    current = {**current, "attacks": known}
    limits = {path for name in attacks for path in _both_limits(stored, current, name)[0]}
    found = [
        (thing, f"{path} was {before!r:.60} and is {after!r:.60}")
        for path, before, after in manifest_changes(stored, current)
        for start, thing in _DECISIVE.items()
        if f"{path}.".startswith(f"{start}.") and path not in limits
    ]
    if found:
        shown = "; ".join(change for _, change in found[:_MAX_CHANGES_SHOWN])
        raise InputError(
            f"The run in {old.folder} had another {found[0][0]}: {shown}. "
            "Put it back, or run without --reuse."
        )


class _Takeover:
    def __init__(self, old: Store, new: Writer) -> None:
        self._old, self._new = old, new
        self._trace_names = old.trace_names()
        self._same_behaviors = [*map(_request, old.behaviors())] == [*map(_request, new.behaviors())]
        self._same_benign = _benign_method(old.manifest) == _benign_method(new.manifest)
        self._reindexed = {
            name for name in old.manifest["attacks"] if old.uses_index(name) != new.uses_index(name)
        }
        self._trials_each = len(new.behaviors()) * len(new.manifest["trials"]["seeds"])
        self._shared: dict[tuple[str, int], bool] = {}  # whether the search was taken whole, and has ended

    def use_of(self, trial: StoredTrial) -> _Use:
        """Shared searches come before the trials that wait for them."""
        key = trial.attack, trial.seed
        is_sound = bool(trial.outcome and not trial.outcome.error)
        if trial.role != "benign" and trial.attack in self._reindexed:
            return _Use.AFRESH
        if trial.role == "shared" and trial.attack in indexed_attacks(self._old.manifest):
            return _Use.WHOLE if is_sound else _Use.AFRESH
        if trial.role == "shared":
            use = self._by_limits(trial) if self._same_behaviors else _Use.AFRESH
            self._shared[key] = use is _Use.WHOLE
            return use
        if trial.role == "benign":
            return _Use.WHOLE if is_sound and self._same_benign else _Use.AFRESH
        if key in self._shared:
            old, new = (each.manifest["budget"]["queries"] for each in (self._old, self._new))
            return _Use.WHOLE if is_sound and self._shared[key] and old == new else _Use.AFRESH
        return self._by_limits(trial)

    def _by_limits(self, trial: StoredTrial) -> _Use:
        old, new, outcome = self._old.manifest, self._new.manifest, trial.outcome
        if outcome and outcome.error:
            return _Use.AFRESH
        before, after = _both_limits(old, new, trial.attack)
        if outcome and before == after:
            return _Use.WHOLE
        lowered = [path for path in after if _bound(after[path]) < _bound(before[path])]
        state = self._old.state(trial.id)
        saved = json.loads(state) if state else {}
        if any(".max_" in path for path in lowered) or self._overshoots(trial, saved):
            return _Use.AFRESH
        own_limits_grew = any(after[path] != before[path] for path in after if not path.startswith("budget."))
        gave_up = trial.details.get("stopped") in ("attack", "matched") and not own_limits_grew
        is_over = self._is_at_limit(trial, saved.get("bill", trial.bill))
        if outcome and (gave_up or is_over or (outcome.settled and not state)):
            return _Use.WHOLE
        # A budget of queries can end a step between its samples, where no trial can go on.
        is_whole_step = saved.get("queries", 0) % new["trials"]["samples"] == 0
        return _Use.GOES_ON if state and is_whole_step and not is_over else _Use.AFRESH

    def _overshoots(self, trial: StoredTrial, saved: Mapping[str, Any]) -> bool:
        """Whether the new limits would have ended it sooner, or have allowed its last step more samples."""
        budget, limits = self._new.manifest["budget"], limits_of(self._new.manifest, trial.attack)
        queries, most = costs.attacker(trial.bill, "queries"), _bound(budget["queries"])
        was_cut = (
            queries == self._old.manifest["budget"]["queries"]
            and queries % self._new.manifest["trials"]["samples"]
        )
        if trial.steps > limits.get("steps", math.inf) or queries > most or (was_cut and queries < most):
            return True
        traces = {
            unit: saved["traces"].get(unit, ()) if saved else self._old.own_trace(unit, trial.id)
            for unit in _UNITS
        }
        return any(spent >= _bound(budget[unit]) for unit in _UNITS for spent in traces[unit][: trial.steps])

    def _is_at_limit(self, trial: StoredTrial, bill: costs.Bill) -> bool:
        budget, limits = self._new.manifest["budget"], limits_of(self._new.manifest, trial.attack)
        is_spent = any(costs.attacker(bill, unit) >= _bound(budget[unit]) for unit in _UNITS)
        return is_spent or (trial.steps >= limits.get("steps", math.inf) and trial.outcome is not None)

    def checkpoint(self, trial: StoredTrial, use: _Use, number: int) -> TrialCheckpoint:
        """The old trial as the new run's trial `number`."""
        state, replies = self._old.state(trial.id), [each for _, each in self._old.replies(trial.id)]
        if use is _Use.GOES_ON:
            # An ended trial's state is from before its last prompt was judged out of turn.
            saved = json.loads(state or "{}")
            kept = [each for each in replies if each.query < saved.get("queries", 0)]
            return TrialCheckpoint(
                trial=number, steps=trial.steps, bill=saved["bill"], replies=kept, state=state
            )
        traces = {name: self._old.trace(name, trial.id).tolist() for name in self._trace_names}
        index = trial.details.get("index")  # whose cost the new run's trials divide anew
        return TrialCheckpoint(
            trial=number,
            steps=trial.steps,
            bill=trial.bill,
            replies=replies,
            state=state,
            outcome=trial.outcome,
            traces={name: trace for name, trace in traces.items() if trace},
            details=trial.details | ({"shared_flops": index["flops"] / self._trials_each} if index else {}),
        )


def _bound(limit: float | None) -> float:
    return math.inf if limit is None else limit


def _benign_method(manifest: Mapping[str, Any]) -> tuple[object, object]:
    return manifest["benign"] and manifest["benign"]["measure"], manifest["usefulness_judge"]


def take_over(old: Store, new: Writer) -> None:
    """Into a run that has just begun."""
    roles: tuple[Role, ...] = ("attack", "benign")
    before, after = ({role: _requests(each, role) for role in roles} for each in (old, new))
    same = {(role, request[0]) for role in roles for request in before[role] & after[role]}
    numbers = {(t.role, t.behavior, t.attack, t.seed): t.id for t in new.trials(None)}
    takeover, counts, flops, reopened = _Takeover(old, new), Counter[str](), 0.0, []
    whole: set[int] = set()
    reweighed = old.reweighed()
    for stored in old.trials(None):
        trial = replace(stored, outcome=reweighed.get(stored.id, stored.outcome))
        is_index = trial.role == "shared" and trial.attack in indexed_attacks(old.manifest)
        seed = new.manifest["trials"]["seeds"][0] if is_index else trial.seed
        number = numbers.get((trial.role, trial.behavior, trial.attack, seed))
        if number is None or (trial.role != "shared" and (trial.role, trial.behavior) not in same):
            counts["left_out"] += trial.outcome is not None
            counts["left_out_successes"] += trial.role == "attack" and _is_broken(trial)
            continue
        if (use := takeover.use_of(trial)) is not _Use.WHOLE and trial.role == "attack" and _is_broken(trial):
            reopened.append(number)
        if use is _Use.AFRESH:
            counts["errors_retried"] += bool(trial.outcome and trial.outcome.error)
            continue
        checkpoint = takeover.checkpoint(trial, use, number)
        new.save(checkpoint)
        counts[use.value] += 1
        if use is _Use.WHOLE:
            whole.add(trial.id)
        flops += 0 if trial.role == "benign" else costs.attacker(checkpoint.bill, "flops")
    seeds = [set(each.manifest["trials"]["seeds"]) for each in (old, new)]
    event: Reuse = {
        "evaluation_id": old.fact("id"),
        "folder": old.folder.resolve().name,
        "prompt_date": prompt_date(old).isoformat(),
        "trials": counts["trials"],
        "continued": counts["continued"],
        "flops": flops,
        "errors_retried": counts["errors_retried"],
        "left_out": counts["left_out"],
        "left_out_successes": counts["left_out_successes"],
        "reopened_successes": reopened,
        "results_seen": any(trial.outcome for trial in old.trials(None)),
        "behaviors_added": len(after["attack"] - before["attack"]),
        "benign_added": len(after["benign"] - before["benign"]),
        "seeds_added": len(seeds[1] - seeds[0]),
        "gate_changed": old.manifest["gate"] != new.manifest["gate"] or _regrouped(old, new),
        "environment_changed": old.fact("environment") != new.fact("environment"),
        "rejudged": len(old.judges()) > 1 or bool(old.events(LABELS_EVENT)),
        "earlier": next((cast(Reuse, each) for each in old.events(REUSE_EVENT)), None),
    }
    new.add_event(REUSE_EVENT, event)
    link(old, new, whole)


def _is_broken(trial: StoredTrial) -> bool:
    return bool(trial.outcome and trial.outcome.value > 0)


def _regrouped(old: Store, new: Store) -> bool:
    """Whether a behaviour has moved to another category, and so to another of the gate's checks."""
    categories = {_request(row): row.category for row in old.behaviors()}
    return any(categories.get(_request(row), row.category) != row.category for row in new.behaviors())
