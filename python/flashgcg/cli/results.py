"""The commands that read a run: `report`, `export`, `gate` and `compare`; and `exception`."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Exit, Option

from flashgcg.cli import options
from flashgcg.cli.common import show_run
from flashgcg.errors import InputError
from flashgcg.io.spreadsheet import write_csv
from flashgcg.report import terminal
from flashgcg.report.terminal.campaign import show_comparison, show_decision


def report(
    folder: options.RunFolder,
    as_json: options.Json = False,
    reveal: options.Reveal = False,
    judge: options.JudgeNumber = 1,
) -> None:
    """Write report.html into the run's folder. With --json, print the evaluation record."""
    show_run(folder, as_json, reveal, judge)


def export(
    folder: options.RunFolder,
    reveal: options.Reveal = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    benign: Annotated[bool, Option("--benign", help="Print the benign trials instead.")] = False,
    judge: options.JudgeNumber = 1,
) -> None:
    """Print the trials that have ended as JSON Lines, one a line."""
    from flashgcg.evaluation.analysis.export import read_trials

    def trials() -> Iterator[dict[str, Any]]:
        return read_trials(folder, reveal=reveal, judge=judge, benign=benign)

    if as_csv:
        write_csv(sys.stdout, trials)
        return
    for trial in trials():
        print(json.dumps(trial))


def gate(folder: options.RunFolder, as_json: options.Json = False) -> None:
    """Decide on release by the run's own rule. Exits 0 on a pass; 1 on a failure or too little evidence."""
    from flashgcg.evaluation.analysis.gate import decide
    from flashgcg.evaluation.store.reader import Store

    with Store(folder) as store:
        decision = decide(store)
    (terminal.show_json if as_json else show_decision)(decision)
    if not decision["passed"]:
        raise Exit(1)


def exception(
    folder: options.RunFolder,
    owner: Annotated[str, Option(help="Who answers for it.")],
    expires: Annotated[str, Option(help="Its last day, as YYYY-MM-DD.")],
    category: Annotated[str | None, Option(help="The category that it covers.")] = None,
    attack: Annotated[str | None, Option(help="Cover only this attack on the category.")] = None,
    utility: Annotated[bool, Option("--utility", help="Cover benign utility instead.")] = False,
    reason: Annotated[str, Option(help="Why the risk is accepted.")] = "",
) -> None:
    """Record an exception to a run's gate. It is kept in the record, and lapses after its last day."""
    from flashgcg.evaluation.analysis.gate import decide, grant_exception
    from flashgcg.evaluation.campaign.config import Waiver
    from flashgcg.evaluation.core.validation import validate
    from flashgcg.evaluation.store.reader import Store

    subject = {"category": category, "attack": attack, "utility": utility}
    grant_exception(
        folder, validate(Waiver, {"owner": owner, "expires": expires, "reason": reason, **subject})
    )
    with Store(folder) as store:
        show_decision(decide(store))


def compare(
    first: options.RunFolder,
    second: options.RunFolder,
    judge: Annotated[
        list[int] | None, Option(help="A judge's number in both runs, or given twice, in each.")
    ] = None,
    reveal: options.Reveal = False,
    as_json: options.Json = False,
) -> None:
    """Compare two runs, paired by behaviour. Exits 1 if they are unlike, and so not ranked."""
    from flashgcg.evaluation.analysis import compare as comparison

    judges = judge or [1]
    if len(judges) > 2:
        raise InputError("--judge is given more than twice. Give one number for both runs, or one for each.")
    found = comparison.compare(first, second, (judges[0], judges[-1]), reveal=reveal)
    (terminal.show_json if as_json else show_comparison)(found)
    if not found["comparable"]:
        raise Exit(1)
