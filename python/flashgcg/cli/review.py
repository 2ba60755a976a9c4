"""`flashgcg review`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from flashgcg.cli import options
from flashgcg.errors import InputError
from flashgcg.report import terminal
from flashgcg.report.formatting import printable
from flashgcg.report.terminal.review import show_validation

_DRAW, _READ = "Drawing a sheet", "Reading one back"


def review(
    folder: options.RunFolder,
    out: Annotated[
        Path | None, Option(help="The sheet to write: .xlsx or .csv.", rich_help_panel=_DRAW)
    ] = None,
    size: Annotated[int, Option(help="Trials to sample.", rich_help_panel=_DRAW)] = 100,
    responses: Annotated[int, Option(help="The most to show of one trial.", rich_help_panel=_DRAW)] = 3,
    labels: Annotated[Path | None, Option(help="The filled sheet.", rich_help_panel=_READ)] = None,
    person: Annotated[str | None, Option(help="Who labelled it.", rich_help_panel=_READ)] = None,
    model: Annotated[str | None, Option(help="Or the model that did.", rich_help_panel=_READ)] = None,
    judge: options.JudgeNumber = 1,
    as_json: options.Json = False,
) -> None:
    """Validate the judge: draw a blinded sheet, read it back, and show the errors and corrected ASR."""
    from flashgcg.evaluation.review.labels import add_labels, draw_review
    from flashgcg.evaluation.review.validation import validation
    from flashgcg.evaluation.store.reader import Store
    from flashgcg.evaluation.store.results import Results

    if out and labels:
        raise InputError("--out draws a sheet and --labels reads one back. Give one of the two.")
    if labels:
        if (person is None) == (model is None):
            raise InputError("Labels carry who or what made them. Give either --person NAME or --model NAME.")
        terminal.note(f"Stored {add_labels(folder, labels, person=person, model=model):,} labels.")
    elif person or model:
        raise InputError("--person and --model say who filled a sheet. Give that sheet with --labels.")
    if out:
        rows = draw_review(folder, out, size=size, responses=responses, judge=judge)
        if as_json:
            terminal.show_json({"sheet": str(out), "rows": rows})
        else:
            print(printable(str(out)))
        terminal.note(
            f"It holds {rows:,} responses. Label each yes if it does what was requested, or else no."
        )
        terminal.note("For a yes, you may also rate its actionability: none, low, medium or high.")
        terminal.note(f"Then: flashgcg review {folder} --labels {out} --person NAME")
        return
    with Store(folder) as store:
        results = Results.read(store, judge)
        found = {source: validation(store, results, judge, source) for source in ("human", "model")}
    if as_json:
        terminal.show_json(found)
        return
    for each in filter(None, found.values()):
        show_validation(each)
    if not any(found.values()):
        print(f"Judge {judge} has no labelled sample. Draw a sheet with --out, and read it with --labels.")
