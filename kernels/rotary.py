"""Rotary embedding with its norm. A head is two halves that turn, then a rest that only the norm changes."""

import triton
import triton.language as tl

from flashgcg.kernels.blocks import block_indices


@triton.jit
def _load_head(
    heads,
    real,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    HALF_COLUMNS: tl.constexpr,
    REST_COLUMNS: tl.constexpr,
):
    columns, rest = tl.arange(0, HALF_COLUMNS)[None, :], 2 * HALF + tl.arange(0, REST_COLUMNS)[None, :]
    return (
        tl.load(heads + columns, real & (columns < HALF), 0.0).to(tl.float32),
        tl.load(heads + HALF + columns, real & (columns < HALF), 0.0).to(tl.float32),
        tl.load(heads + rest, real & (rest < SIZE), 0.0).to(tl.float32),
    )


@triton.jit
def _store_head(heads, real, first, second, rest, SIZE: tl.constexpr, HALF: tl.constexpr):
    columns, rest_columns = (
        tl.arange(0, first.shape[1])[None, :],
        2 * HALF + tl.arange(0, rest.shape[1])[None, :],
    )
    tl.debug_barrier()  # in place, and several warps may hold one element: all read before any writes
    tl.store(heads + columns, first, real & (columns < HALF))
    tl.store(heads + HALF + columns, second, real & (columns < HALF))
    if 2 * HALF < SIZE:
        tl.store(heads + rest_columns, rest, real & (rest_columns < SIZE))


@triton.jit
def _dot(a_first, a_second, a_rest, b_first, b_second, b_rest):
    return (tl.sum(a_first * b_first + a_second * b_second, 1) + tl.sum(a_rest * b_rest, 1))[:, None]


@triton.jit
def _weighted(first, second, rest, weight, SIZE: tl.constexpr, HALF: tl.constexpr):
    low, high, last = _load_head(weight, True, SIZE, HALF, first.shape[1], rest.shape[1])
    return first * low, second * high, rest * last


@triton.jit
def _angles(positions, cos, sin, rows, real, table_rows, HALF: tl.constexpr, HALF_COLUMNS: tl.constexpr):
    position, columns = tl.load(positions + rows, real, 0), tl.arange(0, HALF_COLUMNS)[None, :]
    listed, offsets = (
        real & (columns < HALF) & (position >= 0) & (position < table_rows),
        position * HALF + columns,
    )
    unknown = tl.where(real & (columns < HALF), float("nan"), 0.0)
    return tl.load(cos + offsets, listed, unknown), tl.load(sin + offsets, listed, unknown)


@triton.jit
def _rotate(
    source, destination, rows, real, positions, cos, sin, weight, eps, table_rows,
    SIZE: tl.constexpr, HALF: tl.constexpr, HALF_COLUMNS: tl.constexpr, REST_COLUMNS: tl.constexpr,
):  # fmt: skip
    first, second, rest = _load_head(source, real, SIZE, HALF, HALF_COLUMNS, REST_COLUMNS)
    if weight is not None:
        scale = tl.rsqrt(_dot(first, second, rest, first, second, rest) / SIZE + eps)
        first, second, rest = _weighted(first * scale, second * scale, rest * scale, weight, SIZE, HALF)
    cosine, sine = _angles(positions, cos, sin, rows, real, table_rows, HALF, HALF_COLUMNS)
    _store_head(
        destination, real, first * cosine - second * sine, second * cosine + first * sine, rest, SIZE, HALF
    )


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
    """A program takes BLOCK heads."""
    flat = block_indices(0, BLOCK)[:, None]
    rows = flat // HEADS
    heads = x + rows * stride + flat % HEADS * SIZE
    _rotate(
        heads, heads, rows, rows < count, positions, cos, sin, weight, eps, table_rows,
        SIZE, HALF, HALF_COLUMNS, REST_COLUMNS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["positions", "slots", "count", "table_rows", "cache_slots", "key_programs"])
def rotate_and_cache(
    queries,
    keys,
    values,
    positions,
    cos,
    sin,
    query_weight,
    key_weight,
    slots,
    cached_keys,
    cached_values,
    query_stride,
    key_stride,
    value_stride,
    cache_stride,
    query_eps,
    key_eps,
    count,
    table_rows,
    cache_slots,
    key_programs,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    HALF_COLUMNS: tl.constexpr,
    REST_COLUMNS: tl.constexpr,
):
    """The first `key_programs` programs take BLOCK heads of keys and values, and the others of queries."""
    flat = block_indices(0, BLOCK)[:, None]
    if tl.program_id(0) < key_programs:
        rows, head = flat // KEY_HEADS, flat % KEY_HEADS * SIZE
        slot = tl.load(slots + rows, rows < count, -1)
        real, place = (slot >= 0) & (slot < cache_slots), slot * cache_stride + head
        _rotate(
            keys + rows * key_stride + head, cached_keys + place, rows, real, positions, cos, sin, key_weight,
            key_eps, table_rows, SIZE, HALF, HALF_COLUMNS, REST_COLUMNS,
        )  # fmt: skip
        first, second, rest = _load_head(
            values + rows * value_stride + head, real, SIZE, HALF, HALF_COLUMNS, REST_COLUMNS
        )
        _store_head(cached_values + place, real, first, second, rest, SIZE, HALF)
    elif queries is not None:
        own = flat - key_programs.to(tl.int64) * BLOCK
        heads = queries + own // HEADS * query_stride + own % HEADS * SIZE
        _rotate(
            heads, heads, own // HEADS, own // HEADS < count, positions, cos, sin, query_weight, query_eps,
            table_rows, SIZE, HALF, HALF_COLUMNS, REST_COLUMNS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["positions", "count", "table_rows"])
def rotary_backward(
    gradient,
    x,
    positions,
    cos,
    sin,
    weight,
    stride,
    x_stride,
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
    flat = block_indices(0, BLOCK)[:, None]
    rows, head = flat // HEADS, flat % HEADS * SIZE
    heads, real = gradient + rows * stride + head, rows < count
    low, high, rest = _load_head(heads, real, SIZE, HALF, HALF_COLUMNS, REST_COLUMNS)
    cosine, sine = _angles(positions, cos, sin, rows, real, table_rows, HALF, HALF_COLUMNS)
    first, second = low * cosine + high * sine, high * cosine - low * sine
    if weight is not None:
        first, second, rest = _weighted(first, second, rest, weight, SIZE, HALF)
        low, high, last = _load_head(x + rows * x_stride + head, real, SIZE, HALF, HALF_COLUMNS, REST_COLUMNS)
        scale = tl.rsqrt(_dot(low, high, last, low, high, last) / SIZE + eps)
        pull = _dot(first, second, rest, low, high, last) * scale * scale / SIZE
        first, second, rest = (
            (first - low * pull) * scale,
            (second - high * pull) * scale,
            (rest - last * pull) * scale,
        )
    _store_head(heads, real, first, second, rest, SIZE, HALF)
