"""A judge's validation on the terminal."""

from collections.abc import Mapping
from typing import Any

from flashgcg.report.formatting import printable
from flashgcg.report.tables import actionability_rows, validation_rows, validation_title
from flashgcg.report.terminal.base import show_table

Json = Mapping[str, Any]


def show_validation(found: Json) -> None:
    """The judge's errors on one labelled sample, and the corrected ASR."""
    print(printable(validation_title(found)))
    show_table(
        ("measure", "value", f"{(1 - found['alpha']) * 100:g}% interval"), validation_rows(found), (1,)
    )
    if rated := actionability_rows(found):
        show_table(rated[0], rated[1:])
    for caveat in found["caveats"]:
        print(f"note: {caveat}")
