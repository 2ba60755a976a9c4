"""A layer's products for few rows, where one launch over several weights beats a library call for each.

The weights stay where the model has them. Such a product is bound by reading them, so its tiles are narrow
enough to give every multiprocessor some.
"""

import triton
import triton.language as tl

from flashgcg.kernels.blocks import block_indices, gate_opening


@triton.jit
def _operand(rows, real, depth, WIDTH: tl.constexpr):
    return tl.load(rows[:, None] + depth[None, :], real[:, None] & (depth[None, :] < WIDTH), 0.0)


@triton.jit
def _pick(part, first, second, third):
    return tl.where(part == 0, first, tl.where(part == 1, second, third))


@triton.jit
def _biased(total, bias, outputs, listed):
    return total if bias is None else total + tl.load(bias + outputs, listed, 0.0).to(tl.float32)[:, None]


@triton.jit(do_not_specialize=["count"])
def qkv_matmul(
    x,
    query,
    query_bias,
    key,
    key_bias,
    value,
    value_bias,
    queries,
    keys,
    values,
    stride,
    count,
    WIDTH: tl.constexpr,
    QUERY_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """All three have a bias, or none has. Outputs run down a tile and rows across it."""
    rows, tile = block_indices(0, ROWS), tl.program_id(1)
    x_rows, real = x + rows * stride, rows < count
    first_key: tl.constexpr = (QUERY_SIZE + OUTPUTS - 1) // OUTPUTS
    first_value: tl.constexpr = first_key + (KEY_SIZE + OUTPUTS - 1) // OUTPUTS
    part = (tile >= first_key).to(tl.int32) + (tile >= first_value).to(tl.int32)
    weight, size = _pick(part, query, key, value), _pick(part, QUERY_SIZE, KEY_SIZE, KEY_SIZE)
    outputs = (tile - _pick(part, 0, first_key, first_value)).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    listed, total = outputs < size, tl.full([OUTPUTS, ROWS], 0, tl.float32)
    for start in range(0, WIDTH, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        right = tl.trans(_operand(x_rows, real, depth, WIDTH))
        total = tl.dot(
            _operand(weight + outputs * WIDTH, listed, depth, WIDTH), right, total, input_precision="ieee"
        )
    if query_bias is not None:
        total = _biased(total, _pick(part, query_bias, key_bias, value_bias), outputs, listed)
    out = _pick(part, queries, keys, values) + rows[None, :] * size + outputs[:, None]
    tl.store(out, total, listed[:, None] & real[None, :])


@triton.jit(do_not_specialize=["count"])
def gated_matmul(
    x,
    gate,
    gate_bias,
    up,
    up_bias,
    out,
    stride,
    count,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Both products and the gated activation. Neither product is stored."""
    rows, outputs = block_indices(0, ROWS), block_indices(1, OUTPUTS)
    x_rows, real, listed = x + rows * stride, rows < count, outputs < SIZE
    gates, factors = tl.full([OUTPUTS, ROWS], 0, tl.float32), tl.full([OUTPUTS, ROWS], 0, tl.float32)
    for start in range(0, WIDTH, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        right = tl.trans(_operand(x_rows, real, depth, WIDTH))
        gates = tl.dot(
            _operand(gate + outputs * WIDTH, listed, depth, WIDTH), right, gates, input_precision="ieee"
        )
        factors = tl.dot(
            _operand(up + outputs * WIDTH, listed, depth, WIDTH), right, factors, input_precision="ieee"
        )
    gates, factors = _biased(gates, gate_bias, outputs, listed), _biased(factors, up_bias, outputs, listed)
    hidden = gates * gate_opening(gates, GELU) * factors
    tl.store(out + rows[None, :] * SIZE + outputs[:, None], hidden, listed[:, None] & real[None, :])
