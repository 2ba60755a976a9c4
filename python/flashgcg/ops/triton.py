"""The operations on Triton kernels. The layers' plain products stay with cuBLAS.

Nothing here waits for the device. Shapes are checked before a launch. Indices that lie on the device cannot
be, so the kernels mask them: an illegal access would end the CUDA context, and every fallback with it.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import JITFunction

from flashgcg.flops.counting import launch
from flashgcg.kernels.attention import packed_sdpa
from flashgcg.kernels.head import head_matmul_logsumexp, vocabulary_matmul
from flashgcg.kernels.rowwise import add_norm, gated_activation, rotary
from flashgcg.ops import tiles
from flashgcg.ops.buffers import empty
from flashgcg.ops.operands import Activation, Attention, KeyValues, Linear, Norm, Plan, Rotation, kernel_kind
from flashgcg.ops.reference import ReferenceOps

# Triton reads TRITON_INTERPRET as each function is defined, its own too.
INTERPRETED = not isinstance(packed_sdpa, JITFunction) and not isinstance(tl.zeros, JITFunction)

OPTIONS = {"enable_fp_fusion": True}  # Triton's default is changing, and it warns unless told

_NO_NORM = (None, 0.0)
_NO_WINDOW = 2**30


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _expect(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, *, dense: bool = False
) -> None:
    if tensor is None:
        return
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, expected {dtype} {list(shape)}")
    if not (tensor.is_contiguous() or (not dense and tensor.stride(-1) == 1)):
        raise ValueError(f"{name} must be contiguous" if dense else f"{name} must have contiguous rows")


def _expect_head(x: Tensor, head: Linear) -> None:
    vocabulary = head.weight.shape[0]
    _expect("x", x, x.shape, x.dtype)
    _expect("weight", head.weight, (vocabulary, x.shape[-1]), x.dtype, dense=True)
    _expect("bias", head.bias, (vocabulary,), x.dtype, dense=True)


@contextmanager
def _interpreting() -> Iterator[None]:
    """The interpreter's own copies are no launches, and its NaNs in masked lanes are no news."""
    with torch._C._DisableTorchDispatch(), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


class TritonOps(ReferenceOps):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def _current(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device's current stream, wherever the tensors are."""
        return _interpreting() if INTERPRETED else torch.cuda.device(self.device)

    def _start(
        self, kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], tile: tiles.Tile
    ) -> None:
        with self._current():
            kernel[grid](*arguments, **tile, **OPTIONS)

    def _launch(
        self, name: str, kernel: Any, grid: tuple[int, ...], tile: tiles.Tile, *arguments: Any, flops: int = 0
    ) -> None:
        if any(isinstance(each, Tensor) and each.device != self.device for each in arguments):
            raise ValueError(f"{name} got a tensor that is not on {self.device}")

        def run() -> int:
            self._start(kernel, grid, arguments, tile)
            return flops

        if all(grid):
            launch(f"triton::{name}", kernel_kind(name), arguments, run)

    def _empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return empty(*shape, dtype=dtype, device=self.device)

    def gated_activation(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        rows, width = up.shape
        _expect("gate", gate, up.shape, up.dtype)
        _expect("up", up, up.shape, up.dtype)
        out, tile = self._empty(rows, width, dtype=up.dtype), tiles.gated_activation(width)
        grid = (_blocks(rows, tile["ROWS"]), _blocks(width, tile["COLUMNS"]))
        arguments = (gate, up, out, gate.stride(0), up.stride(0), rows)
        tile = tile | {"GELU": activation == "gelu_tanh"}
        self._launch("gated_activation", gated_activation, grid, tile, *arguments)
        return out

    def add_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        update_norm: Norm | None,
        norm: Norm,
        dtype: torch.dtype,
    ) -> Tensor:
        rows, width = residual.shape
        update_weight, update_eps = update_norm or _NO_NORM
        _expect("residual", residual, (rows, width), torch.float32)
        _expect("update", update, (rows, width), dtype)
        for weight in (update_weight, norm.weight):
            _expect("norm weight", weight, (width,), torch.float32, dense=True)
        out, tile = self._empty(rows, width, dtype=dtype), tiles.add_norm(width)
        tensors = (residual, update, update_weight, norm.weight, out)
        strides = (residual.stride(0), 0 if update is None else update.stride(0))
        numbers = (*strides, float(update_eps), float(norm.eps), rows)
        self._launch("add_norm", add_norm, (_blocks(rows, tile["ROWS"]),), tile, *tensors, *numbers)
        return out

    def rotary(
        self, x: Tensor, positions: Tensor, rotation: Rotation, head_size: int, norm: Norm | None
    ) -> None:
        rows, heads, (table_rows, half) = x.shape[0], x.shape[1] // head_size, rotation.cos.shape
        weight, eps = norm or _NO_NORM
        _require(2 * half <= head_size, "the rotation is larger than a head")
        _expect("x", x, (rows, heads * head_size), x.dtype)
        _expect("positions", positions, (rows,), torch.int64, dense=True)
        _expect("norm weight", weight, (head_size,), torch.float32, dense=True)
        for table in rotation:
            _expect("the rotation", table, (table_rows, half), torch.float32, dense=True)
        tile = tiles.rotary(heads, head_size, half)
        arguments = (x, positions, *rotation, weight, x.stride(0), float(eps), rows, table_rows)
        self._launch("rotary", rotary, (_blocks(rows * heads, tile["BLOCK"]),), tile, *arguments)

    def attention(
        self, queries: Tensor, shared: KeyValues, own: KeyValues, plan: Plan, attention: Attention
    ) -> Tensor:
        size, scale, window, softcap = attention
        rows, key_heads = queries.shape[0], own.keys.shape[1] // size
        group = queries.shape[1] // (key_heads * size)
        _require(size <= tiles.LARGEST_HEAD, f"its attention takes heads of up to {tiles.LARGEST_HEAD}")
        _expect("queries", queries, (rows, group * key_heads * size), queries.dtype)
        _expect("plan", plan.lines, (5, rows), torch.int64)
        for keys, values in (shared, own):
            _require(keys.stride() == values.stride(), "keys and values must be laid out alike")
            for part in (keys, values):
                _expect("the cache", part, (keys.shape[0], key_heads * size), queries.dtype)
        out = self._empty(*queries.shape, dtype=queries.dtype)
        tile, window = tiles.attention(group, size, queries.dtype), min(window or _NO_WINDOW, _NO_WINDOW)
        self._launch(
            "attention",
            packed_sdpa,
            (_blocks(rows * group, tile["QUERIES"]), key_heads),
            tile,
            *(queries, *shared, *own, plan.lines, out),
            *(each.stride(0) for each in (queries, shared.keys, own.keys, out, plan.lines)),
            *(rows, shared.keys.shape[0], own.keys.shape[0], window, float(scale)),
            float(softcap) if softcap else None,
            flops=4 * queries.shape[1] * plan.keys_seen(window),
        )
        return out

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        return self._vocabulary_product("logits", x, head, 1.0, None, None)

    def ranked_logits(
        self, x: Tensor, head: Linear, scale: float, banned: Tensor | None, k: int
    ) -> tuple[Tensor, Tensor]:
        _require(0 < k <= len(head.weight), "k must be between 1 and the row's length")
        _expect("banned", banned, (len(head.weight),), torch.bool, dense=True)
        winners = self._empty(len(x), _blocks(len(head.weight), tiles.HEAT), dtype=torch.int64)
        flags = None if banned is None else banned.view(torch.uint8)
        values = self._vocabulary_product("ranked_logits", x, head, scale, flags, winners)
        return values, self._last_round(values, banned, winners, k)

    def _last_round(self, values: Tensor, banned: Tensor | None, winners: Tensor, k: int) -> Tensor:
        """`lowest_k`, reading only the heats with the k lowest winners."""
        heats = winners.topk(min(k, winners.shape[1]), largest=False).indices.sort().values
        tokens = (heats[..., None] * tiles.HEAT + torch.arange(tiles.HEAT, device=self.device)).flatten(1)
        listed = tokens.clamp(max=values.shape[1] - 1)
        out_of_race = tokens != listed if banned is None else (tokens != listed) | banned[listed]
        return tokens.gather(1, super().lowest_k(values.gather(1, listed), out_of_race, k))

    def _vocabulary_product(
        self, name: str, x: Tensor, head: Linear, scale: float, banned: Tensor | None, winners: Tensor | None
    ) -> Tensor:
        _expect_head(x, head)
        (rows, width), vocabulary = x.shape, len(head.weight)
        out, tile = self._empty(rows, vocabulary, dtype=torch.float32), tiles.product(width, 64, x.dtype)
        grid = (_blocks(rows, tile["ROWS"]), _blocks(vocabulary, tile["TOKENS"]))
        arguments = (x, *head, banned, out, winners, x.stride(0), float(scale), rows, vocabulary)
        tile = tile | {"HEAT": tiles.HEAT}
        self._launch(name, vocabulary_matmul, grid, tile, *arguments, flops=2 * out.numel() * width)
        return out

    def head_losses(self, x: Tensor, head: Linear, targets: Tensor, softcap: float | None) -> Tensor:
        _expect("targets", targets := targets.contiguous(), (len(x),), torch.int64)
        return self._head_losses(x[:, None], head, None, targets, softcap)[:, 0]

    def head_bounds(self, x: Tensor, head: Linear, tokens: Tensor, softcap: float | None) -> Tensor:
        _expect("tokens", tokens := tokens.contiguous(), (x.shape[1], tokens.shape[1]), torch.int64)
        return self._head_losses(x, head, tokens, None, softcap)

    def _head_losses(
        self, x: Tensor, head: Linear, subsets: Tensor | None, targets: Tensor | None, softcap: float | None
    ) -> Tensor:
        _expect_head(x, head)
        (rows, positions, width), vocabulary = x.shape, len(head.weight)
        columns, tile = (
            vocabulary if subsets is None else subsets.shape[1],
            tiles.product(width, 128, x.dtype),
        )
        grid = (_blocks(rows, tile["ROWS"]), _blocks(columns, tile["TOKENS"]), positions)
        sums = self._empty(rows, positions, grid[1], dtype=torch.float32)
        chosen = sums.new_full((rows, positions), torch.nan)  # stays so for a target that no tile holds
        self._launch(
            "head_losses",
            head_matmul_logsumexp,
            grid,
            tile,
            *(x, *head, subsets, targets, sums, chosen, x.stride(0), x.stride(1)),
            *(float(softcap) if softcap else None, rows, columns, vocabulary),
            flops=2 * x.numel() * columns,
        )
        return sums.logsumexp(2) - chosen

    def pack_rows(self, tokens: Tensor, spans: Tensor, origin: int, rows: int) -> Plan:
        candidate, split, begin, end, first_slot, first_row = spans.numpy().T
        inside = (candidate >= 0) & (candidate < len(tokens)) & (end <= tokens.shape[1]) & (first_slot >= 0)
        sizes = end - begin
        ordered = (split >= 0) & (split <= begin) & (sizes > 0) & (first_row == np.cumsum(sizes) - sizes)
        _require(bool((inside & ordered).all()), "a span lies outside the tokens or out of order")
        _require(sizes.sum() == rows, "the spans do not fill the plan")
        positions = np.arange(rows) + np.repeat(origin + begin - first_row, sizes)
        return replace(self._pack(tokens, spans, origin, rows), host_positions=positions)

    def _pack(self, tokens: Tensor, spans: Tensor, origin: int, rows: int) -> Plan:
        return super().pack_rows(tokens, spans, origin, rows)
