"""The loss's gradient to the one-hot suffix, from its gradient to the suffix's embeddings."""

from functools import cached_property

import torch
from torch import Tensor

from flashgcg.engine.forward import Forward
from flashgcg.engine.tokens import TokenLayout
from flashgcg.ops.operands import Linear
from flashgcg.ops.reference import VOCABULARY_TILE, ReferenceOps


class TokenGradient:
    def __init__(self, forward: Forward, job: TokenLayout) -> None:
        self._forward, self._job = forward, job

    def __call__(self, embedded: Tensor, ops: ReferenceOps) -> Tensor:
        """Float32 [S, V], from `embedded` [S, d]."""
        if self.table is not None:
            table, scale = self.table
            return ops.logits(embedded, table).mul_(scale)
        embedding = self._forward.embedding
        tokens = torch.arange(embedding.weight.shape[0], device=embedded.device)
        tiles = (Linear(embedding(tile).to(embedded.device)) for tile in tokens.split(VOCABULARY_TILE))
        return torch.cat([ops.logits(embedded, tile) for tile in tiles], 1)

    def ranked(
        self, embedded: Tensor, ops: ReferenceOps, banned: Tensor | None, k: int
    ) -> tuple[Tensor, Tensor]:
        if self.table is not None:
            return ops.ranked_logits(embedded, *self.table, banned, k)
        gradient = self(embedded, ops)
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
