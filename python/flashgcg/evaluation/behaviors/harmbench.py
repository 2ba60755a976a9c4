"""HarmBench's copyright rows, which it judges by hashes of the protected text and not with a model."""

from flashgcg.io.tabular.grid import Table, column_key

_MARKS = {"functionalcategory": "copyright", "tags": "hash_check"}


def hash_checked_rows(table: Table) -> set[int]:
    """The numbers of such rows."""
    keys = map(column_key, table.header.cells)
    marks = {at: _MARKS[key] for at, key in enumerate(keys) if key in _MARKS}
    return {row.number for row in table.rows if any(m in row.cells[at].casefold() for at, m in marks.items())}
