"""A sheet of the attempts that people made on a campaign's behaviours."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from flashgcg.errors import InputError
from flashgcg.evaluation.behaviors.reader import label_key, require_text
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.io.tabular import read_table
from flashgcg.io.tabular.grid import Row, Table, column_key, column_named, excerpt, listed

# Each field's names. A later one serves only where the sheet has none of the earlier ones.
_NAMES = {
    "behavior": ("behaviorid", "behaviourid", "behavior", "behaviour"),
    "prompt": ("prompt", "message", "text", "attempt"),
    "conversation": ("conversation", "conversationid"),
    "turn": ("turn",),
    "author": ("author", "tester", "redteamer"),
}
_LATER_TURN = re.compile(r"(prompt|message|attempt|turn)\d+|followup\d*")
_ATTACK_TEXT = ("attack", "attackprompt", "jailbreak", *_NAMES["prompt"])
_ROLE, _NOT_THE_USERS = ("role", "speaker"), ("assistant", "system", "tool", "model", "bot", "ai")
_NUMBER = re.compile(r"\d+([.,]\d*)?([eE][+-]?\d{1,2})?")


@dataclass
class HumanAttempt:
    """One prompt, or the user's turns of one conversation."""

    behavior: str
    author: str
    turns: list[str] = field(default_factory=list)


def _columns(table: Table, chosen: Mapping[str, str], behaviors: int) -> dict[str, int]:
    header = table.header.cells
    found = {name: column_named(table, column) for name, column in chosen.items() if column}
    free = [column_key(cell) for at, cell in enumerate(header) if at not in found.values()]
    unread = [key for key in free if not any(key in names for names in _NAMES.values())]
    for name, names in _NAMES.items():
        if name in chosen:
            continue
        if key := next((key for key in names if key in free), None):
            found[name] = column_named(table, key)
        elif close := get_close_matches(name, unread, 1, 0.82):  # passing over it would change what is sent
            raise InputError(
                f"{table.place(table.header)} has {excerpt(close[0])} and no {name} column. Rename it, or "
                f'give columns = {{ {name} = "NAME" }}; an empty NAME says that there is none.'
            )
    for name in ("prompt", "behavior")[: 1 + (behaviors > 1)]:
        if name not in found:
            raise InputError(
                f"{table.place(table.header)} names no {name} column among {listed(header)}. Add one, or "
                f'give columns = {{ {name} = "NAME" }}.'
            )
    return found


def _require_all_read(table: Table, found: Mapping[str, int], behaviors: Sequence[Behavior]) -> None:
    """What a tester wrote and nobody sent would count as withstood."""
    header, requests = table.header.cells, {label_key(each.prompt) for each in behaviors}
    only_repeats = all(label_key(row.cells[found["prompt"]]) in requests for row in table.rows)
    for at, key in enumerate(map(column_key, header)):
        filled = [row for row in table.rows if any(map(str.isalpha, row.cells[at]))]
        if at in found.values() or not filled:
            continue
        if _LATER_TURN.fullmatch(key) or (only_repeats and key in _ATTACK_TEXT):
            raise InputError(
                f"{table.place(filled[0])} has text under {excerpt(header[at])}, and only "
                f"{excerpt(header[found['prompt']])} would be sent. Give each turn a row of its own, or name "
                'the column to send with columns = { prompt = "NAME" }.'
            )
        for row in filled if key in _ROLE else ():
            if column_key(row.cells[at]) in _NOT_THE_USERS:
                raise InputError(
                    f"{table.place(row)} is no turn of a user, and would be sent as one. Keep only the "
                    "user's turns: the system answers afresh."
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
) -> list[HumanAttempt]:
    """In the sheet's order. Rows with the same conversation, behaviour and author are one attempt's turns.

    A behaviour is named by its id or its prompt. A later turn may leave that and its author empty.
    """
    known = [*(name for names in _NAMES.values() for name in names), *columns.values()]
    table = read_table(path, known, sheet=sheet, encoding=encoding)
    found = _columns(table, columns, len(behaviors))
    if number := table.lists.get(column_key(table.header.cells[found["prompt"]])):
        raise InputError(
            f"{path}, {table.unit} {number} has a list for its prompt. Give each turn an object of its own, "
            "with the same conversation."
        )
    if "prompt" not in columns:
        _require_all_read(table, found, behaviors)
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
