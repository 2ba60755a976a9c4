"""A thread's recorder, which sees torch's operators as they dispatch and enters them in its ledgers."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

from flashgcg.flops.ledger import Key, Kind, Ledger, UnknownOperatorError
from flashgcg.flops.operators import by_formula, classify, registered_formula
from flashgcg.flops.tally import Account, Tally
from flashgcg.flops.usage import Usage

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
        self.phase = ""  # the whole path
        self.watcher: Watcher | None = None
        self.tally: Tally | None = None  # takes the launches in the ledgers' place
        self.paused = False  # off the dispatcher, during a pass that reports its own launches
        self._lock = threading.Lock()

    @property
    def is_counting(self) -> bool:
        """A thread that a ledger followed keeps its recorder after that ledger has closed."""
        return any(ledger._is_open for ledger in self.ledgers)

    def ignore_compile_internals(self) -> bool:  # type: ignore[override]
        return not self.is_counting

    def usages(self) -> list[Usage]:
        """Of the ledgers that count by module. A tally's launches are divided up, and are no module's."""
        return [] if self.tally else [each._usage for each in self.ledgers if each._usage and each._is_open]

    def count(self, name: str, arguments: Sequence[Any], flops: int) -> None:
        """Records a product that a module may have launched."""
        self.record(name, "counted", arguments, flops)
        for usage in self.usages():
            usage.launched(name, flops)

    def record(self, name: str, kind: Kind, arguments: Sequence[Any], flops: int) -> None:
        tensors = [each for each in arguments if isinstance(each, Tensor) and not each.is_nested]
        dtype = _DTYPE_NAMES.get(tensors[0].dtype) if tensors else None
        try:
            key = Key(name, kind, self.phase, dtype, tuple([tuple(tensor.shape) for tensor in tensors]))
        except RuntimeError:  # a lazy module's parameter has no shape yet
            key = Key(name, kind, self.phase, dtype, None)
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
            if any(issubclass(each, FakeTensor | FunctionalTensor) for each in types):
                return func(*args, **kwargs or {})  # a trace, which launches nothing
            return NotImplemented  # it goes first, and we see what it launches
        name, kind, formula, inner_kernel = classify(func)
        kwargs = kwargs or {}
        if inner_kernel is not None:
            _push_mode(self)
            try:
                return func._op_dk(inner_kernel, *args, **kwargs)
            finally:
                _pop_mode()
        if is_ragged := formula and any(isinstance(each, Tensor) and _is_ragged(each) for each in args):
            name, kind, formula = f"{name} (sparse or nested)", "unknown", None
        registered = registered_formula(func) if kind == "unknown" and not is_ragged else None
        if kind == "unknown" and self.strict and not registered:
            raise UnknownOperatorError(
                f"The FLOPs of {name} cannot be counted. Register a formula for it with torch, run it "
                "outside the ledger, or turn strict off."
            )
        if self.watcher:
            self.watcher.begin()
        result = func(*args, **kwargs)
        if not (formula or registered):
            self.record(name, kind, args, 0)
            return result
        try:
            flops = 2 * formula(args, result) if formula else by_formula(registered, args, kwargs, result)
        except Exception as error:  # the program would have gone on without a ledger
            self.record(f"{name} (its formula raised {type(error).__name__})", "unknown", args, 0)
        else:
            self.count(name, args, flops)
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


this_thread = _ThreadState()


def recorder() -> Recorder:
    """This thread's, or on one of autograd's threads that of the thread whose backward pass it runs."""
    own = this_thread.recorder
    if own.ledgers or not torch._C._len_torch_dispatch_stack():
        return own
    return next((mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Recorder)), own)


def account() -> Account:
    active = this_thread.recorder
    return Account(tuple(active.ledgers), active.phase)


@contextmanager
def in_phase(active: Recorder, path: str) -> Iterator[None]:
    outer, active.phase = active.phase, path
    try:
        yield
    finally:
        active.phase = outer


@contextmanager
def feeding(active: Recorder, ledger: Ledger, strict: bool) -> Iterator[None]:
    if not active.ledgers:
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


@contextmanager
def billed_to(payer: Account, strict: bool = False) -> Iterator[None]:
    """This thread's work also enters the ledgers of the thread that it works for."""
    active = this_thread.recorder
    with ExitStack() as stack:
        stack.enter_context(in_phase(active, payer.phase))
        for ledger in payer.ledgers:
            if ledger not in active.ledgers:
                stack.enter_context(feeding(active, ledger, strict))
        yield
