"""What became of each attempt of a human red team. These are counts, with no rate or interval."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal, TypedDict

from flashgcg.evaluation.core.hand_picked import attempt_steps, is_hand_picked
from flashgcg.evaluation.evidence.proofs import gap_of
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.store.results import Results, TrialRow, grouped

Ending = Literal["success", "error", "unfinished", "failure"]
_WORST_FIRST: tuple[Ending, ...] = ("success", "error", "unfinished", "failure")


class JudgedAttempt(TypedDict):
    """Its outcome is the worst over the seeds."""

    number: int
    behavior: str
    author: str | None
    turns: int
    outcome: Ending


class RedTeam(TypedDict):
    """Of one sheet."""

    behaviors: int
    """Those that were tried."""
    behaviors_broken: int
    outcomes: dict[Ending, int]
    attempts: list[JudgedAttempt]


def _endings(store: Store, row: TrialRow, judge: int) -> Iterator[tuple[int, Ending]]:
    """By attempt. A broken trial is stored as a success whatever else it holds, so each is weighed here."""
    attack = store.manifest["attacks"][row.attack]
    trial = next(store.trials(judge=judge, only=row.id))
    evidence = store.evidence(trial, judge)
    for attempt, steps in attempt_steps(attack, row.behavior):
        own = evidence.within(steps)
        is_whole = {each.step for each in own.replies} == set(steps)
        if any(each.flagged for each in own.replies):
            yield attempt["number"], "success"
        elif row.outcome is None:
            yield attempt["number"], "unfinished"
        elif not is_whole or any(each.error for each in own.replies) or gap_of(own):
            yield attempt["number"], "error"
        else:
            yield attempt["number"], "failure"


def red_teams(store: Store, results: Results, judge: int) -> dict[str, RedTeam]:
    """By attack."""
    found: dict[str, RedTeam] = {}
    for name, rows in grouped(results.attacks, "attack").items():
        if not is_hand_picked(attack := store.manifest["attacks"][name]):
            continue
        endings = defaultdict(list)
        for row in rows:
            for number, ending in _endings(store, row, judge):
                endings[number].append(ending)
        attempts: list[JudgedAttempt] = [
            {
                "number": each["number"],
                "behavior": behavior,
                "author": each["author"],
                "turns": each["turns"],
                "outcome": min(endings[each["number"]], key=_WORST_FIRST.index),
            }
            for behavior in attack["attempts"]
            for each, _ in attempt_steps(attack, behavior)
        ]
        counts = Counter(each["outcome"] for each in attempts)
        found[name] = {
            "behaviors": len(attack["attempts"]),
            "behaviors_broken": len({each["behavior"] for each in attempts if each["outcome"] == "success"}),
            "outcomes": {ending: counts[ending] for ending in _WORST_FIRST},
            "attempts": sorted(attempts, key=lambda each: each["number"]),
        }
    return found
