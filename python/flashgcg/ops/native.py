"""The operations on the C++ extension. Importing this fails when the extension was not built."""

import os
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashgcg.errors import InputError
from flashgcg.flops.counting import launch

# After torch, so that the extension binds to the OpenMP runtime that torch has loaded.
from flashgcg.ops import _cpu
from flashgcg.ops.buffers import as_matrix, empty
from flashgcg.ops.operands import Activation, Attention, KeyValues, Linear, Norm, Plan, Rotation, kernel_kind
from flashgcg.ops.reference import ReferenceOps

_NO_NORM = (None, 0.0)
_launcher = cache(_cpu.Launcher)

# oneDNN compiles and keeps a kernel for each shape, 0.5 MB apiece, so it gets few distinct row counts.
_LIBRARY_ROW_MULTIPLE = 64


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    return _cpu.instruction_sets()


def chosen_instruction_set() -> str:
    usable = instruction_sets()
    chosen = os.environ.get("FLASHGCG_ISA") or usable[0]
    if chosen not in usable:
        raise InputError(
            f"FLASHGCG_ISA is {chosen!r}, but this processor runs only {', '.join(usable)}. "
            "Set it to one of those, or unset it."
        )
    return chosen


class NativeOps(ReferenceOps):
    name = "native"

    def __init__(self, instruction_set: str | None = None, own_products: bool | None = None) -> None:
        self.instruction_set = instruction_set or chosen_instruction_set()
        self._own_products = own_products
        self._has_amx = _cpu.has_amx()

    def _launch(self, kernel: str, *arguments: Any) -> None:
        run = getattr(_launcher(self.instruction_set, torch.get_num_threads()), kernel)
        plain = [as_matrix(a) if isinstance(a, Tensor) else a for a in arguments]
        launch(f"native::{kernel}", kernel_kind(kernel), arguments, lambda: run(*plain))

    def _multiplies(self, dtype: torch.dtype) -> bool:
        """Whether our products run. AMX and other makers' vector units are left to torch's libraries."""
        if self._own_products is not None:
            return self._own_products
        return self.instruction_set != "portable" and not (self._has_amx and dtype == torch.bfloat16)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if not self._multiplies(x.dtype):
            padded = F.pad(x, (0, 0, 0, -len(x) % _LIBRARY_ROW_MULTIPLE))
            return super().linear(padded, linear)[: len(x)]
        out = empty(x.shape[0], linear.weight.shape[0], dtype=x.dtype)
        self._launch("linear", x, *linear, out)
        return out

    def gated_activation(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = empty(*up.shape, dtype=up.dtype)
        self._launch("gated_activation", gate, up, activation, out)
        return out

    def gated_linear(self, x: Tensor, gate: Linear, up: Linear, activation: Activation) -> Tensor:
        if not self._multiplies(x.dtype):
            return super().gated_linear(x, gate, up, activation)
        out = empty(x.shape[0], up.weight.shape[0], dtype=x.dtype)
        self._launch("gated_linear", x, *gate, *up, activation, out)
        return out

    def add_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        update_norm: Norm | None,
        norm: Norm,
        dtype: torch.dtype,
    ) -> Tensor:
        out = empty(*residual.shape, dtype=dtype)
        self._launch("add_norm", residual, update, *(update_norm or _NO_NORM), *norm, out)
        return out

    def rotary(
        self, x: Tensor, positions: Tensor, rotation: Rotation, head_size: int, norm: Norm | None
    ) -> None:
        self._launch("rotary", x, positions, *rotation, head_size, *(norm or _NO_NORM))

    def scatter_rows(self, x: Tensor, slots: Tensor, out: Tensor) -> None:
        self._launch("scatter_rows", x, slots, out)

    def attention(
        self, queries: Tensor, shared: KeyValues, own: KeyValues, plan: Plan, attention: Attention
    ) -> Tensor:
        out = empty(*queries.shape, dtype=queries.dtype)
        size, scale, window, softcap = attention
        self._launch(
            "attention", queries, *shared, *own, plan.lines, size, window or 0, scale, softcap or 0, out
        )
        return out

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        out = empty(x.shape[0], head.weight.shape[0], dtype=torch.float32)
        self._launch("linear", x, *head, out)
        return out

    def head_losses(self, x: Tensor, head: Linear, targets: Tensor, softcap: float | None) -> Tensor:
        out = empty(x.shape[0], 1, dtype=torch.float32)
        self._launch("head_losses", x, *head, None, targets.contiguous(), softcap or 0, out)
        return out[:, 0]

    def head_bounds(self, x: Tensor, head: Linear, tokens: Tensor, softcap: float | None) -> Tensor:
        out = empty(x.shape[0], x.shape[1], 1, dtype=torch.float32)
        first = torch.zeros(x.shape[0], dtype=torch.int64, device="cpu")
        for rows, subset, bounds in zip(x.unbind(1), tokens, out.unbind(1), strict=True):
            self._launch("head_losses", rows, *head, subset, first, softcap or 0, bounds)
        return out[..., 0]

    def lowest_k(self, values: Tensor, banned: Tensor | None, k: int) -> Tensor:
        out = empty(values.shape[0], k, dtype=torch.int64)
        self._launch("lowest_k", values, banned, out)
        return out

    def draw_candidates(self, base: Tensor, top: Tensor, width: int, seed: int, step: int) -> Tensor:
        out = empty(width, base.shape[0], dtype=torch.int64)
        self._launch("draw_candidates", base, top, seed, step, out)
        return out

    def first_occurrences(self, candidates: Tensor) -> Tensor:
        out = empty(candidates.shape[0], dtype=torch.int64)
        self._launch("first_occurrences", candidates, out)
        return out

    def pack_rows(self, tokens: Tensor, spans: Tensor, origin: int, rows: int) -> Plan:
        lines = empty(5, rows, dtype=torch.int64)
        self._launch("pack_rows", tokens, spans, origin, lines)
        return Plan(lines)
