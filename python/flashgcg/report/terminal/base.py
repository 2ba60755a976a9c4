"""Results on standard output; progress and notes on standard error. Users' text is only ever text."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from flashgcg.search.results import SearchResult, Step

_RECENT_STEPS = 5  # that the rate and the time left come from


def printable(text: str) -> str:
    """Control characters become escapes, so that no text can drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(text: str) -> str:
    """As a JSON string, which shows leading spaces and can be pasted into code."""
    return printable(json.dumps(text, ensure_ascii=False))


def amount(flops: float) -> str:
    power = min(7, max(0, (len(str(int(flops))) - 1) // 3))
    return f"{flops / 1000**power:.4g} {' kMGTPEZ'[power].strip()}FLOP"


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def show_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{width}}  {printable(str(value))}")


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> None:
    """`right` lists the columns to align to the right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(line))
        print("  ".join(cells).rstrip())


def result_json(result: SearchResult, facts: Mapping[str, object]) -> dict[str, Any]:
    return {**asdict(result), **facts}


def result_fields(result: SearchResult, facts: Mapping[str, object]) -> dict[str, object]:
    compute = "not counted" if result.flops is None else amount(result.flops)
    if result.uncounted:
        compute += f", and the unknown work of {', '.join(result.uncounted)}"
    return {
        "suffix": quoted(result.suffix),
        "loss": f"{result.loss:.4f}",
        "matched": "yes" if result.matched else "no",
        "steps": f"{len(result.steps)} in {result.seconds:.1f} s; ended by {result.stopped or 'interrupt'}",
        "compute": compute,
        "ran on": f"{facts['device']}, {facts['dtype']}, {result.backend} back end",
    }


@contextmanager
def step_progress(done: int, total: int) -> Iterator[Callable[[Step], None]]:
    """A bar on a terminal, and a line a step in a log."""
    console = Console(stderr=True)
    recent: list[Step] = []

    def status(step: Step) -> str:
        recent[:] = [*recent, step][-_RECENT_STEPS:]
        seconds = sum(s.seconds for s in recent)
        rate = sum(s.candidates for s in recent) / seconds
        left = timedelta(seconds=round(seconds / len(recent) * (total - step.number)))
        return f"loss {step.loss:.4f}  {rate:,.0f} candidates/s  at most {left} left"

    if not console.is_terminal:
        yield lambda step: note(f"step {step.number}/{total}  {status(step)}")
        return
    columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda step: bar.update(task, completed=step.number, description=status(step), refresh=True)
