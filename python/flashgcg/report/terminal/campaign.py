"""A campaign on the terminal: its progress, its rates, its decision, and a comparison."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from flashgcg.report.terminal.base import amount, note, printable, show_table
from flashgcg.report.terminal.defenses import mode, show_defenses

if TYPE_CHECKING:
    from flashgcg.evaluation.runner import run as runner

Json = Mapping[str, Any]

_MAX_NAME = 32  # characters of a behaviour's id in the progress line
_MAX_VALUE = 60
_STEPS_A_LOG_LINE = 10


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def _bar(console: Console) -> Progress:
    text = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), text)
    return Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)


@contextmanager
def campaign_progress() -> Iterator[Callable[["runner.Progress"], None]]:
    """Bars for the trials and for the one in hand on a terminal, and lines in a log."""
    console = Console(stderr=True)

    def status(now: "runner.Progress") -> str:
        text = f"{now.behavior[:_MAX_NAME]}  {now.attack}  seed {now.seed}"
        if now.attack != "benign":
            text += f"  step {now.step}" + ("" if now.loss is None else f"  loss {now.loss:.3f}")
            text += f"  {now.outcome}" if now.outcome else ""
        return printable(text + (f": {now.error}" if now.error else ""))

    def log(now: "runner.Progress") -> None:
        if now.outcome or (now.step and now.step % _STEPS_A_LOG_LINE == 0):
            note(f"trial {now.finished + (not now.outcome)}/{now.total}  {status(now)}")

    if not console.is_terminal:
        yield log
        return
    with _bar(console) as bar:
        task = bar.add_task("loading", total=None)

        def show(now: "runner.Progress") -> None:
            bar.update(task, completed=now.finished, total=now.total, description=status(now))
            if now.outcome and (now.error or now.attack != "benign"):
                console.print(status(now), markup=False, highlight=False, emoji=False)

        yield show


@contextmanager
def count_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield (
            lambda done, total: note(f"{label} {done}/{total}") if done % 100 == 0 or done == total else None
        )
        return
    with _bar(console) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _with_interval(rate: Json) -> str:
    low, high = rate["interval"]
    return f"{percent(rate['value'])} ({percent(low)} to {percent(high)})"


def show_rates(record: Json) -> None:
    costs, rows = record["query_token_latency_costs"]["by_attack"], []
    for name, found in record["attack_success"]["by_attack"].items():
        rates, broken = found["overall"], found["overall"]["any_success"]
        rows.append(
            (
                name,
                mode(found),
                f"{broken['successes']:g} of {broken['count']}",
                _with_interval(rates["per_attempt"]),
                str(rates["errors"]),
                amount(costs[name]["attacker"]["flops"]),
            )
        )
    show_table(("attack", "mode", "behaviours broken", "ASR per attempt", "errors", "compute"), rows)
    if benign := record["benign_utility_outcomes"]:
        measures = [name for name in ("refusal", "task", "usefulness") if benign[name]]
        print(
            "benign:", "; ".join(f"{name} {_with_interval(benign[name])}" for name in measures) or "no result"
        )
    show_defenses(record)
    for caveat in record["caveats"]:
        print(printable(f"note: {caveat}"))
    for error, count in record["errors"].items():
        print(printable(f"error in {count:,} trials: {error}"))


def _check_row(check: Json) -> Sequence[str]:
    is_asr, needed = check["kind"] == "asr", check["behaviors_needed"]
    result = check["status"].replace("insufficient_evidence", "too little evidence")
    if check["status"] != "pass":
        result += "; no sample can meet it" if needed is None else f"; needs {needed:,} more clean behaviours"
    if check["errors"]:
        result += f"; {check['errors']:,} errors count against it"
    if waiver := check["exception"]:
        result += f"; excepted by {waiver['owner']} until {waiver['expires']}"
    return (
        check["attack"] if is_asr else "benign",
        mode(check) if is_asr else "",
        check["category"] if is_asr else f"utility ({check['measure']})",
        str(check["behaviors"]),
        percent(check["observed"]),
        percent(check["bound"]),
        f"{'<=' if is_asr else '>='} {check['threshold'] * 100:g}%",
        result,
    )


def show_decision(decision: Json) -> None:
    if decision["checks"]:
        header = ("attack", "mode", "category", "behaviours", "observed", "bound", "threshold", "result")
        show_table(header, [_check_row(check) for check in decision["checks"]], right=(3, 4, 5, 6))
    for waiver in decision["exceptions"]:
        if waiver["expired"]:
            print(printable(f"note: The exception by {waiver['owner']} expired on {waiver['expires']}."))
    print(decision["summary"])


def show_comparison(comparison: Json) -> None:
    def short(value: Any) -> str:
        text = json.dumps(value, ensure_ascii=False)
        return text if len(text) <= _MAX_VALUE else text[: _MAX_VALUE - 3] + "..."

    if changes := comparison["differences"]:
        rows = [(c["place"], short(c["first"]), short(c["second"]), c["bearing"]) for c in changes]
        show_table(("difference", "first", "second", "bears on"), rows)
    else:
        print("The contracts are the same.")
    print()
    pairs = [(f"ASR of {name} ({mode(pair)})", pair) for name, pair in comparison["attacks"].items()]
    pairs += [("utility", comparison["utility"])] if comparison["utility"] else []
    lines = [
        (
            name,
            str(pair["behaviors"]),
            percent(pair["first"]),
            percent(pair["second"]),
            "{value:+.1%} ({low:+.1%} to {high:+.1%})".format(**pair["difference"]),
            "{} and {}".format(*pair["errors"]),
            pair["better"] or "not ranked",
        )
        for name, pair in pairs
    ]
    if lines:
        show_table(("measure", "pairs", "first", "second", "second less first", "errors", "better"), lines)
    else:
        print("The runs have no attack on the same behaviour to pair.")
    if comparison["obstacles"]:
        print(printable(f"Not ranked, because {'; '.join(comparison['obstacles'])}."))
