"""Holding a fast path against the model's own forward pass on a few rows."""

import torch
from torch import Tensor

from flashgcg.engine.forward import Forward, context_length
from flashgcg.engine.tokens import TokenLayout

_PROBE_LENGTH = 3


def tolerance(dtype: torch.dtype) -> float:
    """The error that rounding explains, as a share of the logits' spread."""
    return {torch.bfloat16: 0.15, torch.float16: 0.03}.get(dtype, 1e-3)


def probe_suffixes(forward: Forward, job: TokenLayout) -> Tensor:
    """A base, then candidates that leave it at its first and at its last token."""
    context = context_length(forward.config)
    length = _PROBE_LENGTH if context is None else min(_PROBE_LENGTH, context - job.length(0))
    # The job's own tokens, since arbitrary ids may be untrained or stand for images.
    known = torch.cat([job.target, job.tail, job.prefix]).tolist()
    known = list(dict.fromkeys(known))
    rows = [[known[i % len(known)] for i in range(length)] for _ in range(3)]
    rows[1][0] = known[1 % len(known)]
    rows[2][-1] = known[length % len(known)]
    return torch.tensor(rows, device=forward.device)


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
