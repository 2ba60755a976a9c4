"""Feeding ledgers: torch operators as they dispatch, and our own kernels as they report."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

from flashgcg.errors import InputError
from flashgcg.flops.ledger import Key, Kind, Ledger, UnknownOperatorError
from flashgcg.flops.operators import classify
from flashgcg.flops.tally import Account, Shares, Tally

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
        self.tally: Tally | None = None  # takes the launches in the ledgers' place
        self.paused = False  # off the dispatcher, during a pass that reports its own launches
        self._lock = threading.Lock()

    def record(self, name: str, kind: Kind, arguments: Sequence[Any], flops: int) -> None:
        tensors = [each for each in arguments if isinstance(each, Tensor) and not each.is_nested]
        dtype = _DTYPE_NAMES.get(tensors[0].dtype) if tensors else None
        key = Key(name, kind, self.phase, dtype, tuple([tuple(tensor.shape) for tensor in tensors]))
        with self._lock:
            if self.tally:
                self.tally.add(key, flops)
            else:
                for ledger in self.ledgers:
                    ledger._add(key, flops)
        if self.watcher:
            self.watcher.end(name, kind, flops)

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and any(map(_dispatches_itself, types)):
            return NotImplemented  # it goes first, and we see what it launches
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


def _dispatches_itself(kind: Any) -> bool:
    """A `Parameter` does not, though reading its `.data` lists it among an operator's types."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _is_ragged(tensor: Tensor) -> bool:
    """Its shape does not tell how much work it takes."""
    return tensor.is_nested or not (tensor.layout is torch.strided or tensor.is_mkldnn)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recorder = Recorder()


_thread = _ThreadState()


def recorder() -> Recorder:
    """This thread's, or on one of autograd's threads that of the thread whose backward pass it runs."""
    own = _thread.recorder
    if own.ledgers or not torch._C._len_torch_dispatch_stack():
        return own
    return next((mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Recorder)), own)


def launch(name: str, kind: Kind, arguments: Sequence[Any], kernel: Callable[[], int | None]) -> None:
    """Runs a kernel that torch does not dispatch. It returns the FLOPs that it did, if it has any."""
    active = recorder()
    if active.watcher:
        active.watcher.begin()
    flops = kernel()
    if active.ledgers:
        active.record(name, kind, arguments, flops or 0)


def launch_product(name: str, product: Callable[..., Tensor], *operands: Tensor, depth: int) -> Tensor:
    """Runs one of torch's matrix products, and reports it if the dispatcher is not watched."""
    active = _thread.recorder
    if not active.paused:
        return product(*operands)
    if active.watcher:
        active.watcher.begin()
    result = product(*operands)
    active.record(name, "counted", operands, 2 * result.numel() * depth)
    return result


@contextmanager
def self_reported(enabled: bool = True) -> Iterator[None]:
    """Takes the recorder off the dispatcher, where it costs some 10 µs an operator.

    The code inside has to send every product through `launch` or `launch_product`, and to run what it did not
    write, such as a model's module or a user's loss, under `watched`.
    """
    active = _thread.recorder
    if not enabled or not active.ledgers or _get_current_dispatch_mode() is not active:
        yield
        return
    _pop_mode()
    active.paused = True
    try:
        yield
    finally:
        active.paused = False
        _push_mode(active)


@contextmanager
def watched(enabled: bool = True) -> Iterator[None]:
    """Undoes `self_reported` for a while."""
    active = _thread.recorder
    if not enabled or not active.paused:
        yield
        return
    _push_mode(active)
    active.paused = False
    try:
        yield
    finally:
        active.paused = True
        _pop_mode()


def account() -> Account:
    active = _thread.recorder
    return Account(tuple(active.ledgers), active.phase)


@contextmanager
def tallying() -> Iterator[Tally]:
    """Keeps this thread's launches out of its ledgers, for `Tally.book` to enter later."""
    active, tally = _thread.recorder, Tally()
    with ExitStack() as stack:
        if not active.ledgers:
            stack.enter_context(count_flops())
        outer, active.tally = active.tally, tally
        try:
            yield tally
        finally:
            active.tally = outer


def divide(shares: Shares | None) -> None:
    """In a pass that several searches share: how the work of the next launches divides among them."""
    if tally := _thread.recorder.tally:
        tally.shares = shares


@contextmanager
def billed_to(payer: Account, strict: bool = False) -> Iterator[None]:
    """This thread's work enters the ledgers of the thread that it works for."""
    active = _thread.recorder
    with ExitStack() as stack:
        stack.enter_context(flop_phase(payer.phase))
        for ledger in payer.ledgers:
            if ledger not in active.ledgers:
                stack.enter_context(_feeding(active, ledger, strict))
        yield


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
    with _feeding(_thread.recorder, ledger := Ledger(), strict):
        yield ledger


@contextmanager
def _feeding(active: Recorder, ledger: Ledger, strict: bool) -> Iterator[None]:
    if not active.ledgers:
        _uncompiled.begin()
        _push_mode(active)  # `with active` would also set process-wide flags, which threads leave stale
    active.ledgers.append(ledger)
    active.strict += strict
    try:
        yield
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
