"""Runs a layer's projections: on our kernels, or through the model's own module where it has to be called."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from flashgcg.engine.architecture.blocks import ModuleProjection, Projection
from flashgcg.errors import InputError
from flashgcg.flops.counting import watched
from flashgcg.ops.operands import Linear
from flashgcg.ops.reference import ReferenceOps

NO_GRADIENT = (
    "The model gives no gradient to its input embeddings, as with some kinds of quantisation. "
    "Use one that can be trained, or the strategy 'random'."
)


def project(ops: ReferenceOps, x: Tensor, *projections: Projection) -> list[Tensor]:
    linears = [each for each in projections if isinstance(each, Linear)]
    plain = ops.linears(x, linears) if linears else []
    if len(plain) == len(projections):
        return plain
    called = _call(x, [each for each in projections if isinstance(each, ModuleProjection)])
    return [(plain if isinstance(each, Linear) else called).pop(0) for each in projections]


def project_backward(
    ops: ReferenceOps, gradients: Sequence[Tensor], x: Tensor | None, *projections: Projection
) -> Tensor:
    """The gradient to the input `x`, which only called modules need: they run again, under autograd."""
    pairs = list(zip(gradients, projections, strict=True))
    plain = [(gradient, each) for gradient, each in pairs if isinstance(each, Linear)]
    total = ops.linear_backward(*zip(*plain, strict=True)) if plain else None
    if called := [(gradient, each) for gradient, each in pairs if isinstance(each, ModuleProjection)]:
        assert x is not None
        seeds, modules = zip(*called, strict=True)
        (through_modules,) = by_autograd(lambda x: _call(x, modules), seeds, x)
        total = through_modules if total is None else total.add_(through_modules)
    assert total is not None
    return total


def by_autograd(
    function: Callable[..., Tensor | list[Tensor]], gradients: Sequence[Tensor], *inputs: Tensor
) -> list[Tensor]:
    """Runs `function` again, and takes the `gradients` to its outputs back to its inputs."""
    with watched(), torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        outputs = function(*leaves)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        reaches = all(each.requires_grad for each in outputs)
        found = torch.autograd.grad(outputs, leaves, gradients, allow_unused=True) if reaches else ()
    if not found or any(each is None for each in found):
        raise InputError(NO_GRADIENT)
    return [each.contiguous() for each in found]


def _call(x: Tensor, projections: Sequence[ModuleProjection]) -> list[Tensor]:
    modules: dict[nn.Module, Tensor] = {}  # a fused module runs once for all of its parts
    with watched():
        for module in dict.fromkeys(each.module for each in projections):
            modules[module] = module(x[None])[0].to(x.device, x.dtype).contiguous()
    return [modules[each.module][:, each.columns] for each in projections]
