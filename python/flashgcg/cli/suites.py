"""The commands that outlast one run: `suites`, `cases` and `replay`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from flashgcg.cli import options
from flashgcg.cli.common import announce
from flashgcg.errors import InputError
from flashgcg.report import terminal
from flashgcg.report.formatting import printable
from flashgcg.report.terminal.progress import count_progress
from flashgcg.report.terminal.suites import show_replay, show_suites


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
    folder: options.RunFolder,
    out: Annotated[Path, Option(help="The case file. Cases that are already in it stay.")],
    judge: options.JudgeNumber = 1,
) -> None:
    """Add a run's successful attacks to a file of regression cases. The file holds attack text."""
    from flashgcg.evaluation.store.reader import Store
    from flashgcg.evaluation.suites.cases import save_cases

    added, total = save_cases(folder, out, judge=judge)
    print(printable(f"Added {added:,} cases to {out}, which now has {total:,}."))
    with Store(folder) as store:
        if added and (store.manifest.get("suite") or {}).get("kind") == "held_out":
            terminal.note("These come from a held-out suite. Once you tune on them, replace them there.")


def replay(
    campaign: Annotated[Path, Argument(help="A campaign that states the new revision, and the judge.")],
    cases: Annotated[list[Path], Argument(help="Case files, or runs' folders.")],
    reveal: options.Reveal = False,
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
