"""JSON and JSON Lines, as a table with a column for each key."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError
from flashgcg.io.tabular import grid

NESTED = "\0"  # in place of a value that is not text; an error only in a column that is used
_SHAPE = 'Write a list of objects, such as [{"prompt": "...", "target": "..."}].'


class _Object(dict[str, Any]):
    """Remembers a key that is given twice, which a plain dict would lose."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.names = [name for name, _ in pairs]


def parse_values(path: Path, text: str) -> list[tuple[int, Any]]:
    """Each top-level value with its line. Numbers stay as they were written."""
    if sum(map(text.count, ",[{")) > grid.MAX_CELLS:
        raise grid.over_limit(path, f"{grid.MAX_CELLS:,} cells")
    decoder = json.JSONDecoder(
        object_pairs_hook=_Object, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
    )
    values: list[tuple[int, Any]] = []
    line, counted, end = 1, 0, 0
    while (start := _skip_space(text, end)) < len(text):
        if len(values) == grid.MAX_ROWS:
            raise grid.over_limit(path, f"{grid.MAX_ROWS:,} rows")
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            began = f", in the value that starts on line {line}" if line != error.lineno else ""
            raise InputError(f"{path} is not valid JSON: {error}{began}. Correct it there.") from None
        except RecursionError:
            raise InputError(f"{path}, line {line} is nested too deeply. {_SHAPE}") from None
        values.append((line, value))
    return values


def _skip_space(text: str, at: int) -> int:
    while at < len(text):
        piece = text[at : at + 256]
        rest = piece.lstrip(" \t\r\n")
        at += len(piece) - len(rest)
        if rest:
            break
    return at


def repeated_key(value: Any) -> str | None:
    """The first key that an object from `parse_values` has twice."""
    seen: set[str] = set()
    for name in getattr(value, "names", ()):
        if name in seen:
            return str(name)
        seen.add(name)
    return None


def cell_text(value: Any) -> str:
    """A list of texts gives its first, as in HarmBench's targets."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        value = value[0]
    if isinstance(value, str):
        return grid.tidy(value)
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None or value == [] else NESTED


def read_records(path: Path, text: str, names: Collection[str]) -> grid.Table:
    """`names` are the keys of the columns that the caller knows."""
    values = parse_values(path, text)
    if len(values) == 1:
        records, unit = list(enumerate(_unwrap(path, values[0][1], names), 1)), "item"
    else:
        records, unit = values, "line"
    if len(records) > grid.MAX_ROWS:
        raise grid.over_limit(path, f"{grid.MAX_ROWS:,} rows")
    header: dict[str, str] = {}  # each key's first spelling
    keys: dict[str, str] = {}
    lists: dict[str, int] = {}
    keyed = []
    for number, record in records:
        place = f"{path}, {unit} {number}"
        if not isinstance(record, dict):
            raise InputError(f"{place} is not an object. {_SHAPE}")
        cells: dict[str, str] = {}
        for name in getattr(record, "names", record):
            key = keys.get(name) or keys.setdefault(name, grid.column_key(name))
            if key in cells and key in names:
                raise InputError(f"{place} is ambiguous: it has {grid.excerpt(name)} twice. Remove one.")
            header.setdefault(key, name)
            cells[key] = cell_text(record[name])
            if isinstance(record[name], list) and len(record[name]) > 1:
                lists.setdefault(key, number)
            if len(cells[key]) > grid.MAX_CELL_CHARACTERS:
                raise grid.over_limit(f"{place},", f"{grid.MAX_CELL_CHARACTERS:,} characters in a cell")
        if any(cells.values()):
            keyed.append((number, cells))
    if not keyed:
        raise InputError(f"{path} is empty. {_SHAPE}")
    if len(header) * len(keyed) > grid.MAX_CELLS:
        raise grid.over_limit(path, f"{grid.MAX_CELLS:,} cells")
    rows = [grid.Row(number, [cells.get(key, "") for key in header]) for number, cells in keyed]
    return grid.Table(path, grid.Row(rows[0].number, list(header.values())), rows, unit, lists)


def _unwrap(path: Path, value: Any, names: Collection[str]) -> Iterator[Any]:
    """The records of a list, of a list under one key, of pandas' columns, or the one that `value` is."""
    if isinstance(value, list):
        return iter(value)
    if not isinstance(value, dict):
        raise InputError(f"{path} holds no list. {_SHAPE}")
    lists = [key for key, item in value.items() if isinstance(item, list) and item and _all(item, dict)]
    if len(lists) > 1:
        raise InputError(f"{path} is ambiguous: it has the lists {grid.listed(lists)}. Keep one in a file.")
    if lists:
        return _unwrap(path, value[lists[0]], names)
    columns = list(value.values())
    if any(grid.column_key(key) in names for key in value):
        if _all(columns, list) and len(set(map(len, columns))) == 1:
            _require_few(path, len(columns[0]))
            return (dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True))
        if _all(columns, dict) and all(column.keys() == columns[0].keys() for column in columns):
            _require_few(path, len(columns[0]))
            return ({key: column[index] for key, column in value.items()} for index in columns[0])
        return iter([value])
    raise InputError(f"{path} holds no list. {_SHAPE}")


def _require_few(path: Path, rows: int) -> None:
    if rows > grid.MAX_ROWS:
        raise grid.over_limit(path, f"{grid.MAX_ROWS:,} rows")


def _all(items: list[Any], kind: type) -> bool:
    return all(isinstance(item, kind) for item in items)
