"""Opening a ledger, and reporting to it the kernels that torch does not dispatch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode

from flashgcg.errors import InputError
from flashgcg.flops import phases
from flashgcg.flops.compiled import uncompiled
from flashgcg.flops.ledger import Kind, Ledger, UnknownOperatorError
from flashgcg.flops.modules import ModuleWatch, module_calls
from flashgcg.flops.recorder import account, billed_to, feeding, in_phase, recorder, this_thread
from flashgcg.flops.tally import Shares, Tally
from flashgcg.flops.threads import OlderThreads, counts_itself, thread_starts
from flashgcg.flops.unseen import unseen_work
from flashgcg.flops.usage import Sequences

__all__ = ["account", "billed_to", "recorder"]  # for the engine, besides what is defined here


@contextmanager
def count_flops(*, model: nn.Module | None = None, strict: bool = False) -> Iterator[Ledger]:
    """Counts the work launched inside: by this thread, its backward passes and the threads that it starts.

    Ledgers nest, and each gets everything inside it. Given a `model`, the ledger also counts by module and
    prices the tokens by the published formulas. For several models, pass a `torch.nn.ModuleDict`.
    With `strict`, work that cannot be counted raises `UnknownOperatorError`.
    """
    if not (model is None or isinstance(model, nn.Module)):
        raise InputError(
            f"model is a {type(model).__name__}. Pass a torch.nn.Module, or a ModuleDict of several."
        )
    with _users_ledger(None if model is None else ModuleWatch(model), strict) as ledger:
        yield ledger


def count_every_model() -> AbstractContextManager[Ledger]:
    """As `count_flops`, with every model that runs inside."""
    return _users_ledger(ModuleWatch(None), strict=False)


@contextmanager
def _users_ledger(watch: ModuleWatch | None, strict: bool) -> Iterator[Ledger]:
    ledger = Ledger(watch)
    with ExitStack() as stack:
        stack.enter_context(_opened(ledger, strict))
        if watch:
            stack.enter_context(module_calls)
        ledger._unseen = OlderThreads().that_ran
        yield ledger
    if strict and ledger.unknown:
        raise UnknownOperatorError(
            f"The FLOPs of {'; '.join(ledger.unknown)} cannot be counted. Give a kernel's with report_flops, "
            "run that work outside the ledger, or turn strict off."
        )


def metered() -> AbstractContextManager[Ledger]:
    """A ledger for our own code, which hands no work to an older thread, whatever runs beside it."""
    return _opened(Ledger(), strict=False)


@contextmanager
def _opened(ledger: Ledger, strict: bool) -> Iterator[Ledger]:
    counts_itself()
    with uncompiled, thread_starts, unseen_work, feeding(this_thread.recorder, ledger, strict):
        try:
            yield ledger
        finally:
            ledger._close()


@contextmanager
def flop_phase(name: str) -> Iterator[None]:
    """Bills the work inside to the phase `name`. Phases nest."""
    if not isinstance(name, str) or not name:
        raise InputError(f"The phase's name is {name!r}. Give a word such as 'judge'.")
    active = recorder()
    with in_phase(active, phases.entered(active.phase, name)):
        yield


def report_flops(name: str, flops: float) -> None:
    """Enters the work of a kernel that torch does not see in the open ledgers, if there are any.

    A multiply-add is 2. A Triton kernel or an operator of this name is then left out of `unknown`.
    """
    if not isinstance(name, str) or not name:
        raise InputError(f"The kernel's name is {name!r}. Give a word such as 'fused_mlp'.")
    if isinstance(flops, bool) or not isinstance(flops, Real) or not 0 <= flops < math.inf:
        raise InputError(f"The FLOPs of {name} are {flops!r}. Give a finite number, 0 or more.")
    active = recorder()
    if active.watcher:
        active.watcher.begin()
    active.count(name, (), int(flops))
    for ledger in active.ledgers:
        ledger._reported.add(name)


def report_pass(model: nn.Module, rows: int, tokens: int, cached: int, logits: int, backward: bool) -> None:
    """For the estimates: a pass of the engine's, which calls none of the model's modules."""
    active = this_thread.recorder
    for usage in active.usages():
        if phases.SELF_CHECK not in phases.names_in(active.phase):
            usage.bypassed(model, Sequences(rows, tokens, cached, logits), backward)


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
    active = this_thread.recorder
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
    active = this_thread.recorder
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
    active = this_thread.recorder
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


@contextmanager
def tallying() -> Iterator[Tally]:
    """Keeps this thread's launches out of its ledgers, for `Tally.book` to enter later."""
    active, tally = this_thread.recorder, Tally()
    with ExitStack() as stack:
        if not active.ledgers:
            stack.enter_context(metered())
        outer, active.tally = active.tally, tally
        try:
            yield tally
        finally:
            active.tally = outer


def divide(shares: Shares | None) -> None:
    """In a pass that several searches share: how the work of the next launches divides among them."""
    if tally := this_thread.recorder.tally:
        tally.shares = shares
