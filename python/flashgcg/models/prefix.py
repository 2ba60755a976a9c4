"""The prompt in a model's own cache, which any number of sequences can continue."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flashgcg.models.forward import Forward, is_plain_cache


def map_cache(change: Callable[..., Tensor], *caches: Any) -> Any:
    """A cache in which each tensor with a row for every sequence is `change` of those in `caches`."""
    first = caches[0]
    if isinstance(first, Tensor):
        return change(*caches) if first.ndim > 1 else first
    if isinstance(first, list | tuple):
        return type(first)(map_cache(change, *same) for same in zip(*caches, strict=True))
    if isinstance(first, dict):
        return {key: map_cache(change, *(each[key] for each in caches)) for key in first}
    if not isinstance(first, type) and any("Cache" in kind.__name__ for kind in type(first).__mro__):
        changed = copy.copy(first)
        vars(changed).update(map_cache(change, *map(vars, caches)))
        return changed
    return first


def token_bytes(forward: Forward) -> int:
    """A generous estimate of what a token takes in the model's own cache."""
    layers, width = (getattr(forward.config, name, 0) for name in ("num_hidden_layers", "hidden_size"))
    return int(2 * layers * width * forward.dtype.itemsize)


def _saved_copy(saved: Tensor) -> Tensor:
    """A recurrent layer overwrites states that its own backward pass needs, so autograd saves copies."""
    is_weight = isinstance(saved, nn.Parameter) or isinstance(saved._base, nn.Parameter)
    return saved if is_weight else saved.detach().clone()


@dataclass(frozen=True)
class Prefix:
    forward: Forward
    cache: Any
    length: int
    stepwise: bool = False  # Mamba's layers read their state only when they are given a single token

    @staticmethod
    def read(
        forward: Forward, ids: Tensor, keep: int = 1, *, stepwise: bool = False
    ) -> tuple[Tensor, "Prefix"]:
        """Runs ids [length]. Also returns the logits [keep, V] at their last `keep` positions."""
        logits, cache = forward.resume(ids[None], keep, len(ids), None)
        return logits[0], Prefix(forward, cache, len(ids), stepwise)

    @property
    def has_states(self) -> bool:
        """Whether it holds more than attention's keys and values."""
        return not is_plain_cache(self.cache)

    def bytes_after(self, tokens: int) -> int:
        """Of one sequence's cache once it has gone on: keys grow, and a state is copied as it is updated."""
        sizes: list[int] = []

        def note(tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes)
            return tensor

        map_cache(note, self.cache)
        layers = getattr(self.cache, "layers", ())
        keys = [
            each for layer in layers if (each := getattr(layer, "keys", None)) is not None and each.numel()
        ]
        growth = sum(2 * tokens * each.nbytes // each.shape[-2] for each in keys)
        return (3 if self.has_states else 1) * sum(sizes) + growth

    def logits(self, ids: Tensor, keep: int) -> Tensor:
        """[batch, keep, V] for the last `keep` positions of ids [batch, length], each after the prefix."""
        cache = copy.deepcopy(self.cache)
        if not self.has_states:
            if len(ids) > 1:
                cache.batch_repeat_interleave(len(ids))
            return self.forward.resume(ids, keep, self.length + ids.shape[1], cache)[0]
        cache = map_cache(lambda each: each.repeat_interleave(len(ids), 0), cache)
        length, found = self.length, []
        for part in ids.split(1 if self.stepwise else ids.shape[1], 1):
            length += part.shape[1]
            with torch.autograd.graph.saved_tensors_hooks(_saved_copy, lambda saved: saved):
                logits, cache = self.forward.resume(part, min(keep, part.shape[1]), length, cache)
            if length > self.length + ids.shape[1] - keep:
                found.append(logits)
        return torch.cat(found, 1)
