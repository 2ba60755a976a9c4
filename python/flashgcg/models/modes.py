"""torch's and the model's modes for a pass, set whatever the caller had, and put back afterwards."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from flashgcg.models.weights import modules_of

_lock = threading.Lock()
_overrides: dict[Hashable, tuple[int, Callable[[], None]]] = {}  # how many hold each, and what undoes it


@contextmanager
def _override(key: Hashable, apply: Callable[[], Callable[[], None]]) -> Iterator[None]:
    """For state that threads share: the first to come applies it, and the last to leave undoes it."""
    with _lock:
        holders, undo = _overrides.get(key) or (0, apply())
        _overrides[key] = holders + 1, undo
    try:
        yield
    finally:
        with _lock:
            holders, undo = _overrides.pop(key)
            if holders > 1:
                _overrides[key] = holders - 1, undo
            else:
                undo()


def _stop_training(modules: Iterable[nn.Module]) -> Callable[[], None]:
    def set_training(training: bool) -> None:
        for module in changed:
            vars(module)["training"] = training

    changed = [module for module in modules if module.training]
    set_training(False)
    return partial(set_training, True)


def _avoid_cudnn_attention() -> Callable[[], None]:
    """cuDNN builds a plan for each new shape, and replies and batches have a new one at nearly every call."""
    flags = torch.backends.cuda
    undo = partial(flags.enable_cudnn_sdp, flags.cudnn_sdp_enabled())
    if flags.math_sdp_enabled():  # otherwise the caller has chosen kernels, and may have left no other
        flags.enable_cudnn_sdp(False)
    return undo


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """No autocast, gradients or inference mode on this thread."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def evaluating(model: nn.Module, device: torch.device, modules: Iterable[nn.Module] = ()) -> Iterator[None]:
    """`plain_arithmetic`, no dropout and no cuDNN attention. The model's `modules` save a walk over it."""
    with (
        plain_arithmetic(device),
        _override(id(model), lambda: _stop_training(modules or modules_of(model))),
        _override("cudnn", _avoid_cudnn_attention),
    ):
        yield
