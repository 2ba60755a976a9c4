"""The fixed part of a scoring job, and what scoring one suffix reveals."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]  # float32 logits [B, T, V] and the target [T] to losses [B]


@dataclass(frozen=True)
class TokenLayout:
    """A sequence is prefix + suffix + tail + target."""

    prefix: Tensor
    tail: Tensor
    target: Tensor

    def bodies(self, suffixes: Tensor) -> Tensor:
        """The inputs after the prefix. Their last len(target) rows predict the target."""
        fixed = torch.cat([self.tail, self.target[:-1]])
        return torch.cat([suffixes, fixed.expand(len(suffixes), -1)], 1)

    def length(self, suffix_length: int) -> int:
        return len(self.prefix) + suffix_length + len(self.tail) + len(self.target)


def token_losses(logits: Tensor, target: Tensor) -> Tensor:
    """Float32 cross-entropy [..., T] of logits [..., T, V]."""
    logits = logits.float()
    return logits.logsumexp(-1) - logits.gather(-1, target.expand(logits.shape[:-1])[..., None])[..., 0]


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return token_losses(logits, target).mean(-1)
