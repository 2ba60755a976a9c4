"""Keys and values of every layer, in one tensor."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from flashgcg.engine.architectures import Architecture
from flashgcg.ops.operands import KeyValues


class Cache:
    def __init__(self, data: Tensor) -> None:
        self.data = data  # [layers, 2, slots, key width]

    @staticmethod
    def empty(model: Architecture, slots: int, *, every_layer: bool = True) -> "Cache":
        """Rows that no later pass reads can use one layer's room for all layers."""
        shape = (len(model.layers) if every_layer else 1, 2, slots, model.key_width)
        return Cache(torch.empty(shape, dtype=model.dtype, device=model.device))

    @staticmethod
    def joined(caches: Sequence["Cache"]) -> "Cache":
        """A copy of their slots, end to end."""
        return Cache(torch.cat([cache.data for cache in caches], 2))

    @property
    def slots(self) -> int:
        return self.data.shape[2]

    def layer(self, number: int) -> KeyValues:
        return self._layers[number % len(self._layers)]

    def copy_from(self, other: "Cache", first: int, count: int) -> None:
        """Fills the first `count` slots from those of `other` that begin at `first`."""
        self.data[:, :, :count] = other.data[:, :, first : first + count]

    @cached_property
    def _layers(self) -> list[KeyValues]:
        halves = self.data.flatten(0, 1).unbind()
        return list(map(KeyValues, halves[::2], halves[1::2]))
