"""Naming the work that passes torch's dispatcher by: other processes, Triton launches and graph replays."""

import multiprocessing.pool
import multiprocessing.process
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from flashgcg.flops.operators import by_formula, registered_formula
from flashgcg.flops.patches import Patches, Target
from flashgcg.flops.recorder import recorder, this_thread
from flashgcg.flops.threads import is_followed

# Libraries run these as they load or compile. Any other program may be running a model.
_HARMLESS = re.compile(
    r"(.*-)?(gcc|g\+\+|cc|c\+\+|clang|clang\+\+|ld|objdump)(-\d+)?|nvcc|ptxas.*|cuobjdump|nvdisasm|ninja|git"
    r"|ldconfig|uname|file|which|lscpu|sysctl|fc-list|nvidia-smi|rocminfo|rocm-smi"
)
_A_CHILD = "child process"


def _note(name: str) -> None:
    active = recorder()
    for ledger in active.ledgers:
        ledger._name_unknown(name, active.phase)


def _starts_a_child(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    _note(_A_CHILD)
    return result


def _note_program(command: Any) -> None:
    """Only the program is named, since its arguments may be private."""
    words = [command] if isinstance(command, str | bytes | os.PathLike) else command
    first = os.fsdecode(words[0]) if isinstance(words, list | tuple) and words else ""
    is_line = isinstance(command, str | bytes) and not os.path.isfile(first)
    if is_line and re.search(r"[;&|=\n`$(]", first):  # a shell's line may run several
        return _note(_A_CHILD)
    program = os.path.basename(next(iter(first.split()), "") if is_line else first)
    if not _HARMLESS.fullmatch(program):
        _note(f"{_A_CHILD} {program}".strip())
    return None


def _popen(original: Callable[..., None], process: Any, /, *args: Any, **kwargs: Any) -> None:
    original(process, *args, **kwargs)
    _note_program(process.args)


def _system(original: Callable[..., int], command: Any) -> int:
    status = original(command)
    _note_program(command)
    return status


def _spawn(original: Callable[..., int], path: Any, /, *args: Any, **kwargs: Any) -> int:
    pid = original(path, *args, **kwargs)
    if sys._getframe(2).f_globals.get("__name__") != "subprocess":  # which names the program, not its shell
        _note_program([path])
    return pid


def _pool_is_given_work(original: Callable[..., None], pool: Any) -> None:
    original(pool)
    if not isinstance(pool, multiprocessing.pool.ThreadPool):
        return _note(_A_CHILD)
    active, workers = recorder(), list(vars(pool)["_pool"])
    for ledger in active.ledgers:
        if not all(is_followed(worker, ledger) for worker in workers):
            ledger._name_unknown("older thread pool", active.phase)
    return None


def _replay(original: Callable[..., None], graph: Any) -> None:
    original(graph)
    if not str(sys._getframe(2).f_globals.get("__name__")).startswith("flashgcg."):  # ours are booked
        _note("CUDA graph replay")


def _triton_launcher(original: Callable[..., Any], kernel: Any, grid: Any) -> Any:
    start = original(kernel, grid)
    # With the recorder off the dispatcher, this is our own pass, or part of an operator that it has seen.
    if not torch._C._len_torch_dispatch_stack():
        return start
    layers = [kernel]  # an autotuner, say, then the kernel, then its Python function
    while (inner := getattr(layers[-1], "fn", None)) is not None:
        layers.append(inner)
    if str(layers[-1].__module__).startswith("flashgcg."):
        return start
    name = f"triton::{getattr(layers[-1], '__name__', None) or kernel.name}"
    formula = next(filter(None, map(registered_formula, layers)), None)

    def launch(*args: Any, **kwargs: Any) -> Any:
        result = start(*args, **kwargs)
        if formula is None:
            _note(name)
            return result
        try:
            recorder().count(name, args, by_formula(formula, args, kwargs, None))
        except Exception as error:  # the program would have gone on without a ledger
            _note(f"{name} (its formula raised {type(error).__name__})")
        return result

    return launch


def _targets() -> Iterator[Target]:
    yield subprocess.Popen, "__init__", _popen
    yield os, "system", _system
    if hasattr(os, "posix_spawn"):
        yield os, "posix_spawn", _spawn
        yield os, "posix_spawnp", _spawn
    yield multiprocessing.process.BaseProcess, "start", _starts_a_child
    yield ProcessPoolExecutor, "submit", _starts_a_child
    yield multiprocessing.pool.Pool, "_check_running", _pool_is_given_work  # every way to give it work asks
    yield torch.cuda.CUDAGraph, "replay", _replay
    if "triton" in sys.modules:  # torch has imported it, if it is installed
        yield sys.modules["triton.runtime.jit"].KernelInterface, "__getitem__", _triton_launcher
        yield sys.modules["triton.compiler.compiler"].CompiledKernel, "__getitem__", _triton_launcher


def _stop_counting() -> None:
    """A forked child has copies of the ledgers, which nobody will read."""
    active = this_thread.recorder
    active.strict = 0
    for ledger in active.ledgers:
        ledger._is_open = False


unseen_work = Patches(_targets)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=partial(_note, _A_CHILD), after_in_child=_stop_counting)
