"""Following work onto other threads, and noticing the threads that cannot be followed."""

import _thread
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch.utils._python_dispatch import _pop_mode, _push_mode

from flashgcg.flops.ledger import Ledger
from flashgcg.flops.patches import Patches, Target
from flashgcg.flops.recorder import in_phase, recorder, this_thread
from flashgcg.flops.tally import Account

_WRITERS = frozenset(("logging", "tensorboard", "tensorboardX", "wandb", "mlflow"))  # their queues hold logs


class BillsItself:
    """Marks a class of threads that enter the right ledgers by `billed_to`."""


_followed_by: WeakKeyDictionary[threading.Thread, tuple[Ledger, ...]] = WeakKeyDictionary()
_with_own_ledger: WeakSet[threading.Thread] = WeakSet()


def counts_itself() -> None:
    """This thread opens ledgers, so it works on its own account, and no other's ledger need name it."""
    _with_own_ledger.add(threading.current_thread())


def is_followed(thread: object, ledger: Ledger) -> bool:
    return isinstance(thread, threading.Thread) and ledger in _followed_by.get(thread, ())


def _payer() -> Account | None:
    active = recorder()
    ledgers = tuple(ledger for ledger in active.ledgers if ledger._is_open)
    return Account(ledgers, active.phase) if ledgers else None


@contextmanager
def _working_for(payer: Account) -> Iterator[None]:
    """In place of this thread's own ledgers, since a pool's thread serves one caller after another."""
    active = this_thread.recorder
    own, active.ledgers = active.ledgers, list(payer.ledgers)
    if not own:
        _push_mode(active)
    try:
        with in_phase(active, payer.phase):
            yield
    finally:
        active.ledgers = own
        if not own:
            _pop_mode()


def _followed(work: Callable[..., Any], payer: Account) -> Callable[..., Any]:
    def followed(*args: Any, **kwargs: Any) -> Any:
        with _working_for(payer):
            return work(*args, **kwargs)

    return followed


def _start(start: Callable[[Any], None], thread: Any) -> None:
    payer = _payer()
    if payer is None or isinstance(thread, BillsItself) or thread.ident is not None:
        return start(thread)
    own, run = vars(thread).get("run"), _followed(thread.run, payer)

    def put_back() -> None:
        del thread.run
        if own:
            thread.run = own

    def run_once() -> None:
        put_back()
        run()

    thread.run, _followed_by[thread] = run_once, payer.ledgers
    try:
        return start(thread)
    except RuntimeError:  # it did not start
        put_back()
        raise


def _start_bare(start: Callable[..., int], work: Any, /, *rest: Any) -> int:
    payer = _payer()
    return start(_followed(work, payer) if payer and callable(work) else work, *rest)


def _submit(submit: Callable[..., Any], pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
    payer = _payer()
    return submit(pool, _followed(work, payer) if payer else work, *args, **kwargs)


def _targets() -> Iterator[Target]:
    yield threading.Thread, "start", _start
    yield _thread, "start_new_thread", _start_bare
    yield ThreadPoolExecutor, "submit", _submit


thread_starts = Patches(_targets)


class OlderThreads:
    """The threads that are in code which uses torch, or wait on a queue, as a ledger opens.

    It cannot see what they launch. Those of progress bars and notebooks are neither, and
    executors' work is followed as it is submitted. The main thread is left out, since it starts the others
    and waits for them.
    """

    def __init__(self) -> None:
        others = [
            thread
            for thread in threading.enumerate()
            if not (thread is threading.main_thread() or isinstance(thread, BillsItself))
            and thread not in _with_own_ledger
        ]
        frames = sys._current_frames() if others else {}
        self._clocks = {
            thread: _cpu_time(thread) for thread in others if _may_launch(frames.get(thread.ident or 0))
        }

    def that_ran(self) -> list[str]:
        return [
            f"older thread {thread.name}"
            for thread, before in self._clocks.items()
            if thread not in _with_own_ledger and (before is None or _cpu_time(thread) != before)
        ]


def _cpu_time(thread: threading.Thread) -> int | None:
    """None where it has ended, or the system does not tell."""
    if sys.platform != "linux" or thread.native_id is None:
        return None
    try:  # the id of a thread's clock; pthread_getcpuclockid may crash on a thread that has just ended
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    except OSError:
        return None


def _may_launch(frame: FrameType | None) -> bool:
    scopes = []
    while frame is not None:
        scopes.append(frame.f_globals)
        frame = frame.f_back
    packages = [str(scope.get("__name__")).partition(".")[0] for scope in scopes]
    if "queue" in packages and _WRITERS.isdisjoint(packages):  # it waits for jobs, which may be anything
        return True
    foreign = (scope for scope, package in zip(scopes, packages, strict=True) if package != "flashgcg")
    return any(_is_torchs(value) for scope in foreign for value in list(scope.values()))


def _is_torchs(value: object) -> bool:
    kind = value if type(value) is type else type(value)
    homes = [vars(value).get("__name__")] if kind is ModuleType else []
    homes += [base.__module__ for base in kind.__mro__]
    return any(str(home).partition(".")[0] in ("torch", "transformers") for home in homes)
