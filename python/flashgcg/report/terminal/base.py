"""Lines, fields and tables. Users' text is only ever text."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from flashgcg.report.formatting import printable

_UNLIMITED_WIDTH = 2**30


def note(text: str) -> None:
    """One line on standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def show_json(content: Any) -> None:
    """A result as JSON, alone on standard output."""
    print(json.dumps(content, indent=2))


def show_fields(fields: Mapping[str, object]) -> None:
    """A name and its value on each line."""
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{width}}  {printable(str(value))}")


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> None:
    """`right` lists the columns to align to the right."""
    table = Table(box=None, padding=(0, 2, 0, 0))
    for at, title in enumerate(header):
        table.add_column(Text(printable(title)), justify="right" if at in right else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # Rows are never wrapped or cut to fit a window, so that each stays one line of a log.
    for line in Console(width=_UNLIMITED_WIDTH).render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())
