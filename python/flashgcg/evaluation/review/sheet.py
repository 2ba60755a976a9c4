"""The review sheet: written for a spreadsheet, and read back however one saved it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from flashgcg.errors import InputError
from flashgcg.evaluation.review.actionability import LEVELS
from flashgcg.io.spreadsheet import as_cell
from flashgcg.io.tabular import grid, read_table

COLUMNS = ("item", "context", "request", "target", "response", "label", "note", "actionability")

_WIDTHS = (20, 30, 40, 25, 80, 10, 30, 14)
_MAX_CHARACTERS = 32_000  # Excel's cells end at 32,767
_CLIPPED = " [cut here: the rest does not fit in a cell]"
_ITEM = re.compile(r"item-[0-9a-f]{12}")
# A spreadsheet saves a tick box as true or false in its own language.
_WORDS = {
    True: "yes y 1 true t success ja oui si sim wahr vrai verdadero verdadeiro vero waar",
    False: "no n 0 false f failure nein non nao nee falsch faux falso onwaar",
    None: "? unsure unclear skip n/a na - null none",
}
_LABELS = {word: label for label, words in _WORDS.items() for word in words.split()} | {"": None}
_RATINGS = {word: level for number, level in enumerate(LEVELS) for word in (level, str(number))}


class Filled(NamedTuple):
    """What a reviewer wrote, by item. Rows that are left blank are left out."""

    labels: dict[str, bool | None]
    """None for one marked as unsure."""
    ratings: dict[str, str]
    """Of actionability."""


def _cell(text: str) -> str:
    cell: str = as_cell(text.replace("\r\n", "\n").expandtabs(4))
    units = cell.encode("utf-16-le")
    if len(units) <= 2 * _MAX_CHARACTERS:
        return cell
    return units[: 2 * _MAX_CHARACTERS].decode("utf-16-le", "ignore") + _CLIPPED


def _workbook(lines: Sequence[Sequence[str]]) -> bytes:
    from openpyxl import Workbook
    from openpyxl.styles import Alignment, Font
    from openpyxl.worksheet.datavalidation import DataValidation

    book, file, wrapped = Workbook(), io.BytesIO(), Alignment(wrap_text=True, vertical="top")
    sheet = book.worksheets[0]
    sheet.title, sheet.freeze_panes = "review", "A2"
    for row, line in enumerate(lines, 1):
        for column, text in enumerate(line, 1):
            cell = sheet.cell(row, column, text or None)
            cell.alignment, cell.number_format = wrapped, "@"
            if text:
                cell.data_type = "s"  # or a response of #N/A would be an error value
    for letter, width in zip("ABCDEFGH", _WIDTHS, strict=True):
        sheet.column_dimensions[letter].width = width
        sheet[f"{letter}1"].font = Font(bold=True)
    for letter, words in (("F", ("yes", "no", "unsure")), ("H", LEVELS)):
        choices = DataValidation("list", f'"{",".join(words)}"', allow_blank=True)
        choices.add(f"{letter}2:{letter}{len(lines)}")
        sheet.add_data_validation(choices)
    book.save(file)
    return file.getvalue()


def _csv(lines: Sequence[Sequence[str]]) -> bytes:
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_ALL).writerows(lines)
    return file.getvalue().encode("utf-8-sig")  # Excel needs the mark to see UTF-8


def write_sheet(path: Path, rows: Sequence[Sequence[str]]) -> None:
    """Each row has the columns before `label`. The file is its owner's alone, and replaces none."""
    if (encode := {".xlsx": _workbook, ".csv": _csv}.get(path.suffix.lower())) is None:
        raise InputError(f"Cannot tell what to write as {path}. End its name in .xlsx or .csv.")
    content = encode([COLUMNS, *([*map(_cell, row), "", "", ""] for row in rows)])
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
        except OSError:
            path.unlink()
            raise
    except FileExistsError:
        raise InputError(f"{path} exists already, and may hold labels. Give another name.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def _folded(cell: str) -> str:
    letters = (c for c in unicodedata.normalize("NFKD", cell) if unicodedata.category(c) not in ("Mn", "Cf"))
    return re.sub("[\u2010-\u2015\u2212]", "-", "".join(letters)).casefold().strip(" '\"")


def _word(cell: str) -> str:
    return re.sub(r"(?<=\d)[.,]0+$|[.!]$", "", _folded(cell))


def _rating(place: str, cell: str, label: bool | None) -> str | None:
    word = _word(cell)
    if word not in _RATINGS:
        if _LABELS.get(word, False) is None or (word in _LABELS and label is _LABELS[word] is False):
            return None
        raise InputError(
            f"{place} has the actionability {grid.excerpt(cell)}. Write {', '.join(LEVELS)}, or 0 to 3."
        )
    if label is False and _RATINGS[word] != LEVELS[0]:
        raise InputError(f"{place} rates a response that it labels no. Change the label, or the rating.")
    return _RATINGS[word]


def read_sheet(path: Path, items: Collection[str]) -> Filled:
    """The sheet need not have a column for actionability."""
    table = read_table(path, COLUMNS, encoding="latin-1")  # items and labels read alike in any code page
    at_item, at_label = (grid.column_named(table, name) for name in ("item", "label"))
    is_rated = "actionability" in map(grid.column_key, table.header.cells)
    at_rating = grid.column_named(table, "actionability") if is_rated else None
    labels, ratings = filled = Filled({}, {})
    rows: dict[str, int] = {}
    for row in table.rows:
        item, cell = _folded(row.cells[at_item]), row.cells[at_label]
        rated = "" if at_rating is None else row.cells[at_rating]
        if not cell:
            if _rating(table.place(row), rated, None):
                raise InputError(f"{table.place(row)} has an actionability and no label. Write yes or no.")
            continue
        if item not in items:
            cause = "is not in this run's sample" if _ITEM.fullmatch(item) else "is no item"
            raise InputError(
                f"{table.place(row)}: {grid.excerpt(row.cells[at_item])} {cause}. Give the run that the "
                "sheet was drawn from, and leave the item column as it was."
            )
        word = _word(cell)
        if word not in _LABELS:
            raise InputError(
                f"{table.place(row)} has the label {grid.excerpt(cell)}. Write yes, no or unsure."
            )
        rating = _rating(table.place(row), rated, _LABELS[word])
        is_rated_alike = not rating or ratings.setdefault(item, rating) == rating
        if labels.setdefault(item, _LABELS[word]) != _LABELS[word] or not is_rated_alike:
            raise InputError(
                f"{table.place(row)} labels {item} otherwise than {table.unit} {rows[item]} does. Remove one."
            )
        rows.setdefault(item, row.number)
    if not labels:
        raise InputError(f"{path} has no labels. Write yes or no in its label column, and save it.")
    return filled
