"""CSV, TSV and their relatives. The separator is the one that reveals the header."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from flashgcg.errors import InputError
from flashgcg.io.files import MAX_BYTES
from flashgcg.io.tabular import grid

_ONE_COLUMN = "\0"  # no text holds it
_SEPARATORS = (",", "\t", ";", "|")
_DECLARED = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)  # Excel's first line
_SAMPLE_CHARACTERS = 2**18


class _QuoteError(InputError):
    pass


def read_delimited(path: Path, text: str, names: Collection[str]) -> grid.Table:
    """`names` are the keys of the columns that the caller knows."""
    if declared := _DECLARED.match(text):
        text, separator = text[declared.end() :], declared[1]
    else:
        separator = _find_separator(path, text[:_SAMPLE_CHARACTERS], names)
    if text.count(separator) > grid.MAX_CELLS:
        raise grid.over_limit(path, f"{grid.MAX_CELLS:,} cells")

    def read(quoted: bool) -> grid.Table:
        rows = grid.filled_rows(path, _lines(path, text, separator, quoted))
        return grid.to_table(path, rows, names, separated=True)

    usual_limit = csv.field_size_limit(MAX_BYTES)
    try:
        return read(quoted=True)
    except _QuoteError:
        # Scripts write tab-separated text with no quoting, so a quote there may be plain text.
        # A doubled quote or a quoted last line of a cell shows that this file does use quoting.
        if separator not in ("\t", _ONE_COLUMN) or _uses_quoting(text):
            raise
        return read(quoted=False)
    finally:
        csv.field_size_limit(usual_limit)


def _uses_quoting(text: str) -> bool:
    return '""' in text or bool(re.search(r'^[^"\n]*"(\t|\r?$)', text, re.MULTILINE))


def _lines(path: Path, text: str, separator: str, quoted: bool) -> Iterator[list[str]]:
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=separator != " ",
        strict=True,
    )
    done = 0
    try:
        for line in reader:
            done += 1
            yield line
    except csv.Error:
        raise _QuoteError(
            f"{path}, row {done + 1} opens a double quote that does not close at the end of its cell. "
            'Close it, and write a quote inside a quoted cell as "".'
        ) from None


def _find_separator(path: Path, sample: str, names: Collection[str]) -> str:
    def fit(separator: str) -> tuple[int, int]:
        top: list[grid.Row] = []
        with suppress(_QuoteError):  # the sample may end inside a cell
            rows = grid.filled_rows(path, _lines(path, sample, separator, quoted=True))
            top.extend(islice(rows, grid.MAX_TITLE_ROWS + 1))
        if not top:
            return 0, 0
        header = grid.find_header(top, names)
        # A separator that splits rows but not the header is part of a single column's text.
        splits = len(header.cells) > 1 or separator in sample.splitlines()[header.number - 1]
        return grid.known_names(header, names), len(header.cells) if splits else 0

    return max((_ONE_COLUMN, *_SEPARATORS), key=fit)
