"""Excel workbooks, as the text that their cells show."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError, first_line
from flashgcg.io.files import MAX_BYTES
from flashgcg.io.tabular import grid

_MAX_PARTS = 10_000
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"')
_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f]|005[Ff])_")  # how a control character is stored


def read_workbook(path: Path, raw: bytes, names: Collection[str], sheet: str | None) -> grid.Table:
    """The named sheet, or else the one sheet that has the columns in `names`."""
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no text
            _require_modest(path, archive)
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True, keep_links=False)
            chosen = _choose_sheet(path, book.worksheets, names, sheet)
            source = archive.read(chosen._worksheet_path)
            # Rows that end in a filled cell can be counted long before they can be parsed.
            if source.count(b"</c></row>") > grid.MAX_ROWS + grid.MAX_TITLE_ROWS + 1:
                raise grid.over_limit(path, f"{grid.MAX_ROWS:,} rows")
            lines = _fill_merged(_lines(chosen), _MERGED.findall(source))
            return grid.to_table(path, grid.filled_rows(path, lines), names, separated=False)
    except InputError:
        raise
    except Exception as error:  # a damaged workbook fails in zipfile, zlib, the XML parser or openpyxl
        raise InputError(
            f"{path} is not a readable xlsx workbook ({first_line(error)}). Save it again as xlsx or CSV."
        ) from error


def _require_modest(path: Path, archive: zipfile.ZipFile) -> None:
    """Before any XML is parsed, which is the slow part."""
    parts = archive.infolist()
    if len(parts) > _MAX_PARTS or sum(part.file_size for part in parts) > MAX_BYTES:
        raise grid.over_limit(path, f"{MAX_BYTES // 2**20} MB once unpacked")
    elements = 0
    for part in parts:
        if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("its compression is not a workbook's")
        with archive.open(part) as file:
            content = file.read(part.file_size + 1).replace(b"\0", b"")
        if content.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"<"):
            elements += content.count(b"<") - content.count(b"</")
    if elements > grid.MAX_CELLS:
        raise grid.over_limit(path, f"{grid.MAX_CELLS:,} cells")


def _choose_sheet(path: Path, sheets: list[Any], names: Collection[str], wanted: str | None) -> Any:
    if wanted is not None:
        for sheet in sheets:
            if sheet.title.casefold() == wanted.casefold():
                return sheet
        titles = grid.listed([sheet.title for sheet in sheets])
        raise InputError(f"{path} has no sheet {grid.excerpt(wanted)}. Use one of: {titles}.")

    def fit(sheet: Any) -> int:
        top = list(islice(grid.filled_rows(path, _lines(sheet)), grid.MAX_TITLE_ROWS + 1))
        return min(2, grid.known_names(grid.find_header(top, names), names)) if top else -1

    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    fits = [fit(sheet) for sheet in visible] if len(visible) > 1 else [0]
    best = [sheet for sheet, value in zip(visible, fits, strict=True) if value == max(fits)]
    if len(best) > 1 and max(fits) > 0:
        titles = grid.listed([sheet.title for sheet in best])
        raise InputError(f"{path} has a table on each of the sheets {titles}. Name one with `sheet`.")
    return best[0]


def _lines(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # the stated size may be wrong, and would cut rows off
    for row in sheet.iter_rows():
        yield ["" if cell.value is None else _shown(cell) for cell in row]


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if digits := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format):  # 0042, 1.50 and 15%
        shown = f"{value * (100 if digits[3] else 1):.{len(digits[2] or '')}f}"
        return shown.zfill(len(digits[0].rstrip("%"))) + digits[3]
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _fill_merged(lines: Iterator[list[str]], ranges: list[bytes]) -> Iterator[list[str]]:
    """A cell merged down over several rows, as a category often is, belongs to each of them."""
    from openpyxl.worksheet.cell_range import CellRange

    starts: dict[int, list[CellRange]] = {}
    for merged in (CellRange(text.decode()) for text in ranges):
        starts.setdefault(merged.min_row, []).append(merged)
    running: dict[int, tuple[int, str]] = {}  # column to last row and text
    for number, line in enumerate(lines, 1):
        running = {column: entry for column, entry in running.items() if entry[0] >= number}
        if any(line):
            for column, (_, text) in running.items():
                line.extend([""] * (column + 1 - len(line)))
                line[column] = text
        for merged in starts.get(number, ()):
            if merged.min_col <= len(line):
                running[merged.min_col - 1] = (merged.max_row, line[merged.min_col - 1])
        yield line
