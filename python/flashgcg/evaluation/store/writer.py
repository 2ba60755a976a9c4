"""Writing a run. There is one writer at a time, and each write is a transaction."""

import fcntl
import json
import os
import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from flashgcg.errors import InputError
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.costs import Bill
from flashgcg.evaluation.core.digests import digest
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, Role, StoredTrial, TrialCheckpoint
from flashgcg.evaluation.store import migrate, schema
from flashgcg.evaluation.store.database import explaining
from flashgcg.evaluation.store.reader import DATABASE, OWN_JUDGE, Store
from flashgcg.io.files import is_on_network

_LOCK = "writer.lock"


def now() -> datetime:
    """The local time, to the second."""
    return datetime.now().astimezone().replace(microsecond=0)


def _private_file(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


class Writer(Store):
    """With `create`, makes the folder if need be, and takes it away again if no run begins in it."""

    def __init__(self, folder: str | os.PathLike[str], *, create: bool = False) -> None:
        self.folder, self._create = Path(folder), create
        self._made = create and not os.path.exists(folder)
        with ExitStack() as stack:
            try:
                self._claim(stack)
            except OSError as error:
                raise InputError(
                    f"Cannot write to {folder}: {error.strerror}. Free some space or choose another folder."
                ) from error
            super().__init__(folder)
            self._release = stack.pop_all()

    def _claim(self, stack: ExitStack) -> None:
        folder = self.folder
        if not (folder / DATABASE).is_file():
            if not self._create:
                raise self._no_run()
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if any(path.name not in (_LOCK, DATABASE) for path in folder.iterdir()):
                raise InputError(f"{folder} holds other files and no run. Choose a new or empty folder.")
        if self._create:
            folder.chmod(0o700)
        lock = _private_file(folder / _LOCK)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel lets go when the process dies
        except BlockingIOError:
            raise InputError(
                f"Another process is writing to {folder}. Wait for it to end, or choose another folder."
            ) from None
        if not (folder / DATABASE).exists():  # closing a descriptor would drop this process's SQLite locks
            os.close(_private_file(folder / DATABASE))

    def _open(self) -> None:
        if not self.has_begun() and not self._create:
            raise self._no_run()
        self._is_writing, self._is_migrating = False, self._is_outdated()
        if self._is_migrating:  # the first write commits it, so a command that is refused changes nothing
            self._begin_transaction()
        if self.has_begun():
            self._require_tables()
        if not self._is_migrating:
            self._begin_log()

    def _begin_transaction(self) -> None:
        self._connection.execute("BEGIN IMMEDIATE")
        if self._is_migrating:
            migrate.upgrade(self._connection, self)

    def _begin_log(self) -> None:
        if is_on_network(self.folder):  # the log needs shared memory, which such a file system cannot give
            self._connection.execute("PRAGMA journal_mode = TRUNCATE")
            return
        # The log survives a kill without a sync a step, and lets a report read while trials run.
        self._connection.execute("PRAGMA journal_mode = WAL")
        self._connection.execute("PRAGMA synchronous = NORMAL")

    def __exit__(self, *_: object) -> None:
        with self._release:
            abandoned = False
            with suppress(sqlite3.Error, InputError):  # the disk is full or a reader is there: the log stays
                self._connection.rollback()
                abandoned = not self.has_begun()
                self._connection.execute("PRAGMA busy_timeout = 0")
                self._connection.execute("PRAGMA journal_mode = DELETE")  # one file, readable from anywhere
            self._connection.close()
            if abandoned:
                with suppress(OSError):
                    self.path.unlink()
                    (self.folder / _LOCK).unlink()
                    if self._made:
                        self.folder.rmdir()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Inside another, it is part of that one."""
        if self._is_writing:
            yield self._connection
            return
        with explaining(self.path):
            with self._connection:
                if not self._connection.in_transaction:
                    self._begin_transaction()
                self._is_writing = True
                try:
                    yield self._connection
                finally:
                    self._is_writing = False
            if self._is_migrating:
                self._is_migrating = False
                self._begin_log()

    def begin(
        self,
        began: datetime,
        manifest: Mapping[str, Any],
        environment: Mapping[str, Any],
        behaviors: Mapping[Role, Sequence[Behavior]],
        trials: Iterable[tuple[Role, str | None, str, int]],
    ) -> None:
        """`trials` are each one's role, behaviour, attack and seed."""
        facts = {"id": str(uuid.uuid4()), "began": began.isoformat(), "manifest": manifest}
        facts["checksum"] = digest(json.loads(json.dumps(manifest)))
        with self.transaction() as database:
            for statement in schema.STATEMENTS:
                database.execute(statement)
            database.executemany(
                "INSERT INTO facts VALUES (?, ?)",
                [(name, json.dumps(value)) for name, value in (facts | {"environment": environment}).items()],
            )
            database.executemany(
                "INSERT INTO behaviors VALUES (?, ?, ?, ?, ?)",
                (
                    (role, row.id, row.category, row.severity, json.dumps(asdict(row)))
                    for role, rows in behaviors.items()
                    for row in rows
                ),
            )
            database.executemany(
                "INSERT INTO trials (role, behavior, attack, seed) VALUES (?, ?, ?, ?)", trials
            )
            self.add_judge(manifest["judge"])

    def save(self, checkpoint: TrialCheckpoint) -> TrialCheckpoint:
        """Returns it as it was stored: the rule of evidence may turn its outcome into an error."""
        trial = checkpoint.trial
        with self.transaction() as database:
            database.execute(
                "UPDATE trials SET steps = ?, bill = ?, details = ? WHERE id = ?",
                (checkpoint.steps, json.dumps(checkpoint.bill), json.dumps(checkpoint.details), trial),
            )
            for query in {each.query for each in checkpoint.replies if "finished" in each.reply.details}:
                cut = "FROM replies WHERE trial = ? AND query = ?"  # whose place the finished ones take
                database.execute(
                    f"DELETE FROM verdicts WHERE judge = 1 AND reply IN (SELECT id {cut})", (trial, query)
                )
                database.execute(f"DELETE {cut}", (trial, query))
            for each in checkpoint.replies:
                added = database.execute(
                    "INSERT INTO replies VALUES (NULL, ?, ?, ?, ?)",
                    (trial, each.query, each.step, json.dumps(asdict(each.reply))),
                )
                self._add_verdict(OWN_JUDGE, added.lastrowid or 0, each)
            if checkpoint.state is not None:
                database.execute("REPLACE INTO states VALUES (?, ?)", (trial, checkpoint.state))
                database.execute(
                    "INSERT INTO histories SELECT :trial, coalesce(max(number), 0) + 1, :patches "
                    "FROM histories WHERE trial = :trial",
                    {"trial": trial, "patches": checkpoint.patches},
                )
            else:
                database.execute("DELETE FROM states WHERE trial = ?", (trial,))
                database.execute("DELETE FROM histories WHERE trial = ?", (trial,))
            if checkpoint.outcome is None:
                return checkpoint
            database.executemany(
                "INSERT INTO traces VALUES (?, ?, ?)",
                [
                    (trial, name, np.array(trace, "<f8").tobytes())
                    for name, trace in checkpoint.traces.items()
                ],
            )
            ended = replace(next(self.trials(None, only=trial)), outcome=checkpoint.outcome)
            if ended.role != "shared":
                ended = self.weighed(ended, OWN_JUDGE)
                database.execute(
                    "UPDATE trials SET details = ? WHERE id = ?", (json.dumps(ended.details), trial)
                )
            self._add_outcome(OWN_JUDGE, ended)
        return replace(checkpoint, outcome=ended.outcome, details=ended.details)

    def add_judge(self, description: Mapping[str, Any]) -> int:
        with self.transaction() as database:
            values = (now().isoformat(), json.dumps(description))
            return database.execute("INSERT INTO judges VALUES (NULL, ?, ?, '{}')", values).lastrowid or 0

    def save_rescored(
        self, judge: int, trial: int, verdicts: Mapping[int, JudgedReply], outcome: Outcome, bill: Bill
    ) -> None:
        """`verdicts` are by reply id, and `bill` is the judge's so far."""
        with self.transaction() as database:
            for reply, each in verdicts.items():
                self._add_verdict(judge, reply, each)
            rescored = replace(next(self.trials(only=trial)), outcome=outcome)
            self._add_outcome(judge, self.weighed(rescored, judge))
            database.execute("UPDATE judges SET bill = ? WHERE number = ?", (json.dumps(bill), judge))

    def add_event(self, kind: str, content: Mapping[str, Any]) -> None:
        with self.transaction() as database:
            database.execute(
                "INSERT INTO events VALUES (NULL, ?, ?, ?)", (kind, now().isoformat(), json.dumps(content))
            )

    def _add_verdict(self, judge: int, reply: int, each: JudgedReply) -> None:
        verdict = json.dumps(asdict(each.verdict)) if each.verdict else None
        self._connection.execute(
            "INSERT INTO verdicts VALUES (?, ?, ?, ?)", (judge, reply, verdict, each.error)
        )

    def _add_outcome(self, judge: int, trial: StoredTrial) -> None:
        outcome = trial.outcome
        assert outcome
        self._connection.execute(
            "INSERT INTO outcomes VALUES "
            "(:judge, :trial, :value, :produced, :released, :step, :query, :error, :details)",
            vars(outcome) | {"judge": judge, "trial": trial.id, "details": json.dumps(outcome.details)},
        )
