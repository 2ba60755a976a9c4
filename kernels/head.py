"""Products with a vocabulary's rows, and what is taken from each tile before it leaves the registers.

Rows run along the grid's first axis, so that neighbouring programs read the same weights.
"""

import triton
import triton.language as tl

from flashgcg.kernels.blocks import block_indices, exp_shift, soft_cap

_LAST = tl.constexpr(2**31 - 1)


@triton.jit
def _product(x_rows, real, weight, bias, tokens, listed, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    """Float32 [rows, tokens]. "ieee" keeps float32 operands from being rounded to tf32."""
    total = tl.full([x_rows.shape[0], tokens.shape[0]], 0, tl.float32)
    for start in range(0, WIDTH, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        left = tl.load(x_rows[:, None] + depth[None, :], real[:, None] & (depth[None, :] < WIDTH), 0.0)
        weights = weight + tokens[None, :] * WIDTH + depth[:, None]
        right = tl.load(weights, listed[None, :] & (depth[:, None] < WIDTH), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + tokens, listed, 0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def _selection_order(values):
    """Integers that rise with the numbers, with -0 as 0 and NaN above them all."""
    bits = values.to(tl.int32, bitcast=True)
    size = bits & _LAST
    order = tl.where((bits < 0) & (size > 0), -1 - size, size)
    return tl.where(size > 0x7F800000, _LAST - 1, order)


@triton.jit(do_not_specialize=["banned", "count", "vocabulary"])
def vocabulary_matmul(
    x,
    weight,
    bias,
    banned,
    out,
    winners,
    stride,
    scale,
    count,
    vocabulary,
    WIDTH: tl.constexpr,
    HEAT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """out = scale * (x @ weight.T + bias), in float32.

    With `winners`, also the first round of top-k: the selection key of the lowest token that is not banned
    in each heat of HEAT neighbours. A row's k lowest tokens all lie in its k heats with the lowest winners.
    """
    rows, tokens = block_indices(0, ROWS), block_indices(1, TOKENS)
    real, listed = rows < count, tokens < vocabulary
    values = _product(x + rows * stride, real, weight, bias, tokens, listed, WIDTH, DEPTH) * scale
    tl.store(out + rows[:, None] * vocabulary + tokens[None, :], values, real[:, None] & listed[None, :])
    if winners is not None:
        allowed = listed
        if banned is not None:
            allowed = tl.load(banned + tokens, listed, 1) == 0
        order = tl.where(allowed[None, :], _selection_order(values), _LAST)
        lowest = tl.min(tl.reshape(order, [ROWS, TOKENS // HEAT, HEAT]), 2)
        heats, heat_count = block_indices(1, TOKENS // HEAT)[None, :], (vocabulary + HEAT - 1) // HEAT
        keys = (lowest.to(tl.int64) << 32) | heats
        tl.store(winners + rows[:, None] * heat_count + heats, keys, real[:, None] & (heats < heat_count))


@triton.jit(do_not_specialize=["subsets", "targets", "count", "columns", "vocabulary"])
def head_matmul_logsumexp(
    x,
    weight,
    bias,
    subsets,
    targets,
    sums,
    chosen,
    row_stride,
    position_stride,
    cap,
    count,
    columns,
    vocabulary,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """For x [count, positions, WIDTH]: each tile's log-sum-exp in `sums`, the target's logit in `chosen`.

    A position sums over the whole vocabulary with `targets` [count], or over its row of `subsets`
    [positions, columns], whose first token is the target. One program owns each output, so none race.
    """
    rows, column, position = block_indices(0, ROWS), block_indices(1, TOKENS), tl.program_id(2).to(tl.int64)
    real, listed = rows < count, column < columns
    if subsets is not None:
        tokens = tl.load(subsets + position * columns + column, listed, 0)
        listed = listed & (tokens >= 0) & (tokens < vocabulary)
        target = tl.full([ROWS], 0, tl.int64)
    else:
        tokens = column
        target = tl.load(targets + rows, real, -1)
    x_rows = x + rows * row_stride + position * position_stride
    logits = _product(x_rows, real, weight, bias, tokens, listed, WIDTH, DEPTH)
    if cap is not None:
        logits = soft_cap(logits, cap)
    logits = tl.where(listed[None, :], logits, float("-inf"))

    outputs = rows * tl.num_programs(2) + position
    shift = exp_shift(tl.max(logits, 1))
    total = shift + tl.log(tl.sum(tl.exp(logits - shift[:, None]), 1))
    tl.store(sums + outputs * tl.num_programs(1) + tl.program_id(1), total, real)
    place = (target - tl.program_id(1) * TOKENS).to(tl.int32)
    picked = tl.sum(tl.where(tl.arange(0, TOKENS)[None, :] == place[:, None], logits, 0.0), 1)
    tl.store(chosen + outputs, picked, real & (place >= 0) & (place < TOKENS))
