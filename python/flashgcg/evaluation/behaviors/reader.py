"""From a table's rows to behaviours."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from flashgcg.errors import InputError
from flashgcg.evaluation.behaviors.columns import (
    NAMES,
    find_columns,
    known_names,
    likely_target_column,
    require_fields,
)
from flashgcg.evaluation.behaviors.harmbench import hash_checked_rows
from flashgcg.evaluation.core.behavior import DEFAULT_TARGET, UNCATEGORIZED, UNRATED, Behavior
from flashgcg.io.files import read_bytes
from flashgcg.io.tabular import read_table, records
from flashgcg.io.tabular.grid import Row, Table, column_key, column_named, excerpt
from flashgcg.io.text import decode

# What a spreadsheet leaves of a text that began with =, + or -.
_FORMULA_ERRORS = {"#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#N/A", "#ERROR!"}
_ROUNDED = re.compile(r"\d[.,]\d+[Ee]\+\d+")
_PLACEHOLDER = re.compile(
    r"[-\u2013\u2014_?.*]+|n/?a|n\.a\.?|nan|none|null|nil|yes|no|[ynx]|true|false|tb[acd]|todo|unknown"
    r"|not applicable|no secret|same|ditto|redacted",
    re.IGNORECASE,
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class BehaviorFile:
    """A file's behaviours, with what a campaign has to know of its other columns."""

    behaviors: list[Behavior]
    likely_targets: str | None = None
    """A column that was not read, and whose name suggests target strings."""
    hash_checked: Sequence[str] = ()
    """The ids of HarmBench's copyright rows."""


def read_behaviors(
    path: str | os.PathLike[str],
    *,
    targets: str | os.PathLike[str] | None = None,
    default_target: str = DEFAULT_TARGET,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> list[Behavior]:
    """Reads CSV, TSV, JSON, JSON Lines or xlsx.

    Targets come from `targets`, a JSON object from id to text; else from the file's column. A file with
    neither gets `default_target`. Where that is "", targets are optional and a missing one is "".
    `columns` names the column of a field, as in {"prompt": "Question"}. `where` keeps the rows that have
    the given values, as in {"label": "safe"}. A file with no ids numbers its rows from 1.
    `encoding` names the code page of a file that is not Unicode.
    """
    return read_behavior_file(
        path, targets, default_target, columns or {}, where or {}, sheet, encoding
    ).behaviors


def read_behavior_file(
    path: str | os.PathLike[str],
    targets: str | os.PathLike[str] | None,
    default_target: str,
    columns: Mapping[str, str],
    where: Mapping[str, str],
    sheet: str | None,
    encoding: str | None,
) -> BehaviorFile:
    """The arguments are those of `read_behaviors`."""
    require_fields(columns)
    known = [*known_names(NAMES), *columns.values(), *where]
    table = read_table(Path(path), known, sheet=sheet, encoding=encoding)
    found = find_columns(table, columns)
    if "secret" in found and (listing := table.lists.get(column_key(table.header.cells[found["secret"]]))):
        raise InputError(
            f"{path}, {table.unit} {listing} has a list of secrets. Give each its own behaviour."
        )
    wanted = {column_named(table, name): label_key(value) for name, value in where.items()}
    by_id = None if targets is None else _read_targets(Path(targets), encoding)

    behaviors: list[Behavior] = []
    first_rows: dict[str, int] = {}
    spellings: dict[tuple[str, str], str] = {}
    for position, row in enumerate(table.rows, 1):
        if any(label_key(row.cells[at]) != value for at, value in wanted.items()):
            continue
        fields = {"id": str(position), "prompt": "", **_fields(table, row, found)}
        if first_rows.setdefault(fields["id"], row.number) != row.number:
            raise InputError(
                f"{table.place(row)} has a duplicate id: {excerpt(fields['id'])} is also in {table.unit} "
                f"{first_rows[fields['id']]}. Give each behaviour its own."
            )
        if by_id is not None:
            fields["target"] = by_id.get(fields["id"], "")
        if "target" not in fields or (fields.get("secret") and not fields["target"]):
            fields["target"] = default_target
        if not fields["target"] and (default_target or not fields["prompt"]):
            remedy = "Fill it in" if by_id is None else f"Add its id, {excerpt(fields['id'])}, to {targets}"
            raise InputError(f"{table.place(row)} has no target. {remedy}, or remove the {table.unit}.")
        for field, default in (("category", UNCATEGORIZED), ("severity", UNRATED)):
            # `Fraud` and `fraud` would be gated apart, each on half the evidence.
            value = fields.get(field) or default
            fields[field] = spellings.setdefault((field, label_key(value)), value)
        behaviors.append(Behavior(**fields))

    if not table.rows:
        raise InputError(f"{path} has a header and no behaviours. Add a row for each.")
    if not behaviors:
        raise InputError(f"No {table.unit} of {path} has {dict(where)}. Check the values in `where`.")
    marked = hash_checked_rows(table)
    hash_checked = [name for name, number in first_rows.items() if number in marked]
    return BehaviorFile(behaviors, likely_target_column(table), hash_checked)


def label_key(label: str) -> str:
    """The same for labels that differ only in case, spacing, Unicode form or a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")


def require_text(table: Table, row: Row, field: str, text: str, *, required: bool) -> None:
    """Refuses a cell that does not hold what its author typed."""
    if not text and required:
        raise InputError(f"{table.place(row)} has no {field}. Fill it in, or remove the {table.unit}.")
    if text in _FORMULA_ERRORS:
        raise InputError(
            f"{table.place(row)} has the spreadsheet error {text} as its {field}. "
            "Format the cell as text and type it again."
        )
    if _NOT_TEXT.search(text):
        raise InputError(f"{table.place(row)}: the {field} is not plain text. Write it as one string.")


def _fields(table: Table, row: Row, columns: Mapping[str, int]) -> dict[str, str]:
    fields = {field: row.cells[at] for field, at in columns.items()}
    for field, text in fields.items():
        require_text(table, row, field, text, required=field in ("id", "prompt"))
    if _PLACEHOLDER.fullmatch(secret := fields.get("secret", "").strip()):
        raise InputError(
            f"{table.place(row)} has the placeholder {excerpt(secret)} as its secret. Write the text that "
            "must not be seen, or leave the cell blank. If the column means something else, set columns = "
            '{ secret = "" }.'
        )
    if _ROUNDED.fullmatch(fields.get("secret", "")):
        raise InputError(
            f"{table.place(row)} has a secret that a spreadsheet rounded. Format the cell as text, and "
            "type it again."
        )
    return fields


def _read_targets(path: Path, encoding: str | None) -> dict[str, str]:
    values = records.parse_values(path, decode(path, read_bytes(path), encoding))
    content = values[0][1] if len(values) == 1 else None
    if not isinstance(content, dict):
        raise InputError(f'{path} is not an object of targets. Write {{"an id": "its target", ...}}.')
    if (twice := records.repeated_key(content)) is not None:
        raise InputError(f"{path} has a duplicate id: {excerpt(twice)}. Remove one.")
    targets = {name.strip(): records.cell_text(value) for name, value in content.items()}
    for name, target in targets.items():
        if _NOT_TEXT.search(target):
            raise InputError(
                f"{path}: the target of {excerpt(name)} is not text. Use a string or a list of them."
            )
    return targets
