"""How much working memory a chunk of candidates may take."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from flashgcg.errors import InputError
from flashgcg.models.memory import available_bytes, is_out_of_memory

T = TypeVar("T")

MEGABYTE = 2**20


def default_budget(model: nn.Module, device: torch.device) -> int:
    if device.type == "cuda":
        return sum(available_bytes(device)) // 2
    # Not from the free memory, so that chunks, and with them the rounding, are the same in every run.
    weights = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    return max(256 * MEGABYTE, weights // 8)


class MemoryBudget:
    """A number of bytes that shrinks when memory runs out, and stays shrunk."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.on_shrink: list[Callable[[], None]] = []  # frees what was sized to the larger budget
        self._device = device
        self._largest_chunk = 0

    def chunk(self, bytes_each: int, wanted: int, *, least: int = 1, share: float = 1.0) -> int:
        """How many of `wanted` items fit in a share of the budget, but no fewer than `least`."""
        count = max(least, min(wanted, int(self.size * share) // bytes_each))
        if count > least:
            self._largest_chunk = max(self._largest_chunk, int(count * bytes_each / share))
        return count

    def run(self, work: Callable[[], T]) -> T:
        """Runs `work`, which sizes its chunks with `chunk`, again with half of them until it fits."""
        released = False
        while True:
            self._largest_chunk = 0
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if released and not self._largest_chunk:
                    raise InputError(
                        f"One candidate does not fit in the memory left on {self._device}. "
                        "Free some, shorten the prompt or load the model in a smaller dtype."
                    ) from error
            # Outside the handler, whose traceback still holds the failed chunk's tensors.
            # Work without chunks, such as the gradient, may fit once what earlier steps kept is freed.
            self.size = min(self.size, self._largest_chunk or self.size) // 2
            self.release()
            released = True

    def release(self) -> None:
        for release in self.on_shrink:
            release()
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
