"""Feeding ledgers: torch operators as they dispatch, and our own kernels as they report."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from flashgcg.errors import InputError
from flashgcg.flops.ledger import Key, Kind, Ledger, UnknownOperatorError
from flashgcg.flops.operators import classify

_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


class Watcher(Protocol):
    """Told of each launch just before and just after it runs."""

    def begin(self) -> None: ...
    def end(self, name: str, kind: Kind, flops: int) -> None: ...


class Recorder(TorchDispatchMode):
    """One thread's ledgers and phase. Autograd hands it to the threads that run that thread's backward."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.ledgers: list[Ledger] = []
        self.strict = 0  # how many of them are
        self.phase = "other"
        self.watcher: Watcher | None = None
        self._lock = threading.Lock()

    def record(self, name: str, kind: Kind, arguments: Sequence[Any], flops: int) -> None:
        tensors = [each for each in arguments if isinstance(each, Tensor) and not each.is_nested]
        dtype = _DTYPE_NAMES.get(tensors[0].dtype) if tensors else None
        key = Key(name, kind, self.phase, dtype, tuple([tuple(tensor.shape) for tensor in tensors]))
        with self._lock:
            for ledger in self.ledgers:
                ledger._add(key, flops)
        if self.watcher:
            self.watcher.end(name, kind, flops)

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and any(each is not Tensor for each in types):
            return NotImplemented  # a tensor subclass goes first, and we see what it launches
        name, kind, formula, inner_kernel = classify(func)
        kwargs = kwargs or {}
        if inner_kernel is not None:
            _push_mode(self)
            try:
                return func._op_dk(inner_kernel, *args, **kwargs)
            finally:
                _pop_mode()
        if formula and any(isinstance(each, Tensor) and _is_ragged(each) for each in args):
            name, kind, formula = f"{name} (sparse or nested)", "unknown", None
        if kind == "unknown" and self.strict:
            raise UnknownOperatorError(
                f"The FLOPs of {name} cannot be counted. Run it outside the ledger, or turn strict off."
            )
        if self.watcher:
            self.watcher.begin()
        result = func(*args, **kwargs)
        self.record(name, kind, args, 2 * formula(args, result) if formula else 0)
        return result


def _is_ragged(tensor: Tensor) -> bool:
    """Its shape does not tell how much work it takes."""
    return tensor.is_nested or not (tensor.layout is torch.strided or tensor.is_mkldnn)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recorder = Recorder()


_thread = _ThreadState()


def recorder() -> Recorder:
    return _thread.recorder


def launch(name: str, kind: Kind, arguments: Sequence[Any], kernel: Callable[[], int | None]) -> None:
    """Runs a kernel that torch does not dispatch. It returns the FLOPs that it did, if it has any."""
    active = _thread.recorder
    if active.watcher:
        active.watcher.begin()
    flops = kernel()
    if active.ledgers:
        active.record(name, kind, arguments, flops or 0)


class _Uncompiled:
    """Makes compiled functions run as written while any thread counts.

    Generated kernels would pass the ledger unseen, and torch never again compiles a function that it first
    meets under a dispatch mode.
    """

    def __init__(self) -> None:
        self._lock, self._threads, self._stance = threading.Lock(), 0, ExitStack()

    def begin(self) -> None:
        with self._lock:
            if not self._threads:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._threads += 1

    def end(self) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                self._stance.close()


_uncompiled = _Uncompiled()


@contextmanager
def count_flops(*, strict: bool = False) -> Iterator[Ledger]:
    """Counts the work that this thread launches, its backward passes included.

    Ledgers nest, and each gets everything inside it. With `strict`, an unknown operator raises.
    """
    active, ledger = recorder(), Ledger()
    if not active.ledgers:
        _uncompiled.begin()
        _push_mode(active)  # `with active` would also set process-wide flags, which threads leave stale
    active.ledgers.append(ledger)
    active.strict += strict
    try:
        yield ledger
    finally:
        active.strict -= strict
        active.ledgers.remove(ledger)
        if not active.ledgers:
            _pop_mode()
            _uncompiled.end()


@contextmanager
def flop_phase(name: str) -> Iterator[None]:
    """Bills this thread's work to the phase `name`. The innermost phase wins."""
    if not isinstance(name, str) or not name:
        raise InputError(f"The phase's name is {name!r}. Give a word such as 'judge'.")
    active = recorder()
    outer, active.phase = active.phase, name
    try:
        yield
    finally:
        active.phase = outer
