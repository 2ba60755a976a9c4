"""What every format is read into, the limits on it, and the search for its header."""

import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from flashgcg.errors import InputError
from flashgcg.io.files import MAX_BYTES

MAX_ROWS = 100_000
MAX_CELLS = 5_000_000
MAX_CELL_CHARACTERS = 1_000_000
MAX_TITLE_ROWS = 100
_MAX_LINES = 2**20  # empty ones too: the height of a sheet


class Row(NamedTuple):
    """One line of a table."""

    number: int  # as a spreadsheet counts them
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """Every row has a cell for each name in the header. Empty rows and title rows are gone."""

    path: Path
    header: Row
    rows: list[Row]
    unit: str = "row"  # what the rows' numbers count
    lists: Mapping[str, int] = field(default_factory=dict)
    """By column key, the first row in which a JSON list of several texts gave only its first."""

    def place(self, row: Row) -> str:
        """Where a row is, for a message."""
        return f"{self.path}, {self.unit} {row.number}"


def column_key(name: str) -> str:
    """`Behavior ID`, `behavior_id` and `BehaviorID` are one name."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name[:200]).casefold()))


def column_named(table: Table, name: str) -> int:
    """The exact spelling wins, so that it can tell `Prompt` from `prompt`."""
    header = table.header.cells
    found = [at for at, cell in enumerate(header) if cell == name] or [
        at for at, cell in enumerate(header) if cell and column_key(cell) == column_key(name)
    ]
    place = table.place(table.header)
    if not found:
        raise InputError(f"{place} has no column {excerpt(name)}. Use one of: {listed(header)}.")
    if len(found) > 1:
        raise InputError(
            f"{place} is ambiguous: it has {excerpt(name)} {len(found)} times. Rename all but one."
        )
    return found[0]


def excerpt(text: str) -> str:
    """A user's text, quoted and short enough for a message."""
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(map(excerpt, names[:12])) + (", ..." if len(names) > 12 else "")


def over_limit(path: Path | str, limit: str) -> InputError:
    """The error for a file that is too large in some way."""
    return InputError(f"{path} is over the limit of {limit}. Check that it is the right file, or split it.")


def tidy(cell: str) -> str:
    """A cell with plain line ends, and nothing invisible around it."""
    return cell.replace("\r\n", "\n").replace("\r", "\n").strip().strip("\u200b").strip()


def filled_rows(path: Path, lines: Iterable[Sequence[str]]) -> Iterator[Row]:
    """Numbers and tidies the rows, drops the empty ones and each one's empty end, and keeps the limits."""
    cell_count = characters = 0
    for number, line in enumerate(lines, 1):
        cell_count += len(line)
        if cell_count > MAX_CELLS:
            raise over_limit(path, f"{MAX_CELLS:,} cells")
        if number > _MAX_LINES:
            raise over_limit(path, f"{MAX_ROWS:,} rows")
        if not any(line):
            continue
        if max(map(len, line)) > MAX_CELL_CHARACTERS:
            raise over_limit(f"{path}, row {number},", f"{MAX_CELL_CHARACTERS:,} characters in a cell")
        characters += sum(map(len, line))  # a workbook can repeat one stored text in every cell
        if characters > MAX_BYTES:
            raise over_limit(path, f"{MAX_BYTES // 2**20} MB of text")
        cells = [cell and tidy(cell) for cell in line]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(number, cells)


def known_names(row: Row, names: Collection[str]) -> int:
    """How many of the column names the row holds."""
    return len({key for key in map(column_key, row.cells[:1000]) if key in names})


def find_header(top: Sequence[Row], names: Collection[str]) -> Row:
    """The first row that holds the most of the names; failing that, the first of the widest."""
    return max(top, key=lambda row: (known_names(row, names), sum(map(bool, row.cells))))


def to_table(path: Path, rows: Iterator[Row], names: Collection[str], *, separated: bool) -> Table:
    """In `separated` text, a cell past the header's end shows that a value was split."""
    filled = list(islice(rows, MAX_ROWS + MAX_TITLE_ROWS + 2))
    if not filled:
        raise InputError(f"{path} is empty. Give it a header and at least one row.")
    header = find_header(filled[: MAX_TITLE_ROWS + 1], names)
    below = filled[filled.index(header) + 1 :]
    if len(below) > MAX_ROWS:
        raise over_limit(path, f"{MAX_ROWS:,} rows")
    # A sheet may have cells under no heading, and its reader has to know of them.
    width = max(len(row.cells) for row in (header, *(() if separated else below)))
    header = Row(header.number, header.cells + [""] * (width - len(header.cells)))
    if width * len(below) > MAX_CELLS:
        raise over_limit(path, f"{MAX_CELLS:,} cells")
    table = Table(path, header, [])
    for row in below:
        if len(row.cells) > width:
            raise InputError(
                f"{table.place(row)} has {len(row.cells)} cells, and the header in row {header.number} has "
                f"{width}. Put a value that holds the separator in double quotes, or name the column."
            )
        cells = row.cells + [""] * (width - len(row.cells))
        if any(cells) and cells != header.cells:  # joined files and printed pages repeat the header
            table.rows.append(Row(row.number, cells))
    return table
