"""Noticing that a model has changed, as one does while it is trained."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flashgcg.flops.counting import self_reported

_SAMPLES = 64  # values read from each matrix
_MOST_COPIED = 2**16  # the engine keeps copies of norms and other small weights, so it reads those whole
_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Those of `model.modules()`, which takes several times as long, since it also builds their names."""
    found, seen = [model], {id(model)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def structure(model: nn.Module) -> Hashable:
    """Which modules, code, hooks, adapters and tensors a model has, and where they lie. Not their values."""
    modules = modules_of(model)
    parts: list[Any] = [_code(kind.forward) for kind in dict.fromkeys(type(each) for each in modules)]
    for module in modules:
        state = vars(module)
        parts.append(id(module))
        if "forward" in state:
            parts.append(_code(state["forward"]))
        for hooks in (state["_forward_hooks"], state["_forward_pre_hooks"]):
            if hooks:  # copied, since another thread may be adding one of ours
                parts += [number for number, hook in hooks.copy().items() if not is_recording_hook(hook)]
        for each in state["_parameters"].values():
            # accelerate swaps offloaded parameters in and out on every call, which changes no weight.
            if each is not None and not each.is_meta:
                parts += id(each), each.dtype, _address(each)
        if "_disable_adapters" in state:
            parts.append(repr([state.get(name) for name in _ADAPTER_STATE]))
    return tuple(parts)


def is_recording_hook(hook: object) -> bool:
    """transformers leaves hooks behind that only record outputs, and ours tap them for a gradient."""
    return (getattr(hook, "__module__", None) or "").startswith(("transformers.", "flashgcg."))


def has_hooks(module: nn.Module) -> bool:
    """Whether it has any that may change what it computes."""
    hooks = [*module._forward_hooks.copy().values(), *module._forward_pre_hooks.copy().values()]
    return not all(map(is_recording_hook, hooks))


def _code(function: object) -> Hashable:
    """The code tells it from a function that was freed, and whose address it has taken."""
    return id(function), id(getattr(function, "__code__", None))


def _address(parameter: Tensor) -> int:
    return parameter.data_ptr() if type(parameter) is nn.Parameter else 0


class Stamp(NamedTuple):
    """What a model was like at some moment. It holds no weights.

    torch counts changes in place, but not those made through `.data`, so it has some values too.
    """

    structure: Hashable
    versions: list[int]
    samples: list[Tensor]  # as bytes, so that NaN equals itself

    def has_values_of(self, other: "Stamp") -> bool:
        """For a stamp of the same structure."""
        with self_reported():
            return self.versions == other.versions and all(map(torch.equal, self.samples, other.samples))


class WeightsWatch:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._parameters = model, [each for each in model.parameters() if not each.is_meta]
        self._views: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        with self_reported():
            for each in self._parameters:
                if type(each) is nn.Parameter and each.is_contiguous():
                    is_copied = each.ndim != 2 and each.numel() <= _MOST_COPIED
                    view = each.detach().view(-1)[:: 1 if is_copied else each.numel() // _SAMPLES | 1]
                    self._views.setdefault((view.device, view.dtype), []).append(view)
        self.stamp = self._read()

    def is_current(self) -> bool:
        now = self._read()
        return now.structure == self.stamp.structure and now.has_values_of(self.stamp)

    def _read(self) -> Stamp:
        versions = [each._version for each in self._parameters if not each.is_inference()]
        with self_reported():
            samples = [torch.cat(views).view(torch.uint8) for views in self._views.values()]
        return Stamp(structure(self._model), versions, samples)
