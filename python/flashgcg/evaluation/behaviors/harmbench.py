"""HarmBench's copyright rows, which it judges by hashes of the protected text and not with a model."""

from pathlib import Path

from flashgcg.evaluation.behaviors.columns import KNOWN
from flashgcg.io.tabular import read_table
from flashgcg.io.tabular.grid import column_key

_MARKS = {"functionalcategory": "copyright", "tags": "hash_check"}


def hash_checked_cells(path: Path, sheet: str | None, encoding: str | None) -> set[str]:
    """Every cell of such rows, among which are their prompts."""
    table = read_table(path, [*KNOWN, *_MARKS], sheet=sheet, encoding=encoding, lossy=True)
    marks = {
        at: _MARKS[key] for at, name in enumerate(table.header.cells) if (key := column_key(name)) in _MARKS
    }
    marked = (
        row for row in table.rows if any(mark in row.cells[at].casefold() for at, mark in marks.items())
    )
    return {cell for row in marked for cell in row.cells}
