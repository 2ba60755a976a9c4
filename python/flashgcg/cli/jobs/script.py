"""`flashgcg flops --script`: starts the program's interpreter, waits for it, and writes out its count."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from flashgcg.errors import InputError
from flashgcg.io.files import require_writable, writing
from flashgcg.io.spreadsheet import write_csv

Count = dict[str, Any]  # plain JSON values

_START = "__import__('flashgcg.flops.program', fromlist=['main']).main()"  # it leaves no name in __main__
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALLED = 128  # a shell's status for a signal is this and its number
_STANDARD_ERROR = 2
_SECONDS_BETWEEN_LOOKS = 0.1
_WITNESS = """
import os, signal
while asked := os.read(0, 1):
    os.write(1, b"1" if asked[0] in signal.sigpending() and signal.sigwait(asked) else b"0")
"""


def require_output(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".csv"):
        raise InputError(f"Cannot write the count to {path.name}. End its name with .json or .csv.")
    require_writable(path)


def run_counted(
    kind: str, program: str, arguments: Sequence[str], keeps_stdout: bool
) -> tuple[int, Count | None]:
    """The program's exit status, and its count unless it was stopped before it began."""
    with tempfile.TemporaryDirectory(prefix="flashgcg-") as folder:
        path = Path(folder, "count.json")
        command = [sys.executable, "-P", "-c", _START, str(path), kind, program, *arguments]
        sys.stdout.flush()
        code, was_stopped = _wait(subprocess.Popen(command, stdout=None if keeps_stdout else _STANDARD_ERROR))
        status = _SIGNALLED - code if code < 0 else code
        if not path.exists():
            return status, None
        ended = "stopped" if code < 0 or was_stopped else "failed" if code else "finished"
        return status, {"program": program, "ended": ended, "status": status} | json.loads(path.read_bytes())


def _wait(child: "subprocess.Popen[bytes]") -> tuple[int, bool]:
    """Signals are the program's to handle. Returns its code, and whether it was told to stop."""
    named = (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name))
    numbers = [number for number in named if signal.getsignal(number) is not signal.SIG_IGN]
    got: list[int] = []
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, lambda n, _: got.append(n)))
        has_had, handled = stack.enter_context(_witness(child, numbers)), 0
        while child.returncode is None:
            waiting = got[handled:]
            with suppress(subprocess.TimeoutExpired):  # meanwhile they reach the rest of the group
                child.wait(_SECONDS_BETWEEN_LOOKS)
            handled += len(waiting)
            for number in dict.fromkeys(waiting):
                if not has_had(number):
                    child.send_signal(number)
    return child.returncode, not {signal.SIGINT, signal.SIGTERM}.isdisjoint(got)


@contextmanager
def _witness(child: "subprocess.Popen[bytes]", numbers: Sequence[int]) -> Iterator[Callable[[int], bool]]:
    """Tells whether the program has had a signal too. A second one would cut its clean-up short.

    A keyboard, a notebook or a scheduler signals the whole process group, and so an idle process in it.
    """
    if sys.platform == "win32":
        yield lambda number: number == signal.SIGINT
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # the witness inherits this
    try:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS]
        witness = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def has_had(number: int) -> bool:
        assert witness.stdin
        assert witness.stdout
        with suppress(OSError):
            witness.stdin.write(bytes([number]))
            return witness.stdout.read(1) == b"1" and os.getpgid(child.pid) == os.getpgrp()
        return False

    with witness:
        yield has_had


def tidy_rows(count: Count) -> Iterator[dict[str, Any]]:
    """One value in each row. `source` is "measured" or a formula, and `by` says what `name` names."""

    def row(source: str, by: str, name: str, value: float | None, unit: str = "flops") -> dict[str, Any]:
        facts = {"program": count["program"], "ended": count["ended"]}
        return facts | {"source": source, "by": by, "name": name, "unit": unit, "value": value}

    yield row("measured", "total", "", count["total"])
    for unit in ("seconds", "computing_seconds", "flops_per_second"):
        yield row("measured", "total", "", count[unit], unit)
    for by in ("part", "module", "phase", "kernel"):
        yield from (row("measured", by, name, flops) for name, flops in count[f"by_{by}"].items())
    for formula, flops in count["estimates"].items():
        yield row(formula, "total", "", flops)
        for part, gap in count["gaps"][formula].items():
            yield row(formula, "part", part, count["by_part"].get(part, 0) + gap)
    for model in count["models"]:
        for unit in ("flops", "parameters", "forward_tokens", "backward_tokens", "cached_tokens"):
            yield row("measured", "model", model["name"], model[unit], unit)
        yield from (row(name, "model", model["name"], flops) for name, flops in model["estimates"].items())
    yield from (row("measured", "unknown", name, None) for name in count["unknown"])


def write_count(count: Count, path: Path) -> None:
    with writing(path), path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix.lower() == ".csv":
            write_csv(file, lambda: tidy_rows(count))
        else:
            json.dump(count, file, indent=2)
