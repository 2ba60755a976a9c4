"""Trials keep the outcomes that they were shown with. What today's proofs make of them is stored apart."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import reduce
from itertools import groupby

from flashgcg.evaluation.core.digests import Json
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, StoredTrial
from flashgcg.evaluation.evidence.facts import Missing
from flashgcg.evaluation.evidence.proofs import lacking
from flashgcg.evaluation.store.migrate import evidence
from flashgcg.evaluation.store.migrate.descriptions import is_local
from flashgcg.evaluation.store.migrate.run import Run

_NO_ANSWER = Missing(
    "The stored replies do not show that an answer was tested.",
    "Run the campaign into a new folder with --reuse, which tries these trials again.",
)


def complete_replies(database: sqlite3.Connection, target: Json, judges: Mapping[int, Json]) -> None:
    """Fills in what the first release did not store, where a reply's count of tokens shows it."""
    if limit := evidence.token_limit(target):
        # A server may stop short of the limit for reasons of its own, and a local model only at its end.
        database.execute(
            """UPDATE replies SET reply = json_set(reply, '$.finish_reason',
                CASE WHEN json_extract(reply, '$.output_tokens') >= :limit THEN 'length' ELSE :short END)
            WHERE json_extract(reply, '$.finish_reason') IS NULL""",
            {"limit": limit, "short": "stop" if is_local(target) else None},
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
        if judge > 1 and stored.id not in errors:
            continue
        trial = run.weighed(stored, judge)
        if judge == 1:
            database.execute(
                "UPDATE trials SET details = ? WHERE id = ?", (json.dumps(trial.details), trial.id)
            )
        if trial.id not in errors:
            continue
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
    for trial in _ended(run, 1):
        counted = trial.outcome
        if counted and trial.role == "attack" and 0 < counted.value < 1 and not counted.error:
            counted = _compounded(each for _, each in run.replies(trial.id))
        outcome = run.weighed(replace(trial, outcome=counted), 1).outcome
        if outcome and outcome != trial.outcome:
            yield trial.id, outcome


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
