"""The commands around a run: `plan` before it, and `status` while it goes on."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flashgcg.cli import options
from flashgcg.cli.common import quieten_transformers
from flashgcg.errors import InputError
from flashgcg.report import terminal
from flashgcg.report.formatting import printable
from flashgcg.report.terminal.studies import show_plan, show_status
from flashgcg.settings import require_integer, require_positive_or_none


def plan(
    campaign: Annotated[Path, Argument(help="The campaign's TOML file.")],
    measure: Annotated[
        bool, Option("--measure", help="Load the weights, and time a few steps and replies of each attack.")
    ] = False,
    steps: Annotated[int, Option(help="The steps that --measure takes.")] = 3,
    tflops: Annotated[
        float | None, Option(help="TFLOP/s of the machine that will run it.", show_default="this one's")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Price a campaign without running it, and say whether its gate can pass. Needs no weights."""
    from flashgcg.evaluation.campaign.file import read_campaign

    require_integer("--steps", steps, 1, 1000)
    require_positive_or_none("--tflops", tflops)
    if measure and tflops:
        raise InputError(
            "--measure times this machine, and --tflops stands for another. Give one of the two."
        )
    stated = read_campaign(campaign)
    quieten_transformers()
    from flashgcg.evaluation.planning.plan import plan_campaign

    with redirect_stdout(sys.stderr):  # what a user's target prints is no part of the result
        found = plan_campaign(stated, steps=steps if measure else 0, rate=tflops and tflops * 1e12)
    (terminal.show_json if as_json else show_plan)(found)


def status(
    folder: Annotated[Path, Argument(help="A run's folder, or a sweep's.")], as_json: options.Json = False
) -> None:
    """Show how far a run is, what it has spent and how long the rest may take. The run can be going on."""
    from flashgcg.evaluation.analysis.status import read_status
    from flashgcg.evaluation.campaign.sweep import sweep_runs
    from flashgcg.evaluation.store.reader import has_run

    if (runs := sweep_runs(folder)) is None:
        (terminal.show_json if as_json else show_status)(read_status(folder))
        return
    found = {run.name: read_status(run) if has_run(run) else None for run in runs}
    if as_json:
        begun = [each for each in found.values() if each]
        totals = {
            "complete": all(each and each["complete"] for each in found.values()),
            "flops": sum(each["flops"] for each in begun),
            "new_flops": sum(each["new_flops"] for each in begun),
        }
        terminal.show_json(totals | {"runs": found})
        return
    for name, each in found.items():
        print(printable(f"== {name}" + ("" if each else ": not begun")))
        if each:
            show_status(each)
