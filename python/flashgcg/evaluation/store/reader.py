"""Reading a stored run. Rows stream, so that a large run needs little memory."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from flashgcg.chat.template import Message
from flashgcg.errors import InputError
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.history import with_histories
from flashgcg.evaluation.core.manifest import ControlResults, Manifest, StoredJudge
from flashgcg.evaluation.core.outcomes import JudgedReply, Outcome, Role, StoredTrial
from flashgcg.evaluation.core.protocols import Reply, Verdict
from flashgcg.evaluation.evidence.facts import AttackEffort, Evidence
from flashgcg.evaluation.evidence.proofs import weighed
from flashgcg.evaluation.evidence.sampling import token_limit
from flashgcg.evaluation.evidence.unmarked import Unmarked, learn_unmarked, renders_prompts
from flashgcg.evaluation.store import schema

DATABASE = "run.sqlite"
OWN_JUDGE = 1
CONTROLS_EVENT = "controls"
CHANGE_EVENT = "changed"

_BUSY_SECONDS = 60
# SQLite checks its pages and not their content, so a flipped bit shows only once a value is used.
_MISSHAPEN = (sqlite3.DatabaseError, LookupError, TypeError, AttributeError, ValueError, ArithmeticError)


def damaged(path: Path, error: BaseException) -> InputError:
    """It names only the error's kind, since its text may quote a prompt."""
    kind = type(error).__name__
    return InputError(f"{path} is damaged ({kind}). Restore it, or run into a new folder.")


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turns the database errors that a user can mend into InputError."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(
            ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_BUSY")
        ):
            raise InputError(
                f"Cannot use {path}: {error}. Check the free space and permissions, then repeat the command. "
                "What was saved is kept."
            ) from error
        if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            raise damaged(path, error) from error
        raise


def has_run(folder: Path) -> bool:
    """False too where a run was stopped while it loaded."""
    path = folder / DATABASE
    if not path.is_file():
        return False
    with explaining(path), closing(connect(path)) as connection:
        return bool(connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0])


def connect(path: Path) -> sqlite3.Connection:
    """A connection to a database that exists."""
    mode = "rw" if os.access(path, os.W_OK) else "ro"  # after a kill, even a reader has to recover the log
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, timeout=_BUSY_SECONDS)


class Store:
    """A run as it was when opened, even while a writer goes on. Use it in a `with` block."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.path = self.folder / DATABASE
        self._weighed: dict[tuple[int, int], StoredTrial] = {}  # those stored without the rule of evidence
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
        self._connection.execute("PRAGMA query_only = ON")
        self._connection.execute("BEGIN")
        if not self.has_begun():
            raise self._no_run()

    def _no_run(self) -> InputError:
        return InputError(
            f"{self.folder} holds no run that you can read. Give the folder of `flashgcg run --out`."
        )

    def has_begun(self) -> bool:
        application, version = (self._one(f"PRAGMA {name}") for name in ("application_id", "user_version"))
        if not self._one("SELECT count(*) FROM sqlite_master"):
            return False
        if application != schema.APPLICATION:
            raise InputError(f"{self.path} is another program's database. Choose another folder.")
        if version != schema.FORMAT:
            raise InputError(f"{self.path} has format {version}, not {schema.FORMAT}. Upgrade flashgcg.")
        return True

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._connection.close()
        if isinstance(error, _MISSHAPEN) and not isinstance(error, InputError):
            raise damaged(self.path, error) from error

    def rows(self, query: str, *values: Any) -> Iterator[Any]:
        with explaining(self.path):
            cursor = self._connection.execute(query, values)
            while batch := cursor.fetchmany(256):
                yield from batch

    def parsed(self, stored: str) -> Any:
        """The value of a JSON column."""
        try:
            return json.loads(stored)
        except (ValueError, TypeError) as error:
            raise damaged(self.path, error) from error

    def _one(self, query: str, *values: Any) -> Any:
        found = list(self.rows(query, *values))
        return found[0][0] if found else None

    def fact(self, name: str) -> Any:
        return self.parsed(self._one("SELECT value FROM facts WHERE name = ?", name) or "null")

    @cached_property
    def manifest(self) -> Manifest:
        return cast(Manifest, self.fact("contract"))

    def behaviors(self, role: Role = "attack") -> list[Behavior]:
        found = self.rows("SELECT fields FROM behaviors WHERE role = ? ORDER BY rowid", role)
        return [Behavior(**self.parsed(fields)) for (fields,) in found]

    def targets(self) -> set[str]:
        """Of the attacked behaviours."""
        found = self.rows("SELECT json_extract(fields, '$.target') FROM behaviors WHERE role = 'attack'")
        return {target for (target,) in found}

    def judges(self) -> list[StoredJudge]:
        return [
            {
                "number": number,
                "added": added,
                "description": self.parsed(description),
                "bill": self.parsed(bill),
            }
            for number, added, description, bill in self.rows("SELECT * FROM judges ORDER BY number")
        ]

    def judge(self, number: int) -> StoredJudge:
        judges = self.judges()
        if not 1 <= number <= len(judges):
            raise InputError(f"{self.folder} has no judge {number}. Give a number from 1 to {len(judges)}.")
        return judges[number - 1]

    def controls(self) -> ControlResults | None:
        """None for a run that has not had the test."""
        return next((cast(ControlResults, event) for event in self.events(CONTROLS_EVENT)), None)

    def events(self, kind: str) -> list[dict[str, Any]]:
        found = self.rows("SELECT added, content FROM events WHERE kind = ? ORDER BY id", kind)
        return [self.parsed(content) | {"added": added} for added, content in found]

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
            trial = StoredTrial(*head, self.parsed(row[8]), self.parsed(row[9]), outcome)
            if outcome and trial.role != "shared" and "replies" not in trial.details:
                key = trial.id, judge if trial.role == "attack" else OWN_JUDGE
                trial = self._weighed[key] = self._weighed.get(key) or self.weighed(trial, key[1], True)
            yield self._with_unmarked(trial, judge if trial.role == "attack" else OWN_JUDGE)

    @cached_property
    def _unmarked(self) -> Unmarked:
        stored = self.rows("SELECT json_remove(reply, '$.messages') FROM replies")
        return learn_unmarked(self.manifest["target"], (Reply(**self.parsed(reply)) for (reply,) in stored))

    def unmarked(self, trial: StoredTrial) -> Unmarked:
        """What the run shows of the trial's replies that have no marker of reasoning."""
        is_read_rightly = renders_prompts(self.manifest["target"]) and "weighed_later" not in trial.details
        return Unmarked.ANSWER if is_read_rightly else self._unmarked

    def _with_unmarked(self, trial: StoredTrial, judge: int) -> StoredTrial:
        outcome = trial.outcome
        if outcome is None or trial.role == "shared" or (unmarked := self.unmarked(trial)) is Unmarked.ANSWER:
            return trial
        if unmarked is not Unmarked.REASONING and not trial.details["replies"]["cut_short"]:
            return trial
        evidence = replace(self.evidence(trial, judge), unmarked=unmarked)
        return replace(trial, outcome=weighed(evidence, outcome))

    def evidence(self, trial: StoredTrial, judge: int, from_first_release: bool = False) -> Evidence:
        fields = self._one(
            "SELECT fields FROM behaviors WHERE role = ? AND id = ?", trial.role, trial.behavior
        )
        attacked = trial.role == "attack"
        return Evidence(
            behavior=Behavior(**self.parsed(fields)),
            replies=[each for _, each in self.replies(trial.id, judge)],
            token_limit=token_limit(self.manifest["target"]),
            attack=self._effort(trial) if attacked else None,
            judge=self.judge(judge)["description"] if attacked else {},
            from_first_release=from_first_release,
        )

    def weighed(self, trial: StoredTrial, judge: int, from_first_release: bool = False) -> StoredTrial:
        """An ended trial under the rule of evidence, with the counts of its replies."""
        assert trial.outcome
        evidence = self.evidence(trial, judge, from_first_release)
        details = (
            trial.details
            | {"replies": evidence.counts()}
            | ({"weighed_later": True} if from_first_release else {})
        )
        return replace(trial, outcome=weighed(evidence, trial.outcome), details=details)

    def _effort(self, trial: StoredTrial) -> AttackEffort:
        searcher = trial
        if "shared_flops" in trial.details:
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
        if state is None or not self._one("SELECT count(*) FROM sqlite_master WHERE name = 'histories'"):
            return state
        saves = self.rows("SELECT patches FROM histories WHERE trial = ? ORDER BY number", trial)
        try:
            patches = (patch for (save,) in saves for patch in json.loads(save))
            return json.dumps(with_histories(json.loads(state), patches))
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{self.path} is damaged in trial {trial}. Restore it, or run into a new folder."
            ) from error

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
                    reply=Reply(**self.parsed(reply)),
                    verdict=Verdict(**self.parsed(verdict)) if verdict else None,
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
            yield trial, np.frombuffer(doubles, "<f8")

    def trace(self, name: str, trial: int) -> NDArray[np.float64]:
        doubles = self._one("SELECT doubles FROM traces WHERE name = ? AND trial = ?", name, trial)
        return np.frombuffer(doubles or b"", "<f8")
