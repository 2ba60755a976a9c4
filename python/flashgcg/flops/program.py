"""Runs an unchanged program under a ledger, in an interpreter of its own, and keeps the count in a file.

The file is written every few seconds and at the end, so that even a kill leaves nearly all of the count.
"""

import atexit
import json
import os
import runpy
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from flashgcg.flops.counting import count_every_model
from flashgcg.flops.ledger import Ledger
from flashgcg.flops.threads import BillsItself

_SECONDS_BETWEEN_SAVES = 2
_FATAL = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def summary(ledger: Ledger, seconds: float) -> dict[str, Any]:
    """As JSON values. The rate leaves out the time before the first product and after the last."""
    span = ledger._usage.span if ledger._usage else None
    total, computing = ledger.total, span[1] - span[0] if span and span[1] > span[0] else seconds
    groups = (
        "by_part",
        "by_module",
        "by_phase",
        "by_nested_phase",
        "by_kernel",
        "estimates",
        "gaps",
        "unknown",
    )
    of_a_model = ("flops", "forward_tokens", "backward_tokens", "cached_tokens", "estimates")
    return {
        "total": total,
        "seconds": seconds,
        "computing_seconds": computing,
        "flops_per_second": total / computing,
        "models": [
            {"name": model.name, "parameters": model.size.parameters}
            | {name: getattr(model, name) for name in of_a_model}
            for model in ledger.models
        ],
    } | {name: getattr(ledger, name) for name in groups}


class _Saver(threading.Thread, BillsItself):
    def __init__(self, ledger: Ledger, path: Path) -> None:
        super().__init__(name="flashgcg count", daemon=True)
        self._ledger, self._path, self._pid = ledger, path, os.getpid()
        self._began, self._lock, self._has_ended = time.perf_counter(), threading.RLock(), False

    def run(self) -> None:
        while not self._has_ended:
            time.sleep(_SECONDS_BETWEEN_SAVES)
            self.save(is_last=False)

    def save(self, is_last: bool) -> None:
        if os.getpid() != self._pid:  # a forked child
            return
        with self._lock, suppress(OSError):  # a full disk is not for the program to hear of
            if is_last or not self._has_ended:
                self._has_ended = is_last
                found = summary(self._ledger, time.perf_counter() - self._began)
                draft = self._path.with_suffix(".draft")
                draft.write_text(json.dumps(found | {"counted_to_the_end": is_last}), "utf-8")
                draft.replace(self._path)


def _save_at_any_end(saver: _Saver, counting: ExitStack) -> None:
    """Python runs the first handler of `atexit` last, and all of them after it has waited for threads."""

    def die(number: int, _frame: object) -> None:
        saver.save(is_last=True)
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    def leave_signals_alone() -> None:
        for number in _FATAL:
            if signal.getsignal(number) is die:
                signal.signal(number, signal.SIG_DFL)

    def exit_at_once(status: int, leave: Any = os._exit) -> None:
        saver.save(is_last=True)
        leave(status)

    atexit.register(counting.close)
    atexit.register(saver.save, is_last=True)
    vars(os)["_exit"] = exit_at_once
    for number in _FATAL:
        if signal.getsignal(number) is signal.SIG_DFL:  # nohup has it ignored
            signal.signal(number, die)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=leave_signals_alone)


def main() -> None:
    """The arguments are the count's file, "script" or "module", the program, and the program's own."""
    _, path, kind, program, *arguments = sys.argv
    counting = ExitStack()
    saver = _Saver(counting.enter_context(count_every_model()), Path(path))
    saver.save(is_last=False)
    _save_at_any_end(saver, counting)
    saver.start()
    sys.argv = [program, *arguments]
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        vars(runpy)["_run_module_as_main"](program)  # as `python -m` does
        return
    # runpy would take the program's `__main__` away as its last line ends, while its threads go on.
    file, scope = os.path.abspath(program), vars(sys.modules["__main__"])
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    scope.update(__file__=file, __cached__=None)
    exec(compile(Path(file).read_bytes(), file, "exec"), scope)
