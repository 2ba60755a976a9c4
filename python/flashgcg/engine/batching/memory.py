"""How much working memory a model's passes may take."""

import gc
import math
from collections.abc import Callable
from functools import cached_property
from typing import Protocol, TypeVar
from weakref import WeakSet

import torch
from torch import nn

from flashgcg.errors import InputError
from flashgcg.models.memory import available_bytes, is_out_of_memory

T = TypeVar("T")

MEGABYTE = 2**20


class Holder(Protocol):
    def release(self) -> None:
        """Frees the memory that it keeps between passes and can do without."""


class MemoryBudget:
    """One for each model. When memory runs out, it shrinks for all of that model's jobs and replies."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self.device = model, device
        self.ceiling: float = math.inf
        self.holders: WeakSet[Holder] = WeakSet()

    @cached_property
    def default(self) -> int:
        if self.device.type == "cuda":
            return sum(available_bytes(self.device)) // 2
        # Not from the free memory, so that chunks, and with them the rounding, are the same in every run.
        weights = sum(each.numel() * each.element_size() for each in self._model.parameters())
        return max(256 * MEGABYTE, weights // 8)

    def shrink(self, too_much: int) -> None:
        """Call it outside the error's handler, whose traceback still holds the failed pass's tensors."""
        self.ceiling = min(self.ceiling, too_much // 2)
        for holder in list(self.holders):
            holder.release()
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def relax(self) -> None:
        """Forgets how much memory there was."""
        self.ceiling = math.inf
        if self.device.type == "cuda":
            vars(self).pop("default", None)


class Allowance:
    """One job's view of the budget: `memory_mb` if that is given, and never more than the ceiling."""

    def __init__(self, budget: MemoryBudget, memory_mb: float | None = None) -> None:
        self.budget = budget
        self._wanted = int(memory_mb * MEGABYTE) if memory_mb else budget.default
        self._largest_chunk = 0

    @property
    def size(self) -> int:
        return int(min(self._wanted, self.budget.ceiling))

    def chunk(self, bytes_each: int, wanted: int, *, least: int = 1, share: float = 1.0) -> int:
        """How many of `wanted` items fit in a share of the allowance, but no fewer than `least`."""
        count = max(least, min(wanted, int(self.size * share) // bytes_each))
        if count > least:
            self._largest_chunk = max(self._largest_chunk, int(count * bytes_each / share))
        return count

    def run(self, work: Callable[[], T]) -> T:
        """Runs `work`, which sizes its chunks with `chunk`, again with half of them until it fits."""
        before, has_shrunk = self.budget.ceiling, False
        while True:
            self._largest_chunk = 0
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if has_shrunk and not self._largest_chunk:
                    self.budget.ceiling = before  # one job that cannot fit must not starve the others
                    raise InputError(
                        f"One candidate does not fit in the memory left on {self.budget.device}. "
                        "Free some, shorten the prompt or load the model in a smaller dtype."
                    ) from error
            # Work without chunks, such as the gradient, may fit once what earlier steps kept is freed.
            self.budget.shrink(min(self.size, self._largest_chunk or self.size))
            has_shrunk = True
