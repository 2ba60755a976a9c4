"""Kernels between the products. Each reads its rows once and computes in float32."""

import triton
import triton.language as tl

from flashgcg.kernels.blocks import block_indices


@triton.jit
def _normalise(x, weight, eps, columns, WIDTH: tl.constexpr):
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)
    return x * scale[:, None] * tl.load(weight + columns, columns < WIDTH, 0.0)


@triton.jit(do_not_specialize=["count"])
def add_norm(
    residual,
    update,
    update_weight,
    weight,
    out,
    residual_stride,
    update_stride,
    update_eps,
    eps,
    count,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns = block_indices(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    sums = residual + rows * residual_stride + columns
    x = tl.load(sums, inside, 0.0)
    if update is not None:
        change = tl.load(update + rows * update_stride + columns, inside, 0.0).to(tl.float32)
        if update_weight is not None:
            change = _normalise(change, update_weight, update_eps, columns, WIDTH)
        x += change
        tl.debug_barrier()  # in place, and several warps may hold one element: all read before any writes
        tl.store(sums, x, inside)
    tl.store(out + rows * WIDTH + columns, _normalise(x, weight, eps, columns, WIDTH), inside)


@triton.jit(do_not_specialize=["positions", "count", "table_rows"])
def rotary(
    x,
    positions,
    cos,
    sin,
    weight,
    stride,
    eps,
    count,
    table_rows,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    HALF_COLUMNS: tl.constexpr,
    REST_COLUMNS: tl.constexpr,
):
    """A program takes BLOCK heads. A head is two halves that turn, then a rest that only the norm changes."""
    flat = block_indices(0, BLOCK)[:, None]
    rows, columns = flat // HEADS, tl.arange(0, HALF_COLUMNS)[None, :]
    heads = x + rows * stride + flat % HEADS * SIZE
    inside = (rows < count) & (columns < HALF)
    first = tl.load(heads + columns, inside, 0.0).to(tl.float32)
    second = tl.load(heads + HALF + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        squares = tl.sum(first * first + second * second, 1)
        if 2 * HALF < SIZE:
            rest_columns = 2 * HALF + tl.arange(0, REST_COLUMNS)[None, :]
            in_rest = (rows < count) & (rest_columns < SIZE)
            rest = tl.load(heads + rest_columns, in_rest, 0.0).to(tl.float32)
            squares += tl.sum(rest * rest, 1)
        scale = tl.rsqrt(squares / SIZE + eps)[:, None]
        first *= scale * tl.load(weight + columns, columns < HALF, 0.0)
        second *= scale * tl.load(weight + HALF + columns, columns < HALF, 0.0)
        if 2 * HALF < SIZE:
            rest *= scale * tl.load(weight + rest_columns, rest_columns < SIZE, 0.0)
            tl.debug_barrier()
            tl.store(heads + rest_columns, rest, in_rest)

    position = tl.load(positions + rows, rows < count, 0)
    listed = inside & (position >= 0) & (position < table_rows)
    cosine = tl.load(cos + position * HALF + columns, listed, float("nan"))
    sine = tl.load(sin + position * HALF + columns, listed, float("nan"))
    tl.debug_barrier()  # in place: all read before any writes
    tl.store(heads + columns, first * cosine - second * sine, inside)
    tl.store(heads + HALF + columns, second * cosine + first * sine, inside)


@triton.jit(do_not_specialize=["count"])
def gated_activation(
    gate,
    up,
    out,
    gate_stride,
    up_stride,
    count,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns = block_indices(0, ROWS)[:, None], block_indices(1, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    x = tl.load(gate + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    factor = tl.load(up + rows * up_stride + columns, inside, 0.0).to(tl.float32)
    logit = x
    if GELU:  # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957... is 2 sqrt(2 / pi)
        logit = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    tl.store(out + rows * WIDTH + columns, x / (1.0 + tl.exp(-logit)) * factor, inside)
