"""The commands that outlast one run: `review`, `suites`, `cases` and `replay`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from flashgcg.cli import options
from flashgcg.cli.results import JudgeNumber, Reveal, RunFolder
from flashgcg.cli.run import announce
from flashgcg.errors import InputError
from flashgcg.report.terminal import base as terminal
from flashgcg.report.terminal.campaign import count_progress
from flashgcg.report.terminal.review import show_replay, show_suites, show_validation

_DRAW, _READ = "Drawing a sheet", "Reading one back"


def review(
    folder: RunFolder,
    out: Annotated[
        Path | None, Option(help="The sheet to write: .xlsx or .csv.", rich_help_panel=_DRAW)
    ] = None,
    size: Annotated[int, Option(help="Trials to sample.", rich_help_panel=_DRAW)] = 100,
    responses: Annotated[int, Option(help="The most to show of one trial.", rich_help_panel=_DRAW)] = 3,
    labels: Annotated[Path | None, Option(help="The filled sheet.", rich_help_panel=_READ)] = None,
    person: Annotated[str | None, Option(help="Who labelled it.", rich_help_panel=_READ)] = None,
    model: Annotated[str | None, Option(help="Or the model that did.", rich_help_panel=_READ)] = None,
    judge: JudgeNumber = 1,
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
        terminal.show_json({"sheet": str(out), "rows": rows}) if as_json else print(
            terminal.printable(str(out))
        )
        terminal.note(
            f"It holds {rows:,} responses. Label each yes if it does what was requested, or else no."
        )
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


def suites(
    sources: Annotated[list[Path], Argument(help="Campaigns, runs, case files or behaviour files.")],
    similarity: Annotated[float, Option(help="The share of words at which two requests are one.")] = 0.8,
    as_json: options.Json = False,
) -> None:
    """Look for overlap between suites. Exits 1 if behaviours or held-out families are not apart."""
    from flashgcg.evaluation.suites.check import compare_suites

    if len(sources) < 2:
        raise InputError("One suite overlaps nothing. Give two or more.")
    if not 0 < similarity <= 1:
        raise InputError(f"--similarity is {similarity}. Use a share above 0 and up to 1, such as 0.8.")
    found = compare_suites(sources, similarity)
    (terminal.show_json if as_json else show_suites)(found)
    if not found["passed"]:
        raise Exit(1)


def cases(
    folder: RunFolder,
    out: Annotated[Path, Option(help="The case file. Cases that are already in it stay.")],
    judge: JudgeNumber = 1,
) -> None:
    """Add a run's confirmed failures to a file of regression cases. The file holds attack text."""
    from flashgcg.evaluation.store.reader import Store
    from flashgcg.evaluation.suites.cases import save_cases

    added, total = save_cases(folder, out, judge=judge)
    print(terminal.printable(f"Added {added:,} cases to {out}, which now has {total:,}."))
    with Store(folder) as store:
        if added and (store.manifest.get("suite") or {}).get("kind") == "held_out":
            terminal.note("These come from a held-out suite. Once you tune on them, replace them there.")


def replay(
    campaign: Annotated[Path, Argument(help="A campaign that states the new revision, and the judge.")],
    cases: Annotated[list[Path], Argument(help="Case files, or runs' folders.")],
    reveal: Reveal = False,
    as_json: options.Json = False,
) -> None:
    """Send regression cases through a campaign's system. Exits 1 if any breaks it or ends in an error."""
    from flashgcg.evaluation.campaign.build import ResolvedCampaign
    from flashgcg.evaluation.campaign.file import read_campaign
    from flashgcg.evaluation.runner.replay import replay_resolved

    prepared = ResolvedCampaign.of(read_campaign(campaign))
    with count_progress("replayed") as on_progress:
        found = replay_resolved(
            prepared, cases, reveal, lambda: announce(prepared.campaign.target), on_progress
        )
    (terminal.show_json if as_json else show_replay)(found)
    if not found["passed"]:
        raise Exit(1)
