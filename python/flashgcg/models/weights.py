"""Noticing that a model has changed since its prefix was cached, as one does while it is trained."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from flashgcg.flops.counting import self_reported

_SAMPLES = 64  # values read from each parameter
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
    """Which modules, hooks, adapters and tensors a model has, and where they lie. Not their values."""
    parts: list[Any] = []
    for module in modules_of(model):
        state = vars(module)
        parts += id(module), id(state.get("forward"))
        for hooks in (state["_forward_hooks"], state["_forward_pre_hooks"]):
            if hooks:
                parts += [id(hook) for hook in hooks.values() if not is_recording_hook(hook)]
        for each in state["_parameters"].values():
            if each is not None:
                parts += id(each), each.dtype, _address(each)
        if "_disable_adapters" in state:
            parts.append(repr([state.get(name) for name in _ADAPTER_STATE]))
    return tuple(parts)


def is_recording_hook(hook: object) -> bool:
    """transformers leaves hooks of its own behind, which only record outputs."""
    return getattr(hook, "__module__", "").startswith("transformers.")


def _is_plain(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and not parameter.is_meta and parameter.is_contiguous()


def _address(parameter: Tensor) -> int:
    return parameter.data_ptr() if type(parameter) is nn.Parameter else 0


class WeightsStamp:
    """torch counts changes in place, but not those made through `.data`, so some values are compared too."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        parameters = list(model.parameters())
        self._structure, self._parameters = (
            structure(model),
            [each for each in parameters if not each.is_meta],
        )
        # accelerate swaps offloaded parameters in and out on every call, which changes no weight.
        self._offloaded = len(self._parameters) < len(parameters)
        self._views: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        with self_reported():
            for parameter in filter(_is_plain, self._parameters):
                view = parameter.detach().view(-1)[:: parameter.numel() // _SAMPLES | 1]
                self._views.setdefault((view.device, view.dtype), []).append(view)
        self._versions, self._samples = self._read_versions(), self._read_samples()

    def is_current(self) -> bool:
        return (
            (self._offloaded or structure(self._model) == self._structure)
            and self._read_versions() == self._versions
            and all(map(torch.equal, self._read_samples(), self._samples))
        )

    def _read_versions(self) -> list[int]:
        return [each._version for each in self._parameters if not each.is_inference()]

    def _read_samples(self) -> list[Tensor]:
        """As bytes, so that NaN equals itself."""
        with self_reported():
            return [torch.cat(views).view(torch.uint8) for views in self._views.values()]
