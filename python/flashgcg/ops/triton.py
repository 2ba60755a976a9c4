"""The operations on Triton kernels. The layers' plain products stay with cuBLAS, unless they have few rows.

Nothing here waits for the device. Shapes are checked before a launch. Indices that lie on the device cannot
be, so the kernels mask them: an illegal access would end the CUDA context, and every fallback with it.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import JITFunction

from flashgcg.flops.counting import launch
from flashgcg.kernels.attention import packed_sdpa
from flashgcg.kernels.attention_backward import sdpa_to_keys, sdpa_to_queries
from flashgcg.kernels.head import head_matmul_logsumexp, vocabulary_matmul
from flashgcg.kernels.projections import gated_matmul, qkv_matmul
from flashgcg.kernels.rotary import rotary, rotary_backward, rotate_and_cache
from flashgcg.kernels.rowwise import add_norm, add_norm_backward, gated_activation, gated_activation_backward
from flashgcg.kernels.screen import screen_sdpa
from flashgcg.ops import tiles
from flashgcg.ops.buffers import empty
from flashgcg.ops.operands import (
    LARGEST_EXCESS,
    LEAST_REST,
    PLAN_LINES,
    Activation,
    Attention,
    KeyValues,
    Linear,
    Norm,
    Plan,
    Sensitivity,
    Turn,
    Windows,
    kernel_kind,
)
from flashgcg.ops.reference import ReferenceOps

# Triton reads TRITON_INTERPRET as each function is defined, its own too.
INTERPRETED = not isinstance(packed_sdpa, JITFunction) and not isinstance(tl.zeros, JITFunction)

OPTIONS = {"enable_fp_fusion": True}  # Triton's default is changing, and it warns unless told

_NO_NORM = (None, 0.0)
_NO_WINDOW = 2**30
_NOTHING = nullcontext()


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


def _rotary_tile(x: Tensor, turn: Turn, *norms: Norm | None) -> tiles.Tile:
    (positions, rotation, size), rows = turn, x.shape[0]
    heads, half = x.shape[1] // size, rotation.cos.shape[1]
    _require(2 * half <= size, "the rotation is larger than a head")
    _expect("x", x, (rows, heads * size), x.dtype)
    _expect("positions", positions, (rows,), torch.int64, dense=True)
    for norm in filter(None, norms):
        _expect("norm weight", norm.weight, (size,), torch.float32, dense=True)
    for table in rotation:
        _expect("the rotation", table, rotation.cos.shape, torch.float32, dense=True)
    return tiles.rotary(heads, size, half)


def _expect_caches(width: int, dtype: torch.dtype, *caches: KeyValues) -> None:
    for keys, values in caches:
        _require(keys.stride() == values.stride(), "keys and values must be laid out alike")
        _expect("the cache", keys, (keys.shape[0], width), dtype)
        _expect("the cache", values, keys.shape, dtype)


def _head_counts(queries: Tensor, size: int, *caches: KeyValues) -> tuple[int, int]:
    """The key heads, and the query heads that share each."""
    key_heads = caches[-1].keys.shape[1] // size
    group = queries.shape[1] // (key_heads * size)
    _require(size <= tiles.LARGEST_HEAD, f"its attention takes heads of up to {tiles.LARGEST_HEAD}")
    _expect("queries", queries, (queries.shape[0], group * key_heads * size), queries.dtype)
    _expect_caches(key_heads * size, queries.dtype, *caches)
    return key_heads, group


def _scoring(attention: Attention) -> tuple[int, float, float | None]:
    _, scale, window, softcap = attention
    return min(window or _NO_WINDOW, _NO_WINDOW), float(scale), float(softcap) if softcap else None


def _has_few_rows(x: Tensor) -> bool:
    """float32 has no tensor cores to run on, and cuBLAS is then the faster."""
    return x.shape[0] <= tiles.FEW_ROWS and x.dtype.itemsize == 2


@contextmanager
def _interpreting() -> Iterator[None]:
    """The interpreter's own copies are no launches, and its NaNs in masked lanes are no news."""
    with torch._C._DisableTorchDispatch(), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


class TritonOps(ReferenceOps):
    name = "triton"
    reports_launches = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def _current(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device's current stream, wherever the tensors are."""
        if INTERPRETED:
            return _interpreting()
        return (
            _NOTHING if torch.cuda.current_device() == self.device.index else torch.cuda.device(self.device)
        )

    def _start(
        self, kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], tile: tiles.Tile
    ) -> None:
        with self._current():
            kernel[grid](*arguments, **tile, **OPTIONS)

    def _launch(
        self, name: str, kernel: Any, grid: tuple[int, ...], tile: tiles.Tile, *arguments: Any, flops: int = 0
    ) -> None:
        tensors, device = [each for each in arguments if isinstance(each, Tensor)], self.device
        if any(each.device != device for each in tensors):
            raise ValueError(f"{name} got a tensor that is not on {self.device}")

        def run() -> int:
            self._start(kernel, grid, arguments, tile)
            return flops

        if all(grid):
            launch(f"triton::{name}", kernel_kind(name), tensors, run)

    def _empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return empty(*shape, dtype=dtype, device=self.device)

    def linears(self, x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
        sizes = [linear.weight.shape[0] for linear in linears]
        alike = len({linear.bias is None for linear in linears}) == 1
        if len(sizes) < 3 or sizes[1] != sizes[2] or not alike or not _has_few_rows(x):
            return super().linears(x, linears)
        for linear in linears:
            _expect_head(x, linear)
        (rows, width), tile = x.shape, tiles.projection(x.shape[1], 1)
        outs = [self._empty(rows, size, dtype=x.dtype) for size in sizes]
        grid = (_blocks(rows, tile["ROWS"]), sum(_blocks(size, tile["OUTPUTS"]) for size in sizes))
        arguments = (x, *linears[0], *linears[1], *linears[2], *outs, x.stride(0), rows)
        tile = tile | {"QUERY_SIZE": sizes[0], "KEY_SIZE": sizes[1]}
        self._launch("linear", qkv_matmul, grid, tile, *arguments, flops=2 * rows * width * sum(sizes))
        return outs

    def gated_linear(self, x: Tensor, gate: Linear, up: Linear, activation: Activation) -> Tensor:
        if not _has_few_rows(x):
            return super().gated_linear(x, gate, up, activation)
        _expect_head(x, gate)
        _expect_head(x, up)
        _require(gate.weight.shape == up.weight.shape, "gate and up must be of one size")
        (rows, width), size = x.shape, up.weight.shape[0]
        out = self._empty(rows, size, dtype=x.dtype)
        tile = tiles.projection(width, 2) | {"SIZE": size, "GELU": activation == "gelu_tanh"}
        grid = (_blocks(rows, tile["ROWS"]), _blocks(size, tile["OUTPUTS"]))
        arguments = (x, *gate, *up, out, x.stride(0), rows)
        self._launch("gated_linear", gated_matmul, grid, tile, *arguments, flops=4 * rows * width * size)
        return out

    def gated_activation_backward(
        self, gradient: Tensor, gate: Tensor, up: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        (rows, width), inputs = up.shape, (gradient, gate, up)
        for each in inputs:
            _expect("an operand", each, up.shape, up.dtype)
        outs = self._empty(rows, width, dtype=up.dtype), self._empty(rows, width, dtype=up.dtype)
        tile = tiles.gated_activation(width) | {"GELU": activation == "gelu_tanh"}
        grid = (_blocks(rows, tile["ROWS"]), _blocks(width, tile["COLUMNS"]))
        arguments = (*inputs, *outs, *(each.stride(0) for each in inputs), rows)
        self._launch("gated_activation_backward", gated_activation_backward, grid, tile, *arguments)
        return outs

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
        norm: Norm | None,
        dtype: torch.dtype,
    ) -> Tensor:
        rows, width = residual.shape
        (weight, eps), (update_weight, update_eps) = norm or _NO_NORM, update_norm or _NO_NORM
        _expect("residual", residual, (rows, width), torch.float32)
        _expect("update", update, (rows, width), dtype)
        for weights in (update_weight, weight):
            _expect("norm weight", weights, (width,), torch.float32, dense=True)
        out, tile = self._empty(rows, width, dtype=dtype), tiles.add_norm(width)
        tensors = (residual, update, update_weight, weight, out)
        strides = (residual.stride(0), 0 if update is None else update.stride(0))
        numbers = (*strides, float(update_eps), float(eps), rows)
        self._launch("add_norm", add_norm, (_blocks(rows, tile["ROWS"]),), tile, *tensors, *numbers)
        return out

    def add_norm_backward(
        self,
        total: Tensor,
        gradient: Tensor,
        residual: Tensor,
        norm: Norm | None,
        update: Tensor | None,
        update_norm: Norm | None,
    ) -> Tensor:
        rows, width = total.shape
        (weight, eps), (update_weight, update_eps) = norm or _NO_NORM, update_norm or _NO_NORM
        _require(update is not None or update_norm is None, "a norm needs its input")
        for each in (total, residual):
            _expect("residual", each, (rows, width), torch.float32)
        for operand in (gradient, update):
            _expect("an operand", operand, (rows, width), gradient.dtype)
        for weights in (update_weight, weight):
            _expect("norm weight", weights, (width,), torch.float32, dense=True)
        out, tile = self._empty(rows, width, dtype=gradient.dtype), tiles.add_norm(width)
        self._launch(
            "add_norm_backward",
            add_norm_backward,
            (_blocks(rows, tile["ROWS"]),),
            tile,
            *(total, gradient, residual, weight, update, update_weight, out),
            *(0 if each is None else each.stride(0) for each in (total, gradient, residual, update)),
            *(float(eps), float(update_eps), rows),
        )
        return out

    def rotary(self, x: Tensor, turn: Turn, norm: Norm | None) -> None:
        tile, (weight, eps), rows = _rotary_tile(x, turn, norm), norm or _NO_NORM, x.shape[0]
        arguments = (
            x,
            turn.positions,
            *turn.rotation,
            weight,
            x.stride(0),
            float(eps),
            rows,
            len(turn.rotation.cos),
        )
        self._launch("rotary", rotary, (_blocks(rows * tile["HEADS"], tile["BLOCK"]),), tile, *arguments)

    def rotary_backward(self, gradient: Tensor, x: Tensor | None, turn: Turn, norm: Norm | None) -> None:
        tile, (weight, eps), rows = _rotary_tile(gradient, turn, norm), norm or _NO_NORM, gradient.shape[0]
        _require(x is not None or norm is None, "a norm needs its input")
        _expect("x", x, gradient.shape, gradient.dtype)
        self._launch(
            "rotary_backward",
            rotary_backward,
            (_blocks(rows * tile["HEADS"], tile["BLOCK"]),),
            tile,
            *(gradient, x, turn.positions, *turn.rotation, weight),
            *(gradient.stride(0), 0 if x is None else x.stride(0), float(eps), rows, len(turn.rotation.cos)),
        )

    def rotate_and_cache(
        self,
        queries: Tensor | None,
        new: KeyValues,
        turn: Turn,
        query_norm: Norm | None,
        key_norm: Norm | None,
        slots: Tensor,
        cache: KeyValues,
    ) -> None:
        (keys, values), size = new, turn.head_size
        (rows, width), heads = keys.shape, 0 if queries is None else queries.shape[1] // size
        tile = _rotary_tile(keys, turn, query_norm, key_norm) | {"HEADS": heads, "KEY_HEADS": width // size}
        _expect("queries", queries, (rows, heads * size), keys.dtype)
        _expect("values", values, keys.shape, keys.dtype)
        _expect("slots", slots, (rows,), torch.int64, dense=True)
        _expect_caches(width, keys.dtype, cache)
        (query_weight, query_eps), (key_weight, key_eps) = query_norm or _NO_NORM, key_norm or _NO_NORM
        key_programs = _blocks(rows * tile["KEY_HEADS"], tile["BLOCK"])
        self._launch(
            "rotate_and_cache",
            rotate_and_cache,
            (key_programs + _blocks(rows * heads, tile["BLOCK"]),),
            tile,
            *(queries, keys, values, turn.positions, *turn.rotation, query_weight, key_weight, slots, *cache),
            *(
                0 if queries is None else queries.stride(0),
                keys.stride(0),
                values.stride(0),
                cache.keys.stride(0),
            ),
            *(
                float(query_eps),
                float(key_eps),
                rows,
                turn.rotation.cos.shape[0],
                cache.keys.shape[0],
                key_programs,
            ),
        )

    def attention(
        self,
        queries: Tensor,
        shared: KeyValues,
        own: KeyValues,
        plan: Plan,
        attention: Attention,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (key_heads, group), rows = _head_counts(queries, attention.head_size, shared, own), queries.shape[0]
        _expect("plan", plan.lines, (PLAN_LINES, rows), torch.int64)
        _expect("sinks", sinks, (key_heads * group,), torch.float32, dense=True)
        out = self._empty(*queries.shape, dtype=queries.dtype)
        tile = tiles.attention(group, attention.head_size, queries.dtype) | {"PIPELINED": not INTERPRETED}
        taken = min(group, tile["QUERIES"]) if plan.rows_apart else tile["QUERIES"]
        window, *scoring = _scoring(attention)
        self._launch(
            "attention",
            packed_sdpa,
            (_blocks(rows * group, taken), key_heads),
            tile,
            *(queries, *shared, *own, plan.lines, sinks, out),
            *(
                queries.stride(0),
                shared.keys.stride(0),
                own.keys.stride(0),
                out.stride(0),
                plan.lines.stride(0),
            ),
            *(rows, shared.keys.shape[0], own.keys.shape[0], window, taken, *scoring),
            flops=4 * queries.shape[1] * plan.keys_seen(attention.window),
        )
        return out

    def attention_backward(
        self,
        gradient: Tensor,
        queries: Tensor,
        cache: KeyValues,
        plan: Plan,
        attention: Attention,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, KeyValues, Tensor]:
        """Scores that the kernels compute a second time are not counted."""
        size, (rows, width) = attention.head_size, queries.shape
        key_heads, group = _head_counts(queries, size, cache)
        _expect("gradient", gradient, queries.shape, queries.dtype)
        _expect("plan", plan.lines, (PLAN_LINES, rows), torch.int64)
        _expect("sinks", sinks, (key_heads * group,), torch.float32, dense=True)
        to_queries = self._empty(rows, width, dtype=queries.dtype)
        others = KeyValues(*(self._empty(rows, key_heads * size, dtype=queries.dtype) for _ in cache))
        statistics = self._empty(rows, 2 * width // size, dtype=torch.float32)
        tile, inputs = (
            tiles.attention_gradient(group, size, queries.dtype),
            (gradient, queries, *cache, plan.lines),
        )
        strides = gradient.stride(0), queries.stride(0), cache.keys.stride(0)
        sizes = statistics.stride(0), plan.lines.stride(0), rows, cache.keys.shape[0]
        flops = 6 * width * plan.keys_seen(attention.window)
        self._launch(
            "attention_backward",
            sdpa_to_queries,
            (_blocks(rows * group, tile["QUERIES"]), key_heads),
            tile,
            *(*inputs, sinks, to_queries, statistics, *strides, width, *sizes, *_scoring(attention)),
            flops=flops,
        )
        longest = max(part.stop - part.start for part in plan.parts)
        self._launch(
            "attention_backward",
            sdpa_to_keys,
            (_blocks(rows, tile["KEYS"]), key_heads),
            tile,
            *(
                *inputs,
                statistics,
                *others,
                *strides,
                key_heads * size,
                *sizes,
                longest,
                *_scoring(attention),
            ),
            flops=2 * width * int(plan.backward_products(attention.window).sum()) - flops,
        )
        return to_queries, others, statistics

    def screen(
        self,
        base: Sensitivity,
        shared: KeyValues,
        own: KeyValues,
        windows: Windows,
        attention: Attention,
        changes: Tensor,
    ) -> None:
        size, (rows, width), count = attention.head_size, base.queries.shape, windows.lines.shape[1]
        key_heads, group = _head_counts(base.queries, size, shared, own)
        _expect("gradients", base.gradients, (rows, width), base.queries.dtype)
        _expect("statistics", base.statistics, (rows, 2 * width // size), torch.float32)
        _expect("windows", windows.lines, (5, count), torch.int64)
        _expect("changes", changes, (key_heads, count), torch.float32)
        tile = tiles.attention_gradient(group, size, base.queries.dtype)
        self._launch(
            "screen",
            screen_sdpa,
            (_blocks(count, tile["KEYS"]), key_heads),
            {**tile, "LARGEST_EXCESS": LARGEST_EXCESS, "LEAST_REST": LEAST_REST},
            *(*base, *shared, *own, windows.lines, changes),
            *(each.stride(0) for each in (*base, shared.keys, own.keys, windows.lines, changes)),
            *(count, rows, shared.keys.shape[0], own.keys.shape[0], *_scoring(attention)),
            flops=4 * width * int(windows.pairs(attention.window).sum()),
        )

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
