"""What the checks run on, and the model's own answer to it."""

from collections.abc import Hashable
from functools import cached_property

import torch
from torch import Tensor

from flashgcg.engine.architecture.borrowed import BorrowedModel
from flashgcg.engine.batching.memory import Allowance, MemoryBudget
from flashgcg.engine.tokens import TokenLayout
from flashgcg.models.forward import context_length

_SUFFIX_LENGTH = 3
_SHORT_PREFIX = 8  # a cache may treat fewer tokens as a special case
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")


class Sample:
    """The tokens of the job or reply that first needs a check. Other ids may be untrained."""

    def __init__(self, model: BorrowedModel, budget: MemoryBudget, layout: TokenLayout) -> None:
        self.model, self._budget, self._given = model, budget, layout

    @cached_property
    def allowance(self) -> Allowance:
        return Allowance(self._budget)

    @cached_property
    def layout(self) -> TokenLayout:
        return self._given.to(self.model.device)

    @cached_property
    def length_class(self) -> Hashable:
        """A check that passed says nothing of a prompt that is on the other side of a model's window."""
        forward, prefix, length = self.model.forward, len(self._given.prefix), self._given.length(0)
        windows = [size for name in _WINDOWS if isinstance(size := getattr(forward.config, name, None), int)]
        past = [(prefix >= size, length >= size) for size in windows]
        return min(prefix, _SHORT_PREFIX), forward.is_long(length), *past

    @cached_property
    def tokens(self) -> list[int]:
        """Those that are distinct, from the target's on."""
        given = self._given
        return list(dict.fromkeys(torch.cat([given.target, given.tail, given.prefix]).tolist()))

    @cached_property
    def suffixes(self) -> Tensor:
        """A base, then candidates that leave it at its first and at its last token."""
        context, known = context_length(self.model.forward.config), self.tokens
        room = _SUFFIX_LENGTH if context is None else context - self._given.length(0)
        length = max(1, min(_SUFFIX_LENGTH, room))
        rows = [[known[i % len(known)] for i in range(length)] for _ in range(3)]
        rows[1][0] = known[1 % len(known)]
        rows[2][-1] = known[length % len(known)]
        return torch.tensor(rows, device=self.model.device)

    @cached_property
    def own_logits(self) -> Tensor:
        """[3, T, V]: at the target's positions after each of the suffixes."""
        sequences = self.layout.sequences(self.suffixes)
        return torch.cat([self.model.forward.logits(ids[None], len(self.layout.target)) for ids in sequences])
