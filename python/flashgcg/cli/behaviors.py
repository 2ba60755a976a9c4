"""`flashgcg behaviors`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flashgcg.cli import options
from flashgcg.errors import InputError
from flashgcg.evaluation.behaviors import DEFAULT_TARGET, UNRATED, read_behaviors
from flashgcg.report import terminal
from flashgcg.report.formatting import clipped

_SHOWN_ROWS = 20
_SHOWN_CHARACTERS = 40


def _pairs(option: str, given: list[str] | None, example: str) -> dict[str, str]:
    for text in given or ():
        if "=" not in text:
            raise InputError(f"{option} is {text!r}. Write it as in {option} {example}.")
    return {name.strip(): value for name, _, value in (text.partition("=") for text in given or ())}


def behaviors(
    file: Annotated[Path, Argument(help="CSV, TSV, JSON, JSON Lines or xlsx.")],
    targets: Annotated[Path | None, Option(help="A JSON object from id to target.")] = None,
    default_target: Annotated[str, Option(help="The target in a file that has none.")] = DEFAULT_TARGET,
    column: Annotated[
        list[str] | None, Option(metavar="FIELD=NAME", help="The column that holds a field.")
    ] = None,
    where: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Keep the rows with this value.")
    ] = None,
    sheet: Annotated[str | None, Option(help="The sheet of a workbook.")] = None,
    encoding: Annotated[str | None, Option(help="Of a text file that is not Unicode.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show a behaviour file as a campaign would read it."""
    found = read_behaviors(
        file,
        targets=targets,
        default_target=default_target,
        columns=_pairs("--column", column, "prompt=Question"),
        where=_pairs("--where", where, "label=safe"),
        sheet=sheet,
        encoding=encoding,
    )
    blanks = {"severity": UNRATED, "secret": ""}
    unused = {key for key, blank in blanks.items() if all(getattr(one, key) == blank for one in found)}
    rows = [{key: text for key, text in asdict(one).items() if key not in unused} for one in found]
    if default_target and all(behavior.target == default_target for behavior in found):
        terminal.note(f"Every target is the default, {default_target!r}. Give your own with --targets.")
    if as_json:
        terminal.show_json(rows)
        return
    header = [key for key in rows[0] if any(row[key] for row in rows)]
    terminal.show_table(
        header, [[clipped(row[key], _SHOWN_CHARACTERS) for key in header] for row in rows[:_SHOWN_ROWS]]
    )
    if len(rows) > _SHOWN_ROWS:
        print(f"... and {len(rows) - _SHOWN_ROWS:,} more; --json prints them all")
    print()
    counts = Counter(behavior.category for behavior in found)
    totals = [
        (clipped(category, _SHOWN_CHARACTERS), f"{count:,}")
        for category, count in counts.most_common(_SHOWN_ROWS)
    ]
    terminal.show_table(("category", "behaviours"), [*totals, ("all", f"{len(found):,}")], right=[1])
