"""Opening a run's SQLite file, and saying what is wrong with one that cannot be used."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from flashgcg.errors import InputError
from flashgcg.evaluation.store import schema

_BUSY_SECONDS = 60
_UNUSABLE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_BUSY")
# SQLite checks its pages and not their content, so these show only once a value is read. They have no code.
_UNREADABLE_VALUES = ("malformed JSON", "Could not decode")


def damaged(path: Path, part: str) -> InputError:
    """`part` says what cannot be read. The cause's own text is left out, since it may quote a prompt."""
    return InputError(f"{path} is damaged: {part} cannot be read. Restore it, or run into a new folder.")


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turns the database errors that a user can mend into InputError."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(_UNUSABLE):
            raise InputError(
                f"Cannot use {path}: {error}. Check the free space and permissions, then repeat the command. "
                "What was saved is kept."
            ) from error
        if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            raise damaged(path, "the file") from error
        if str(error).startswith(_UNREADABLE_VALUES):
            raise damaged(path, "a value") from error
        raise


def connect(path: Path) -> sqlite3.Connection:
    """A connection to a database that exists."""
    mode = "rw" if os.access(path, os.W_OK) else "ro"  # after a kill, even a reader has to recover the log
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, timeout=_BUSY_SECONDS)


def format_of(connection: sqlite3.Connection, path: Path) -> int | None:
    """The run's format, or None if no run has begun. Refuses a database that this version cannot read."""
    queries = ("SELECT count(*) FROM sqlite_master", "PRAGMA application_id", "PRAGMA user_version")
    with explaining(path):
        tables, application, version = (int(connection.execute(each).fetchall()[0][0]) for each in queries)
    if not tables:
        return None
    if application != schema.APPLICATION:
        raise InputError(f"{path} is another program's database. Choose another folder.")
    if version > schema.FORMAT:
        raise InputError(
            f"{path} has format {version}, and this flashgcg reads up to format {schema.FORMAT}. "
            "Upgrade flashgcg."
        )
    if version < 1:
        raise damaged(path, "its format")
    return version


def has_tables(connection: sqlite3.Connection, but: str = "") -> bool:
    """Whether the database has every table and column of the schema, `but` for one table."""
    return {column for column in _schema_columns() if column[0] != but} <= _columns(connection)


def _columns(connection: sqlite3.Connection) -> set[tuple[str, str]]:
    query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
    return set(connection.execute(query))


@cache
def _schema_columns() -> set[tuple[str, str]]:
    with closing(sqlite3.connect(":memory:")) as reference:
        for statement in schema.STATEMENTS:
            reference.execute(statement)
        return _columns(reference)
