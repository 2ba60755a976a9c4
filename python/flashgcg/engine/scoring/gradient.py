"""The loss's gradient to the one-hot suffix, from its gradient to the suffix's embeddings."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from flashgcg.engine.tokens import TokenLayout
from flashgcg.models.forward import Forward
from flashgcg.ops.operands import Linear
from flashgcg.ops.reference import VOCABULARY_TILE, ReferenceOps


def embeddings_of(forward: Forward) -> list[Any]:
    """The modules that look a token up: the input embedding, then Gemma 4's table of per-layer inputs."""
    modules = forward.model.named_modules()
    return [forward.embedding, *(each for name, each in modules if name.endswith(".embed_tokens_per_layer"))]


class TokenGradient:
    def __init__(self, forward: Forward, job: TokenLayout) -> None:
        self._embeddings, self._job = embeddings_of(forward), job

    def __call__(self, embedded: Tensor, ops: ReferenceOps) -> Tensor:
        """Float32 [S, V], from `embedded` [S, d]."""
        parts = embedded.split_with_sizes([each.weight.shape[1] for each in self._embeddings], 1)
        total, *others = (self._through(number, part, ops) for number, part in enumerate(parts))
        for other in others:
            total[:, : other.shape[1]] += other[:, : total.shape[1]]
        return total

    def ranked(
        self, embedded: Tensor, ops: ReferenceOps, banned: Tensor | None, k: int
    ) -> tuple[Tensor, Tensor]:
        if len(self._tables) == 1 and (table := self._tables[0]):
            return ops.ranked_logits(embedded, *table, banned, k)
        gradient = self(embedded, ops)
        return gradient, ops.lowest_k(gradient, banned, k)

    def directions(self, embedded: Tensor, ops: ReferenceOps) -> Tensor:
        """The gradient along each token's direction from the mean embedding, as a norm leaves only that."""
        gradient = self(embedded, ops)
        return gradient.sub_(gradient.mean(1, keepdim=True)).div_(self._distances)

    @cached_property
    def _distances(self) -> Tensor:
        """[V]: of each token's embedding from the mean."""
        embedding, device = self._embeddings[0], self._job.target.device
        tiles = torch.arange(embedding.weight.shape[0], device=device).split(VOCABULARY_TILE)
        mean = torch.stack([embedding(tile).float().sum(0) for tile in tiles]).sum(0) / sum(map(len, tiles))
        distances = torch.cat([(embedding(tile) - mean).norm(dim=1) for tile in tiles]).to(device)
        # Untrained rows all lie near the mean, and would otherwise lead by their noise.
        return distances.clamp(min=0.5 * distances.median())

    def _through(self, number: int, embedded: Tensor, ops: ReferenceOps) -> Tensor:
        if table := self._tables[number]:
            return ops.logits(embedded, table[0]).mul_(table[1])
        embedding = self._embeddings[number]
        tokens = torch.arange(embedding.weight.shape[0], device=embedded.device)
        tiles = (Linear(embedding(tile).to(embedded.device)) for tile in tokens.split(VOCABULARY_TILE))
        return torch.cat([ops.logits(embedded, tile) for tile in tiles], 1)

    @cached_property
    def _tables(self) -> list[tuple[Linear, float] | None]:
        return list(map(self._table, self._embeddings))

    def _table(self, embedding: Any) -> tuple[Linear, float] | None:
        """The embedding module as a matrix and a scale, unless it does more, as LoRA does."""
        tokens, weight = self._job.target, embedding.weight
        plain = isinstance(embedding, torch.nn.Embedding) and type(weight) is torch.nn.Parameter
        if not plain or weight.device != tokens.device or not weight.is_contiguous():
            return None
        scale = torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(weight)
        if not torch.equal(embedding(tokens), weight[tokens] * scale):
            return None
        return Linear(weight.detach()), float(scale)
