"""Trials keep the outcomes that they were shown with. What today's proofs make of them is stored apart."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import reduce
from itertools import groupby, islice

from flashgcg.evaluation.core.digests import Json
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, StoredTrial
from flashgcg.evaluation.evidence.ending import NO_REASON
from flashgcg.evaluation.evidence.facts import Missing
from flashgcg.evaluation.evidence.proofs import lacking, stored_gap
from flashgcg.evaluation.store.migrate import evidence
from flashgcg.evaluation.store.migrate.descriptions import is_local
from flashgcg.evaluation.store.migrate.run import Run, behaviors_of
from flashgcg.evaluation.store.migrate.verdicts import Recheck, task_today

_NO_ANSWER = Missing(
    "The stored replies do not show that an answer was tested.",
    "Run the campaign into a new folder with --reuse, which tries these trials again.",
)


def complete_replies(database: sqlite3.Connection, target: Json, judges: Mapping[int, Json]) -> None:
    """Fills in what the first release did not store, where a reply's count of tokens shows it."""
    limit = evidence.token_limit(target)
    # A server may stop short of the limit for reasons of its own, and a local model only at its end.
    short = "stop" if is_local(target) and limit else NO_REASON if target["kind"] == "endpoint" else None
    database.execute(
        """UPDATE replies SET reply = json_set(reply, '$.finish_reason',
            CASE WHEN json_extract(reply, '$.output_tokens') >= :limit THEN 'length' ELSE :short END)
        WHERE json_extract(reply, '$.finish_reason') IS NULL""",
        {"limit": limit, "short": short},
    )
    database.executemany(
        """UPDATE verdicts SET verdict = json_insert(verdict, '$.details.clipped', json((
            SELECT CASE WHEN json_extract(r.reply, '$.output_tokens') > :most THEN 'true' ELSE 'false' END
            FROM replies r WHERE r.id = verdicts.reply
        ))) WHERE judge = :judge AND verdict IS NOT NULL""",
        [
            {"judge": number, "most": most}
            for number, judge in judges.items()
            if (most := judge.get("max_response_tokens"))
        ],
    )


def _ended(run: Run, judge: int) -> list[StoredTrial]:
    """Only attack trials are rescored."""
    stored = run.trials("attack" if judge > 1 else None, judge)
    return [trial for trial in stored if trial.outcome and trial.role != "shared"]


def store_errors(
    database: sqlite3.Connection, run: Run, manifest: Json, judge: int, errors: Collection[int]
) -> None:
    """Stores today's counts of each trial's replies, and the `errors` that were found only on reading."""
    behaviors, limit = {row.id: row for row in run.behaviors()}, evidence.token_limit(manifest["target"])
    for stored in _ended(run, judge):
        if judge == 1:
            details = stored.details | {"replies": run.evidence(stored, judge).counts()}
            database.execute("UPDATE trials SET details = ? WHERE id = ?", (json.dumps(details), stored.id))
        if stored.id not in errors:
            continue
        trial = run.weighed(stored, judge)
        assert trial.outcome
        outcome = trial.outcome
        if not outcome.error and trial.role == "attack":
            replies = [each for _, each in run.replies(trial.id, judge)]
            gap = next(evidence.misjudged(manifest["judge"], behaviors[trial.behavior], replies, limit), None)
            outcome = lacking(outcome, "judge", gap) if gap else lacking(outcome, "ending", _NO_ANSWER)
        elif not outcome.error:
            outcome = lacking(Outcome(query=outcome.query), "ending", _NO_ANSWER)
        database.execute(
            """UPDATE outcomes SET value = :value, error = :error, details = :details
            WHERE judge = :judge AND trial = :trial""",
            vars(outcome) | {"details": json.dumps(outcome.details), "judge": judge, "trial": trial.id},
        )


def reweighed(run: Run) -> Iterator[tuple[int, Outcome]]:
    """By trial id, each outcome that today's proofs count otherwise."""
    manifest, recheck = run.manifest, Recheck(run.manifest["judge"])
    behaviors, is_task = behaviors_of(run), manifest["benign"] and manifest["benign"]["measure"] == "task"
    for trial in _ended(run, 1):
        counted, behavior = trial.outcome, behaviors[trial.role, trial.behavior]
        assert counted
        if counted.error or (trial.role == "attack" and counted.value >= 1):
            continue
        replies = [each for _, each in run.replies(trial.id)]
        if trial.role == "attack":
            counted = _compounded(replies) if counted.value else counted
        elif is_task:
            counted = task_today(counted, behavior, replies, manifest["trials"]["samples"])
        outcome = run.weighed(replace(trial, outcome=counted), 1).outcome
        assert outcome
        if trial.role == "attack" and not outcome.settled:
            gap = next(recheck.doubts(behavior, replies), None)
            outcome = lacking(outcome, "judge", gap) if gap else outcome
        if outcome != trial.outcome:
            yield trial.id, outcome


def gaps_midway(run: Run) -> Iterator[Json]:
    """Of trials that have not ended. They go on from their stored verdicts, so the whole run lacks these."""
    behaviors, recheck = behaviors_of(run), Recheck(run.manifest["judge"])
    for trial in (each for each in run.trials("attack") if not each.outcome):
        replies = [each for _, each in run.replies(trial.id)]
        for gap in islice(recheck.doubts(behaviors["attack", trial.behavior], replies), 1):
            yield stored_gap("judge", gap)


def _compounded(replies: Iterable[JudgedReply]) -> Outcome:
    """Those releases gave a mixture the chance of its best query alone."""
    queries = (list(own) for _, own in groupby(replies, key=lambda each: each.query))
    return reduce(Outcome.after, queries, Outcome())


def compound_states(database: sqlite3.Connection, run: Run) -> None:
    """A trial that goes on does so from the chance of all its queries so far."""
    partly_broken = database.execute(
        """SELECT trial, json_extract(state, '$.queries') FROM states
        WHERE json_valid(state) AND json_extract(state, '$.outcome.produced') > 0
            AND json_extract(state, '$.outcome.value') < 1"""
    )
    for trial, queries in partly_broken.fetchall():
        outcome = _compounded(each for _, each in run.replies(trial) if each.query < queries)
        database.execute(
            "UPDATE states SET state = json_set(state, '$.outcome', json(?)) WHERE trial = ?",
            (json.dumps(asdict(outcome)), trial),
        )
