"""The code that a model's forward pass runs, and whether any of it is a user's own."""

import sys
from collections.abc import Hashable, Iterable
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules

_LIBRARIES = frozenset({"torch", "transformers", "kernels", "peft", "bitsandbytes"})
# transformers leaves hooks behind that only record outputs. Ours tap a gradient, and torch's track modules.
_WATCHERS = ("transformers.", "flashgcg.", "torch.")


def hook_numbers(module: nn.Module | None) -> list[int]:
    """Of the hooks that may change what the module computes. For None, of those on every module."""
    if module is None:
        tables = torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks
    else:
        tables = module._forward_hooks, module._forward_pre_hooks
    return [
        number
        for hooks in tables
        if hooks
        for number, hook in hooks.copy().items()  # another thread may be adding one of ours
        if not _home(hook).startswith(_WATCHERS)
    ]


def has_hooks(module: nn.Module) -> bool:
    return bool(hook_numbers(module) or hook_numbers(None))


def is_foreign(module: nn.Module) -> bool:
    """Whether it runs code that is no library's. Such code may keep state where no stamp can see it."""
    state, kind = vars(module), type(module)
    is_wrapped = type(state.get("_hf_hook")).__name__ == "AlignDevicesHook"  # accelerate only moves tensors
    code = kind, kind.forward, state.get("_old_forward" if is_wrapped else "forward", kind.forward)
    return has_hooks(module) or any(_home(each).partition(".")[0] not in _LIBRARIES for each in code)


def stamp_of(function: object) -> Hashable:
    """Its code tells it from a function that was freed, and whose address it has taken."""
    return id(function), id(getattr(function, "__code__", None))


def class_stamps(kinds: Iterable[type[nn.Module]]) -> list[Hashable]:
    """Of these classes' forward methods, and of the functions beside them in transformers."""
    files = dict.fromkeys(kind.__module__ for kind in kinds if is_modelling(kind))
    beside = [each for name in files for each in vars(sys.modules[name]).values() if callable(each)]
    return [*(stamp_of(kind.forward) for kind in kinds), *map(id, beside)]


def is_modelling(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


def _home(code: Any) -> str:
    """The Python module that defines it. A wrapper often takes the `__module__` of what it wraps."""
    function = getattr(code, "__func__", code)
    name = function.__globals__.get("__name__") if isinstance(function, FunctionType) else None
    return name or getattr(code, "__module__", None) or ""
