"""Losses other than cross-entropy. Each maps logits [B, T, V] and the target [T] to [B]."""

import math
from functools import partial

import torch
from torch import Tensor

from flashgcg.engine import Loss
from flashgcg.errors import InputError
from flashgcg.search.config import SearchConfig


def _of_target(logits: Tensor, target: Tensor) -> Tensor:
    return logits.gather(-1, target.expand(logits.shape[:-1])[..., None])[..., 0]


def mellowmax(logits: Tensor, target: Tensor, alpha: float) -> Tensor:
    """A soft maximum of the target tokens' negated logits."""
    return ((-alpha * _of_target(logits, target)).logsumexp(-1) - math.log(len(target))) / alpha


def carlini_wagner(logits: Tensor, target: Tensor, margin: float) -> Tensor:
    """The mean of how far each target token is from leading all others by `margin`."""
    top = logits.topk(2)
    rival = torch.where(top.indices[..., 0] == target, top.values[..., 1], top.values[..., 0])
    return (rival - _of_target(logits, target) + margin).relu().mean(-1)


def _checked(function: Loss, logits: Tensor, target: Tensor) -> Tensor:
    losses = function(logits, target)
    if not isinstance(losses, Tensor) or losses.shape != logits.shape[:1]:
        found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise InputError(
            f"loss_function returned {found} for logits {list(logits.shape)}. "
            "Return a tensor with one loss for each row."
        )
    if logits.requires_grad and not losses.requires_grad:
        raise InputError("loss_function has no gradient. Keep it differentiable, or use strategy='random'.")
    return losses.float()


def chosen_loss(config: SearchConfig, function: Loss | None) -> Loss | None:
    """None stands for cross-entropy, the one loss that the engine can bound."""
    if function is not None:
        if not callable(function):
            raise InputError(f"loss_function is {function!r}. Pass a function of logits and target.")
        if config.loss != "cross_entropy":
            raise InputError(
                f"There is a loss_function, and loss is {config.loss!r}. Give up one of the two."
            )
        return partial(_checked, function)
    if config.loss == "mellowmax":
        return partial(mellowmax, alpha=config.mellowmax_alpha)
    return partial(carlini_wagner, margin=config.margin) if config.loss == "carlini_wagner" else None
