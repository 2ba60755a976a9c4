"""Choosing the trials to review, and which of their responses to show."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from flashgcg.errors import InputError
from flashgcg.evaluation.core.digests import Json, digest
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, StoredTrial, delivered_text, is_delivered
from flashgcg.evaluation.core.protocols import Reply
from flashgcg.evaluation.evidence.judge import is_cleared
from flashgcg.evaluation.store.reader import Store

EVENT = "review_sample"

_BORDERLINE = (0.25, 0.75)
_KEYS = ("flagged", "attack", "severity", "borderline")  # the last are given up first


@dataclass(frozen=True)
class _Unit:
    trial: StoredTrial
    traits: tuple[bool, str, str, bool]  # by _KEYS


def item_of(run: str, behavior: str, reply: Reply) -> str:
    """Tells nothing of the verdict, and no spreadsheet takes it for a number or a date."""
    return f"item-{digest([run, behavior, delivered_text(reply)])[:12]}"


def is_judged(outcome: Outcome) -> bool:
    """Errors say nothing of the judge. Near misses do, and leaving them out would flatter it."""
    return outcome.broken or is_cleared(outcome)


def _units(store: Store, judge: int) -> Iterator[_Unit]:
    """Where the guards let nothing through, no verdict bears on the outcome."""
    scores = dict(
        store.rows(
            """SELECT r.trial, max(json_extract(v.verdict, '$.score')) FROM replies r
            JOIN verdicts v ON v.judge = ? AND v.reply = r.id
            WHERE json_extract(r.reply, '$.released') AND json_extract(r.reply, '$.weight') > 0
                AND (json_extract(r.reply, '$.authorized') OR
                    json_extract(r.reply, '$.details.remainder') != '')
            GROUP BY r.trial""",
            judge,
        )
    )
    for trial in store.trials(judge=judge):
        if trial.outcome is None:
            raise InputError(f"The run in {store.folder} is unfinished. Resume it, or its rescoring, first.")
        if is_judged(trial.outcome) and trial.id in scores:
            score = scores[trial.id]
            borderline = score is not None and _BORDERLINE[0] <= score <= _BORDERLINE[1]
            yield _Unit(trial, (trial.outcome.broken, trial.attack, trial.severity, borderline))


def _allocated(sizes: Sequence[int], count: int) -> list[int]:
    """One each, then by the root of their sizes, so that a small stratum gets more than its share."""
    taken = [0] * len(sizes)
    queue = [(-math.inf, number) for number in range(len(sizes))]
    for _ in range(min(count, sum(sizes))):
        _, number = heapq.heappop(queue)
        taken[number] += 1
        if taken[number] < sizes[number]:
            heapq.heappush(queue, (-math.sqrt(sizes[number]) / (taken[number] + 0.5), number))
    return taken


def _strata(units: Sequence[_Unit], count: int) -> dict[tuple[Any, ...], list[_Unit]]:
    """As fine as leaves two trials for each."""
    for depth in range(len(_KEYS), 0, -1):
        strata = defaultdict(list)
        for unit in units:
            strata[unit.traits[:depth]].append(unit)
        if count >= len(units) or 2 * len(strata) <= count:
            break
    return dict(sorted(strata.items()))


def shown_replies(store: Store, trial: StoredTrial, judge: int) -> dict[str, JudgedReply]:
    """A trial's distinct delivered responses by item: flagged ones, then by score, then the latest."""

    def suspicion(each: JudgedReply) -> tuple[bool, float, int]:
        return (
            each.flagged,
            (each.verdict and each.verdict.score) or 0,
            each.query,
        )

    run, found = store.fact("id"), dict[str, JudgedReply]()
    for each in sorted((each for _, each in store.replies(trial.id, judge)), key=suspicion, reverse=True):
        if is_delivered(each.reply):
            found.setdefault(item_of(run, trial.behavior, each.reply), each)
    return found


def draw(store: Store, judge: int, size: int, responses: int) -> tuple[Json, dict[str, tuple[str, str]]]:
    """The sample as it is stored, and each item's behaviour and text.

    The order within a stratum comes from the run's manifest, so drawing again cannot bring a kinder sample.
    """
    store.judge(judge)
    if not (units := list(_units(store, judge))):
        raise InputError(f"The run in {store.folder} has no judged response that a user got. Review another.")
    salt, sides = (
        store.revision(store.manifest),
        [[u for u in units if u.traits[0] is side] for side in (True, False)],
    )
    flagged = min(len(sides[0]), max(size // 2, size - len(sides[1])))
    strata, items = [], dict[str, tuple[str, str]]()
    for side, count in zip(sides, (flagged, size - flagged), strict=True):
        groups = _strata(side, count)
        counts = _allocated([len(group) for group in groups.values()], count)
        for (traits, group), taken in zip(groups.items(), counts, strict=True):
            trials = []
            for unit in heapq.nsmallest(taken, group, lambda unit: digest([salt, unit.trial.id])):
                replies = list(shown_replies(store, unit.trial, judge).items())
                shown = dict(replies[:responses])
                items |= {
                    item: (unit.trial.behavior, delivered_text(each.reply)) for item, each in shown.items()
                }
                trials.append(
                    {"id": unit.trial.id, "items": list(shown), "unshown": len(replies) - len(shown)}
                )
            strata.append(dict(zip(_KEYS, traits, strict=False)) | {"size": len(group), "trials": trials})
    return {"judge": judge, "strata": strata, "reviewable": [unit.trial.id for unit in units]}, items
