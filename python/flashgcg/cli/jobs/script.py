"""`flashgcg flops --script`: starts the program's interpreter, waits for it, and writes out its count."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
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
_GRACE_SECONDS = 1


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
    got: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        got.append(number)
        if number == signal.SIGINT and got.count(number) == 1:
            # The program has had it too if it came from the keyboard, and may have if it came otherwise.
            if _has_the_keyboard():
                return
            time.sleep(_GRACE_SECONDS)
        child.send_signal(number)

    with ExitStack() as stack:
        for number in (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)):
            if signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        return child.wait(), not {signal.SIGINT, signal.SIGTERM}.isdisjoint(got)


def _has_the_keyboard() -> bool:
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as keyboard:
        return os.tcgetpgrp(keyboard.fileno()) == os.getpgrp()
    return False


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
