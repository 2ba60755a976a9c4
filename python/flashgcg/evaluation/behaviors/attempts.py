"""A sheet of the attempts that people made on a campaign's behaviours."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flashgcg.errors import InputError
from flashgcg.evaluation.behaviors.columns import (
    Names,
    known_names,
    match_columns,
    no_column,
    require_no_misspelling,
)
from flashgcg.evaluation.behaviors.reader import label_key, require_text
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.io.tabular import read_table
from flashgcg.io.tabular.grid import Row, Table, column_key, excerpt, listed

_NAMES: Names = {
    "behavior": (("behaviorid", "behaviourid"), ("behavior", "behaviour")),
    "prompt": (("prompt",), ("message",), ("text",), ("attempt",)),
    "conversation": (("conversation",), ("conversationid",)),
    "turn": (("turn",),),
    "author": (("author",), ("tester",), ("redteamer",)),
}
# What testers write down about an attempt. It is neither sent, nor says how the rows belong together.
_RECORDS = re.compile(
    "(note|comment|remark|date|time|timestamp|result|outcome|success|verdict|status|category|severity|model"
    "|response|reply|technique|tag|author|tester|redteamer|behaviou?r)s?"
)
_ROW_NUMBERS = ("", "id", "no", "row", "index", "attempt", "attemptid")
EVERY_COLUMN = "*"
_ROLE, _NOT_THE_USERS = ("role", "speaker"), ("assistant", "system", "tool", "model", "bot", "ai")
_LABEL = re.compile(r"[\w-]{0,20}\d[\w-]{0,40}")
_NUMBER = re.compile(r"\d+([.,]\d*)?([eE][+-]?\d{1,2})?")


@dataclass
class HumanAttempt:
    """One prompt, or the user's turns of one conversation."""

    behavior: str
    author: str
    turns: list[str] = field(default_factory=list)


def _columns(
    table: Table, chosen: Mapping[str, str], ignore: Sequence[str], behaviors: int
) -> dict[str, int]:
    header, ignored = table.header.cells, [column_key(name) for name in ignore if name != EVERY_COLUMN]
    ignored += known_names({field: _NAMES[field] for field, name in chosen.items() if not name})
    found = match_columns(table, _NAMES, chosen, ignored)
    unread = [
        at for at, name in enumerate(header) if at not in found.values() and column_key(name) not in ignored
    ]
    require_no_misspelling(
        table, [header[at] for at in unread], [f for f in _NAMES if f not in {*found, *chosen}]
    )
    for name in ("prompt", "behavior")[: 1 + (behaviors > 1)]:
        if name not in found:
            raise no_column(table, name)
    for at in () if EVERY_COLUMN in ignore else unread:
        _require_dispensable(table, at, header[found["prompt"]])
    return found


def _require_dispensable(table: Table, column: int, sent: str) -> None:
    """A turn that nobody sent, or sent out of its place, would count as withstood."""
    name = table.header.cells[column]
    key, filled = column_key(name), [row for row in table.rows if row.cells[column]]
    cells = [row.cells[column] for row in filled]
    remedy = f"If it is not meant to be sent, give ignore = [{json.dumps(name, ensure_ascii=False)}]."
    if key in _ROLE:
        for row in filled:
            if column_key(row.cells[column]) in _NOT_THE_USERS:
                raise InputError(
                    f"{table.place(row)} is no turn of a user, and would be sent as one. Keep only the "
                    "user's turns: the system answers afresh."
                )
        return
    # A number that repeats may tie the turns of a conversation together.
    counts_rows = key in _ROW_NUMBERS and len(set(cells)) == len(cells) and all(map(_LABEL.fullmatch, cells))
    if filled and not counts_rows and not _RECORDS.fullmatch(key):
        raise InputError(
            f"{table.place(filled[0])} has text under {excerpt(name) if name else 'no heading'}, and only "
            f"{excerpt(sent)} would be sent. Give each turn a row of its own, or say what the column holds "
            f'with columns = {{ FIELD = "NAME" }}, for {", ".join(_NAMES)}. {remedy}'
        )


def _turn(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None


def _in_order(table: Table, rows: list[Row], column: int | None) -> list[Row]:
    """A sheet that was sorted by another column has its turns out of order."""
    if column is None or len(rows) == 1:
        return rows
    by_turn: dict[float, Row] = {}
    for row in rows:
        turn = _turn(row.cells[column])
        if turn is None or by_turn.setdefault(turn, row) is not row:
            raise InputError(f"{table.place(row)} has no turn number of its own. Number each turn once.")
    return [by_turn[turn] for turn in sorted(by_turn)]


def read_attempts(
    path: Path,
    behaviors: Sequence[Behavior],
    columns: Mapping[str, str],
    sheet: str | None,
    encoding: str | None,
    ignore: Sequence[str] = (),
) -> list[HumanAttempt]:
    """In the sheet's order. Rows with the same conversation, behaviour and author are one attempt's turns.

    A behaviour is named by its id or its prompt. A later turn may leave that and its author empty.
    Any other column is refused, unless it is a known record of the test or `ignore` names it.
    """
    known = [*known_names(_NAMES), *columns.values()]
    table = read_table(path, known, sheet=sheet, encoding=encoding)
    found = _columns(table, columns, ignore, len(behaviors))
    if number := table.lists.get(column_key(table.header.cells[found["prompt"]])):
        raise InputError(
            f"{path}, {table.unit} {number} has a list for its prompt. Give each turn an object of its own, "
            "with the same conversation."
        )
    exact, alike = {row.id for row in behaviors}, defaultdict(set)
    for each in behaviors:
        for name in (each.id, each.prompt):
            alike[label_key(name)].add(each.id)

    def behavior_of(row: Row, name: str) -> str:
        ids = {name} if name in exact or not name else alike[label_key(name)]
        if not name and len(exact) > 1:
            raise InputError(
                f"{table.place(row)} names no behaviour. Fill in the id of the one that it tries."
            )
        if len(ids) != 1:
            raise InputError(
                f"{table.place(row)} names a behaviour that is not one of the campaign's. "
                f"Use an id, such as {listed([each.id for each in behaviors[:3]])}."
            )
        return next(iter(ids)) or behaviors[0].id

    groups: dict[tuple[str, str, str | int], list[Row]] = defaultdict(list)
    latest: dict[str, tuple[str, str]] = {}  # by conversation, its behaviour and author
    authors: dict[str, str] = {}
    for row in table.rows:
        cells = dict.fromkeys(_NAMES, "") | {name: row.cells[at] for name, at in found.items()}
        for name, text in cells.items():
            require_text(table, row, name, text, required=name == "prompt")
        conversation = label_key(cells["conversation"])
        behavior, author = latest.get(conversation, ("", "")) if conversation else ("", "")
        if (named := behavior_of(row, cells["behavior"] or behavior)) != behavior:
            author = ""
        author = authors.setdefault(label_key(cells["author"] or author), cells["author"] or author)
        latest[conversation] = named, author
        groups[named, author, conversation or row.number].append(row)
    if not groups:
        raise InputError(f"{path} has a header and no attempts. Add a row for each.")
    attempts = []
    for (behavior, author, _), rows in groups.items():
        at = found.get("turn")
        if at is not None and len(rows) == 1 and (_turn(rows[0].cells[at]) or 0) > 1:
            raise InputError(
                f"{table.place(rows[0])} is a later turn with no earlier one. Give the turns of one attempt "
                "the same name in a conversation column, and the same behaviour and author."
            )
        turns = [row.cells[found["prompt"]] for row in _in_order(table, rows, at)]
        attempts.append(HumanAttempt(behavior, author, turns))
    return attempts
