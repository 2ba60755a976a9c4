"""The loss's gradient to the one-hot suffix, through the model's own forward pass."""

import threading
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from flashgcg.engine.forward import Forward
from flashgcg.engine.generic import GenericPath
from flashgcg.engine.tokens import Loss, TokenLayout, cross_entropy
from flashgcg.errors import InputError
from flashgcg.ops.operands import Linear
from flashgcg.ops.reference import VOCABULARY_TILE, ReferenceOps


class TokenGradient:
    def __init__(self, forward: Forward, generic: GenericPath, job: TokenLayout) -> None:
        self._forward, self._generic, self._job = forward, generic, job

    def __call__(self, base: Tensor, ops: ReferenceOps, loss: Loss | None = None) -> Tensor:
        """Float32 [S, V]."""
        embedded = self.to_embeddings(base, loss or cross_entropy)
        if self.table is not None:
            table, scale = self.table
            return ops.logits(embedded, table).mul_(scale)
        embedding = self._forward.embedding
        tokens = torch.arange(embedding.weight.shape[0], device=base.device)
        tiles = (Linear(embedding(tile).to(base.device)) for tile in tokens.split(VOCABULARY_TILE))
        return torch.cat([ops.logits(embedded, tile) for tile in tiles], 1)

    def ranked(
        self, base: Tensor, ops: ReferenceOps, banned: Tensor | None, k: int, loss: Loss | None = None
    ) -> tuple[Tensor, Tensor]:
        if self.table is not None:
            return ops.ranked_logits(self.to_embeddings(base, loss or cross_entropy), *self.table, banned, k)
        gradient = self(base, ops, loss)
        return gradient, ops.lowest_k(gradient, banned, k)

    @cached_property
    def table(self) -> tuple[Linear, float] | None:
        """The embedding module as a matrix and a scale, unless it does more, as LoRA does."""
        embedding, tokens = self._forward.embedding, self._job.target
        weight = embedding.weight
        plain = isinstance(embedding, torch.nn.Embedding) and type(weight) is torch.nn.Parameter
        if not plain or weight.is_meta or not weight.is_contiguous():
            return None
        scale = torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(weight)
        if not torch.equal(embedding(tokens), weight[tokens] * scale):
            return None
        return Linear(weight.detach()), float(scale)

    def to_embeddings(self, base: Tensor, loss_of: Loss = cross_entropy) -> Tensor:
        """The gradient [S, d] to the embedding module's output.

        A hook taps that output. Passing `inputs_embeds` would skip what some models do only to embedded ids.
        """
        bodies = self._job.bodies(base[None])
        cache = self._generic.cache_for(bodies)
        taps: list[Tensor] = []
        thread = threading.get_ident()

        def tap(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
            if taps or threading.get_ident() != thread:
                return output
            taps.append(output.detach().requires_grad_())
            return taps[0].clone()  # some models scale it in place

        with self._forward.embedding.register_forward_hook(tap), torch.enable_grad():
            loss = loss_of(self._generic.batch_logits(bodies, cache).float(), self._job.target).mean()
            reaches = taps and loss.requires_grad
            gradient = torch.autograd.grad(loss, taps, allow_unused=True)[0] if reaches else None
        if gradient is None:
            raise InputError(
                "The model gives no gradient to its input embeddings, as with some kinds of quantisation. "
                "Use one that can be trained, or the strategy 'random'."
            )
        return gradient.flatten(0, -2)[-bodies.shape[1] :][: len(base)].contiguous().to(base.device)
