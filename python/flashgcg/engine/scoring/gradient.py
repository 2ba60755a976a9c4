"""The loss's gradient to the one-hot suffix, from its gradient to the suffix's embeddings."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from flashgcg.engine.architecture.borrowed import BorrowedModel
from flashgcg.ops.operands import Linear
from flashgcg.ops.reference import VOCABULARY_TILE, ReferenceOps


class TokenGradient:
    def __init__(self, model: BorrowedModel, scales: Sequence[float | None] | None) -> None:
        """`scales` has the factor on each embedding module's matrix, or None where it has to be called."""
        self._embeddings, self._device = model.embeddings, model.device
        pairs = zip(self._embeddings, scales or [None] * len(self._embeddings), strict=True)
        self._tables = [
            None if scale is None else (Linear(each.weight.detach()), scale) for each, scale in pairs
        ]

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
        embedding, device = self._embeddings[0], self._device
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
