"""Borrows a module's weights for our kernels, or finds that the module has to be called."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from flashgcg.engine.architecture.blocks import ModuleProjection, Projection
from flashgcg.models.code import has_hooks
from flashgcg.ops.operands import Linear, Norm


def device_of(module: nn.Module) -> torch.device:
    """Where it runs. accelerate keeps offloaded weights on the meta device, and fetches them for a call."""
    for part in module.modules():
        for parameter in part.parameters(recurse=False):
            hook = getattr(part, "_hf_hook", None)
            target = getattr(hook, "execution_device", None) if parameter.is_meta else None
            return parameter.device if target is None else torch.empty(0, device=target).device
    raise ValueError(f"{type(module).__name__} has no weights")


def floats(module: nn.Module, name: str) -> Tensor:
    """A small weight in float32, which is kept in memory if it was offloaded."""
    tensor: Tensor = getattr(module, name)
    hook = getattr(module, "_hf_hook", None)
    if tensor.is_meta and hook is not None:
        tensor = hook.weights_map[name].to(hook.execution_device)
    return tensor.detach().float()


def copied(module: nn.Module, device: torch.device) -> nn.Module:
    """A small module's copy, without accelerate's hook, which holds tied and offloaded weights."""
    if (hook := vars(module).get("_hf_hook")) is None:
        return copy.deepcopy(module)
    clone = copy.deepcopy(module, {id(hook): None})
    vars(clone)["forward"] = clone._old_forward
    return clone.to(device)


def _runs_its_own_forward(module: nn.Module) -> bool:
    """accelerate wraps it to bring the input to the weights' device, which the decoder does itself."""
    state = vars(module)
    if type(state.get("_hf_hook")).__name__ == "AlignDevicesHook" and not state["_hf_hook"].offload:
        return getattr(state["_old_forward"], "__func__", None) is type(module).forward
    return "forward" not in state


def projections(module: nn.Module, dtype: torch.dtype, *widths: int) -> list[Projection]:
    """The module's output, cut into parts of these widths."""
    cuts = [slice(sum(widths[:i]), sum(widths[: i + 1])) for i in range(len(widths))]
    if (
        type(module) is not nn.Linear
        or type(module.weight) is not nn.Parameter
        or module.weight.dtype != dtype
        or not module.weight.is_contiguous()
        or not _runs_its_own_forward(module)
        or has_hooks(module)
    ):
        return [ModuleProjection(module, cut) for cut in cuts]
    weight, bias = module.weight.detach(), module.bias
    return [Linear(weight[cut], None if bias is None else bias.detach()[cut]) for cut in cuts]


def epsilon(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


def rms_norm(module: nn.Module, offset: float = 0.0) -> Norm:
    weight = floats(module, "weight")
    return Norm(weight + offset if offset else weight, epsilon(module))
