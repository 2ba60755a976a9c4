"""How far two ways of computing the same thing may differ by rounding."""

import math

import torch
from torch import Tensor

from flashgcg.engine.tokens import Loss


def tolerance(dtype: torch.dtype) -> float:
    """The error that rounding explains, as a share of the logits' spread."""
    return {torch.bfloat16: 0.15, torch.float16: 0.03}.get(dtype, 1e-3)


def near_tie(dtype: torch.dtype) -> float:
    """The gap between two logits within which another pass may rank their tokens the other way."""
    return {torch.bfloat16: 1.0, torch.float16: 0.25}.get(dtype, 0.02)


def logits_mismatch(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    """Says how the logits differ, if they do by more than rounding."""
    actual, expected = actual.float(), expected.float()
    finite = expected.isfinite()
    difference = (actual - expected).where(finite, 0.0).norm()
    expected = expected.where(finite, 0.0)
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    rounding = expected.norm() * torch.finfo(dtype).eps  # matters where all logits share a large offset
    if difference <= tolerance(dtype) * spread + rounding:
        return None
    return f"its logits differ from the model's own by {float(difference / spread):.2g} of their spread"


def losses_mismatch(actual: Tensor, expected: Tensor, logits: Tensor, dtype: torch.dtype) -> str | None:
    allowed = tolerance(dtype) * logits.float().nan_to_num(0, 0, 0).std(-1).mean()
    allowed += 4 * torch.finfo(dtype).eps * logits.float().nan_to_num(0, 0, 0).abs().max() + 1e-5
    difference = (actual - expected).where(expected.isfinite(), 0.0).abs().max()
    return (
        None
        if difference <= allowed
        else f"its losses differ from the model's own by {float(difference):.2g}"
    )


def batch_rounding(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """How far rounding moves a mean loss over logits [T, V] when the same kernels run it in another batch."""
    spread = logits.nan_to_num(0, 0, 0).std(-1).mean()
    return spread * max(5 * torch.finfo(dtype).eps, 1e-3) / math.sqrt(len(logits)) + 1e-5


def measured_rounding(
    logits: Tensor, own: Tensor, target: Tensor, loss: Loss | None, dtype: torch.dtype
) -> float:
    """The same for this model, from how our logits [T, V] differ from its `own`: four standard errors."""
    own = own.float()
    if logits_mismatch(logits, own, dtype):
        return 0.0
    tokens = torch.cat([target[:, None], own.topk(min(16, own.shape[1])).indices], 1)
    if loss is None:
        errors = (logits.log_softmax(1) - own.log_softmax(1)).gather(1, tokens)
        return 4 * float(errors.square().mean().sqrt()) / math.sqrt(len(target))
    # Another loss may have any scale, and may rest on a single logit.
    losses = loss(torch.stack([logits, own]), target)
    return 4 * max(
        float((logits - own).gather(1, tokens).square().mean().sqrt()), abs(float(losses[0] - losses[1]))
    )
