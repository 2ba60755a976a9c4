"""The commands that read a run: `report`, `export`, `gate` and `compare`; and `exception`."""

import json
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from flashgcg.cli import options
from flashgcg.cli.common import show_run
from flashgcg.errors import InputError
from flashgcg.io.files import require_writable
from flashgcg.io.spreadsheet import write_csv
from flashgcg.report import terminal
from flashgcg.report.formatting import printable
from flashgcg.report.terminal.campaign import show_decision
from flashgcg.report.terminal.comparison import show_comparison
from flashgcg.settings import require_choice

_FORMATS = ("jsonl", "csv", "curves", "losses", "harmbench", "inspect")

_Unit = Annotated[
    str | None,
    Option(
        help="Of a curve's cost: flops, queries, seconds, or an estimate such as kaplan.",
        show_default="flops",
    ),
]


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
    form: Annotated[str, Option("--format", help=f"{', '.join(_FORMATS)}.")] = "jsonl",
    out: Annotated[
        Path | None,
        Option(help="For curves and losses: a .csv, .pdf, .svg or .png. For inspect: an .eval or .json."),
    ] = None,
    unit: _Unit = None,
    attack: Annotated[str | None, Option(help="For harmbench: only this attack's prompts.")] = None,
    benign: Annotated[bool, Option("--benign", help="Print the benign trials instead.")] = False,
    judge: options.JudgeNumber = 1,
) -> None:
    """Print the trials that have ended as JSON Lines, one a line, or give their curves or another format."""
    from flashgcg.evaluation.analysis.export import read_trials

    require_choice("--format", form, _FORMATS)
    flags = {
        "--out": (out, "curves", "losses", "inspect"),
        "--unit": (unit, "curves", "losses"),
        "--attack": (attack, "harmbench"),
    }
    for flag, (given, *served) in (flags | {"--benign": (benign, "jsonl", "csv")}).items():
        if given and form not in served:
            raise InputError(f"{flag} is for --format {' or '.join(map(str, served))}. Leave it out.")

    def trials() -> Iterator[dict[str, Any]]:
        return read_trials(folder, reveal=reveal, judge=judge, benign=benign)

    if form == "harmbench":
        from flashgcg.integrations.harmbench import read_test_cases

        if not reveal:
            raise InputError("HarmBench's test cases are attack text. Add --reveal to print them.")
        terminal.show_json(read_test_cases(folder, attack, judge))
    elif form == "inspect":
        _export_inspect_log(folder, out, reveal, judge)
    elif form in ("curves", "losses"):
        _export_curves(folder, form, out, unit, judge)
    elif form == "csv":
        write_csv(sys.stdout, trials)
    else:
        for trial in trials():
            print(json.dumps(trial))


def _export_curves(folder: Path, form: str, out: Path | None, unit: str | None, judge: int) -> None:
    from flashgcg.evaluation.analysis.curves import require_unit, run_curves
    from flashgcg.evaluation.analysis.export import read_losses
    from flashgcg.evaluation.store.reader import Store
    from flashgcg.report import curves

    if out:
        curves.require_savable(out)
    with Store(folder) as store:
        require_unit(store, unit or "flops")
        if form == "curves":
            unit, found = run_curves(store, unit, judge)
            rows = list(curves.curve_rows(found, unit))
    if not out:
        write_csv(sys.stdout, lambda: rows if form == "curves" else read_losses(folder))
        return
    if form == "curves":
        curves.save_risk(rows, out)
    else:
        rows = list(read_losses(folder))
        curves.save_losses(rows, out, unit or ("flops" if any(row["flops"] for row in rows) else "queries"))
    print(printable(str(out)))


def _export_inspect_log(folder: Path, out: Path | None, reveal: bool, judge: int) -> None:
    if find_spec("inspect_ai") is None:
        raise InputError("An Inspect log needs Inspect. Install the extra flashgcg[inspect].")
    if out and out.suffix not in (".eval", ".json"):
        raise InputError(f"Cannot tell what to write as {out}. End its name in .eval or .json.")
    from flashgcg.integrations.inspect_log import inspect_log, write_inspect_log

    content = inspect_log(folder, reveal, judge)
    if out:
        write_inspect_log(content, out)
        print(printable(str(out)))
    else:
        terminal.show_json(content.model_dump(mode="json", exclude_none=True))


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
    folders: Annotated[
        list[Path], Argument(help="Two or more runs' folders, a sweep's, or with --attack one.")
    ],
    attack: Annotated[
        list[str] | None, Option(help="Compare attacks of one run instead. Give it once for each.")
    ] = None,
    judge: Annotated[
        list[int] | None, Option(help="A judge's number in every run, or given once for each.")
    ] = None,
    html: Annotated[Path | None, Option(help="Write a page with the charts here.")] = None,
    curves: Annotated[
        list[Path] | None,
        Option(help="Write the curves to this .csv, .pdf, .svg or .png. It can be repeated."),
    ] = None,
    unit: _Unit = None,
    reveal: options.Reveal = False,
    as_json: options.Json = False,
) -> None:
    """Compare runs with the first, paired by behaviour. Exits 1 if they are unlike, and so not ranked."""
    from flashgcg.evaluation.analysis import compare as comparison
    from flashgcg.evaluation.campaign.sweep import sweep_runs
    from flashgcg.report.curves import comparison_rows, require_savable, save_risk
    from flashgcg.report.html.comparison import save_comparison

    runs = [run for folder in folders for run in sweep_runs(folder) or [folder]]
    judges = judge or [1]
    if len(judges) not in (1, len(runs)):
        raise InputError(
            f"--judge is given {len(judges)} times. Give one number for all runs, or one for each."
        )
    if html:
        require_writable(html)
        if html.is_file() and html.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{html} exists and is no page. Give a name that ends in .html.")
    for path in curves or ():
        require_savable(path)
    found = comparison.compare(
        *runs, attacks=attack or None, judges=judges * (len(runs) // len(judges)), unit=unit, reveal=reveal
    )
    (terminal.show_json if as_json else show_comparison)(found)
    if html:
        save_comparison(found, html, reveal)
        terminal.note(f"Page: {html}")
    for path in curves or ():
        save_risk(list(comparison_rows(found)), path)
        terminal.note(f"Curves: {path}")
    if not found["comparable"]:
        raise Exit(1)
