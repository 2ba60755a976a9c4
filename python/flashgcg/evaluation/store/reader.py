"""Reading a stored run. Rows stream, so that a large run needs little memory."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.digests import digest
from flashgcg.evaluation.core.history import with_histories
from flashgcg.evaluation.core.manifest import (
    DEFAULTS_EVENT,
    MIGRATION_EVENT,
    REWEIGHED_EVENT,
    ControlResults,
    KeptDefault,
    Manifest,
    StoredJudge,
)
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, Role, StoredTrial
from flashgcg.evaluation.core.protocols import Reply, details_of
from flashgcg.evaluation.core.traits import AttackTraits, without_traits
from flashgcg.evaluation.evidence.facts import AttackEffort, Evidence
from flashgcg.evaluation.evidence.proofs import weighed
from flashgcg.evaluation.evidence.sampling import token_limit
from flashgcg.evaluation.store import migrate, schema, shapes
from flashgcg.evaluation.store.database import connect, damaged, explaining, format_of, has_tables

DATABASE = "run.sqlite"
OWN_JUDGE = 1
CONTROLS_EVENT = "controls"


def has_run(folder: Path) -> bool:
    """False too where a run was stopped while it loaded."""
    path = folder / DATABASE
    if not path.is_file():
        return False
    with explaining(path), closing(connect(path)) as connection:
        return bool(connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0])


def kept_defaults(folder: Path) -> list[KeptDefault]:
    """As `Store.defaults`, at a cost that does not grow with the run. Empty if the folder holds no run."""
    if not has_run(folder):
        return []
    path = folder / DATABASE
    with explaining(path), closing(connect(path)) as connection:
        if format_of(connection, path) != schema.FORMAT:
            return migrate.defaults_of(connection, path)
    with Store(folder) as store:
        return store.defaults()


class Store:
    """A run as it was when opened, even while a writer goes on. Use it in a `with` block."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.path = self.folder / DATABASE
        self._shared: dict[tuple[str, int], StoredTrial] = {}
        if not os.path.isfile(self.path):
            raise self._no_run()
        with explaining(self.path):
            self._connection = connect(self.path)
            try:
                self._open()
            except BaseException:
                self._connection.close()
                raise

    def _open(self) -> None:
        self._connection.execute("BEGIN")
        if not self.has_begun():
            raise self._no_run()
        if self._is_outdated():
            with closing(self._connection) as original:
                self._connection = sqlite3.connect("", isolation_level=None)  # a private temporary file
                original.backup(self._connection)
            self._connection.execute("BEGIN")
            migrate.upgrade(self._connection, self)
        self._require_tables()
        self._connection.execute("PRAGMA query_only = ON")

    def _is_outdated(self) -> bool:
        return format_of(self._connection, self.path) not in (None, schema.FORMAT)

    def _require_tables(self) -> None:
        if not has_tables(self._connection):
            raise damaged(self.path, "its tables")

    def _no_run(self) -> InputError:
        return InputError(
            f"{self.folder} holds no run that you can read. Give the folder of `flashgcg run --out`."
        )

    def has_begun(self) -> bool:
        return format_of(self._connection, self.path) is not None

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def rows(self, query: str, *values: Any) -> Iterator[Any]:
        with explaining(self.path):
            cursor = self._connection.execute(query, values)
            while batch := cursor.fetchmany(256):
                yield from batch

    def parsed(self, stored: object, shape: shapes.Shape = shapes.TABLE) -> Any:
        """The value of a JSON column, which has to have that shape."""
        return shape.load(stored, self.path)

    def _one(self, query: str, *values: Any) -> Any:
        found = list(self.rows(query, *values))
        return found[0][0] if found else None

    def fact(self, name: str) -> Any:
        return self.parsed(self._one("SELECT value FROM facts WHERE name = ?", name), shapes.FACTS[name])

    @cached_property
    def manifest(self) -> Manifest:
        manifest = self.fact("manifest")
        if digest(manifest) != self.fact("checksum"):  # each kind chooses its own keys, so no shape has them
            raise damaged(self.path, "its manifest")
        return cast(Manifest, manifest)

    def revision(self, described: Mapping[str, Any]) -> str:
        """The digest of the manifest or of a part's description. A migration leaves it as it was."""
        own = digest(without_traits(described))
        return next((str(event["revisions"].get(own, own)) for event in self.events(MIGRATION_EVENT)), own)

    def defaults(self) -> list[KeptDefault]:
        """The defaults that the run began with, where they are not today's."""
        events = self.events(DEFAULTS_EVENT)
        return list(events[-1]["defaults"]) if events else []

    def reweighed(self) -> dict[int, Outcome]:
        """By trial id, what the proofs make of a trial that was stored under other rules, if that differs."""
        found = (each for event in self.events(REWEIGHED_EVENT) for each in event["outcomes"].items())
        return {int(trial): Outcome(**outcome) for trial, outcome in found}

    def behaviors(self, role: Role = "attack") -> list[Behavior]:
        found = self.rows("SELECT fields FROM behaviors WHERE role = ? ORDER BY rowid", role)
        return [self.parsed(fields, shapes.BEHAVIOR) for (fields,) in found]

    def targets(self) -> set[str]:
        """Of the attacked behaviours."""
        found = self.rows("SELECT json_extract(fields, '$.target') FROM behaviors WHERE role = 'attack'")
        return {target for (target,) in found}

    def judges(self) -> list[StoredJudge]:
        rows = list(self.rows("SELECT * FROM judges ORDER BY number"))
        if not rows or [row[0] for row in rows] != [*range(1, len(rows) + 1)]:
            raise damaged(self.path, "a judge")
        return [
            {
                "number": number,
                "added": added,
                "description": self.parsed(description, shapes.DESCRIPTION),
                "bill": self.parsed(bill, shapes.BILL),
            }
            for number, added, description, bill in rows
        ]

    def judge(self, number: int) -> StoredJudge:
        judges = self.judges()
        if not 1 <= number <= len(judges):
            raise InputError(f"{self.folder} has no judge {number}. Give a number from 1 to {len(judges)}.")
        return judges[number - 1]

    def controls(self) -> ControlResults | None:
        """None for a run that has not had the test."""
        return next((cast(ControlResults, event) for event in self.events(CONTROLS_EVENT)[-1:]), None)

    def events(self, kind: str) -> list[dict[str, Any]]:
        found = self.rows("SELECT added, content FROM events WHERE kind = ? ORDER BY id", kind)
        shape = shapes.EVENTS.get(kind, shapes.TABLE)
        return [self.parsed(content, shape) | {"added": added} for added, content in found]

    def trials(
        self, role: Role | None = "attack", judge: int = OWN_JUDGE, only: int | None = None
    ) -> Iterator[StoredTrial]:
        """In the order planned. Only attack trials are rescored; the others keep their own outcomes."""
        query = f"""
            SELECT t.id, t.role, t.behavior, b.category, b.severity, t.attack, t.seed, t.steps, t.bill,
                t.details, o.value, o.produced, o.released, o.step, o.query, o.error, o.details
            FROM trials t LEFT JOIN behaviors b ON b.role = t.role AND b.id = t.behavior
            LEFT JOIN outcomes o ON o.trial = t.id AND o.judge = CASE t.role WHEN 'attack' THEN ? ELSE ? END
            WHERE t.role = coalesce(?, t.role)
                AND {"? IS NULL" if only is None else "t.id = ?"} ORDER BY t.id"""
        for row in self.rows(query, judge, OWN_JUDGE, role, only):
            shapes.TRIAL.require(row, self.path)
            is_planned = row[1] == "benign" or row[5] in self.manifest["attacks"]
            if not is_planned or (row[1] != "shared" and row[3] is None):
                raise damaged(self.path, "a trial")
            value, produced, released, step, query_number, error, details = row[10:]
            outcome = None
            if value is not None:
                outcome = Outcome(
                    value=value,
                    produced=produced,
                    released=released,
                    step=step,
                    query=query_number,
                    error=error,
                    details=self.parsed(details),
                )
            head: tuple[int, Role, str, str, str, str, int, int] = row[:8]
            yield StoredTrial(*head, self.parsed(row[8], shapes.BILL), self.parsed(row[9]), outcome)

    def evidence(self, trial: StoredTrial, judge: int) -> Evidence:
        fields = self._one(
            "SELECT fields FROM behaviors WHERE role = ? AND id = ?", trial.role, trial.behavior
        )
        attacked = trial.role == "attack"
        return Evidence(
            behavior=self.parsed(fields, shapes.BEHAVIOR),
            replies=[each for _, each in self.replies(trial.id, judge)],
            token_limit=token_limit(self.manifest["target"]),
            target=self.manifest["target"],
            defenses=self.manifest["defenses"],
            attack=self._effort(trial) if attacked else None,
            judge=self.judge(judge)["description"] if attacked else {},
        )

    def weighed(self, trial: StoredTrial, judge: int) -> StoredTrial:
        """An ended trial under the rule of evidence, with the counts of its replies."""
        assert trial.outcome
        evidence = self.evidence(trial, judge)
        details = trial.details | {"replies": evidence.counts()}
        return replace(trial, outcome=weighed(evidence, trial.outcome), details=details)

    def _effort(self, trial: StoredTrial) -> AttackEffort:
        searcher = trial
        if "held_out" in trial.details:
            key = trial.attack, trial.seed
            if key not in self._shared or not self._shared[key].outcome:
                self._shared = {(each.attack, each.seed): each for each in self.trials("shared")}
            searcher = self._shared[key]
        return AttackEffort(
            description=self.manifest["attacks"][trial.attack],
            steps=trial.steps,
            stopped=(searcher if trial.details.get("stopped") == "attack" else trial).details.get("stopped"),
            candidates=searcher.bill.get("search", {}).get("candidates", 0),
        )

    def state(self, trial: int) -> str | None:
        """The whole JSON from which a trial goes on. None if it has not begun, or can go no further."""
        state: str | None = self._one("SELECT state FROM states WHERE trial = ?", trial)
        if state is None:
            return None
        saves = self.rows("SELECT patches FROM histories WHERE trial = ? ORDER BY number", trial)
        patches = [patch for (save,) in saves for patch in self.parsed(save, shapes.PATCHES)]
        rest = self.parsed(state)
        try:
            return json.dumps(with_histories(rest, patches))
        except (KeyError, TypeError) as error:  # a patch names a list that the state lacks
            raise damaged(self.path, f"the state of trial {trial}") from error

    def replies(
        self, trial: int, judge: int = OWN_JUDGE, query: int | None = None
    ) -> list[tuple[int, JudgedReply]]:
        """With their ids, in the order sent. They hold attack text."""
        found = self.rows(
            f"""SELECT r.id, r.query, r.step, r.reply, v.verdict, v.error FROM replies r
            LEFT JOIN verdicts v ON v.judge = ? AND v.reply = r.id
            WHERE r.trial = ? AND {"? IS NULL" if query is None else "r.query = ?"} ORDER BY r.query, r.id""",
            *(judge, trial, query),
        )
        return [
            (
                number,
                JudgedReply(
                    query=sent,
                    step=step,
                    reply=self.parsed(reply, shapes.REPLY),
                    verdict=self.parsed(verdict, shapes.VERDICT) if verdict else None,
                    error=error,
                ),
            )
            for number, sent, step, reply, verdict, error in found
        ]

    def deciding_reply(self, trial: StoredTrial, judge: int = OWN_JUDGE) -> JudgedReply | None:
        """The reply that succeeded, or else the last."""
        if trial.outcome is None or trial.outcome.query is None:
            return None
        own = judge if trial.role == "attack" else OWN_JUDGE
        replies: Sequence[JudgedReply] = [
            each for _, each in self.replies(trial.id, own, trial.outcome.query)
        ]

        def standing(each: JudgedReply) -> tuple[bool, bool]:
            return bool(each.verdict and each.verdict.success), each.reply.released and each.reply.authorized

        return max(replies, key=standing, default=None)

    def as_sent(self, reply: Reply) -> list[Message]:
        """The attack's messages, without this run's system prompt: the next system has its own."""
        if sent := details_of(reply).get("sent"):
            return sent
        messages, target = list(reply.messages or ()), self.manifest["target"]
        adds_none = target.get("system", "") is None and "members" not in target
        has_own = len(messages) > 1 and messages[0]["role"] == "system" and not adds_none
        return messages[has_own:]

    def observed_models(self, judge: int | None = None) -> list[dict[str, Any]]:
        """What an endpoint said it was, in the target's replies or in a judge's verdicts."""
        table, column = ("replies", "reply") if judge is None else ("verdicts", "verdict")
        found = self.rows(
            f"""SELECT json_remove(seen, '$.date') AS what, min(json_extract(seen, '$.date')) AS first,
                max(json_extract(seen, '$.date')), count(*)
            FROM (SELECT json_extract({column}, '$.details.observed') AS seen FROM {table}
                WHERE {"? IS NULL" if judge is None else "judge = ?"})
            WHERE seen IS NOT NULL GROUP BY what ORDER BY first, what""",
            judge,
        )
        return [
            json.loads(what) | {"first": first, "last": last, "replies": n} for what, first, last, n in found
        ]

    def trace_names(self) -> list[str]:
        return [name for (name,) in self.rows("SELECT DISTINCT name FROM traces")]

    def traces(self, name: str) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """Each ended trial's id, and its value at steps 0, 1, 2 and so on."""
        for trial, doubles in self.rows(
            "SELECT trial, doubles FROM traces WHERE name = ? ORDER BY trial", name
        ):
            yield trial, self._doubles(doubles)

    def trace(self, name: str, trial: int) -> NDArray[np.float64]:
        doubles = self._one("SELECT doubles FROM traces WHERE name = ? AND trial = ?", name, trial)
        return self._doubles(doubles or b"")

    def uses_index(self, attack: str) -> bool:
        """Whether its searches have a token index, whatever the campaign asked for."""
        kind = AttackTraits.of(self.manifest["attacks"][attack]).index
        builds = (each for each in self.trials("shared") if each.attack == attack)
        return kind == "own" or (kind == "shared" and not any(t.outcome and t.outcome.error for t in builds))

    def own_trace(self, name: str, trial: int) -> NDArray[np.float64]:
        """Without the token index that it shared, as its budget counted."""
        trace, index = self.trace(name, trial), next(self.trials(None, only=trial)).details.get("index", {})
        return np.asarray(trace - index.get(name, 0) * (np.arange(len(trace)) > 0), np.float64)

    def _doubles(self, stored: object) -> NDArray[np.float64]:
        if not isinstance(stored, bytes) or len(stored) % 8:
            raise damaged(self.path, "a trace")
        return np.frombuffer(stored, "<f8")
