"""What the operations take, besides plain tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from flashgcg.flops.ledger import Kind
from flashgcg.ops.buffers import upload

Activation = Literal["silu", "gelu_tanh"]


def kernel_kind(kernel: str) -> Kind:
    """How a ledger classes one of our own kernels."""
    if kernel in ("linear", "gated_linear", "logits", "ranked_logits", "head_losses", "attention"):
        return "counted"
    return "movement" if kernel in ("scatter_rows", "pack_rows") else "arithmetic"


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs], borrowed from the model
    bias: Tensor | None = None


class Norm(NamedTuple):
    weight: Tensor  # float32
    eps: float


class Rotation(NamedTuple):
    cos: Tensor  # float32 [positions, rotated size / 2]
    sin: Tensor


class Attention(NamedTuple):
    head_size: int
    scale: float
    window: int | None = None  # keys that a query sees, itself included
    softcap: float | None = None


class KeyValues(NamedTuple):
    keys: Tensor  # [slots, key heads * head size]
    values: Tensor


class Block(NamedTuple):
    """Neighbouring rows of a plan, and the parts of the caches that any of them sees."""

    rows: slice
    shared: slice
    own: slice


@dataclass(frozen=True)
class Plan:
    """The packed rows of one pass through the layers. It is built once and every layer reads it.

    A row attends to the first `shared_keys` entries of the shared cache, then to the slots
    `first_slots` to `slots` of the own cache, the last of which is the row itself.
    """

    lines: Tensor  # int64 [5, rows], in the order of PlanLine in csrc/core/candidates.h
    host_positions: NDArray[np.int64] | None = None  # a copy, to count work without waiting for a device

    def __len__(self) -> int:
        return self.lines.shape[1]

    @cached_property
    def tokens(self) -> Tensor:
        return self.lines[0]

    @cached_property
    def positions(self) -> Tensor:
        return self.lines[1]

    @cached_property
    def shared_keys(self) -> Tensor:
        return self.lines[2]

    @cached_property
    def first_slots(self) -> Tensor:
        return self.lines[3]

    @cached_property
    def slots(self) -> Tensor:
        return self.lines[4]

    def select(self, rows: Tensor) -> "Plan":
        """`rows` is on the host."""
        known = None if self.host_positions is None else self.host_positions[rows.numpy()]
        return Plan(self.lines.index_select(1, upload(rows, self.lines.device)), known)

    def keys_seen(self, window: int) -> int:
        """By all the rows together."""
        positions = self.positions.cpu().numpy() if self.host_positions is None else self.host_positions
        return int(np.minimum(positions + 1, window).sum())

    @cached_property
    def blocks(self) -> list[Block]:
        size = 64
        _, _, shared, first, last = self.lines.tolist()
        return [
            Block(rows, slice(0, max(shared[rows])), slice(min(first[rows]), max(last[rows]) + 1))
            for rows in (slice(start, start + size) for start in range(0, len(self), size))
        ]
