"""Kernels between the products. Each reads its rows once and computes in float32."""

import triton
import triton.language as tl

from flashgcg.kernels.blocks import block_indices, gate_opening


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
    if weight is not None:
        x = _normalise(x, weight, eps, columns, WIDTH)
    tl.store(out + rows * WIDTH + columns, x, inside)


@triton.jit
def _through_norm(gradient, x, weight, eps, columns, WIDTH: tl.constexpr):
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    weighted = gradient * tl.load(weight + columns, columns < WIDTH, 0.0)
    return (weighted - x * scale * scale * (tl.sum(weighted * x, 1) / WIDTH)[:, None]) * scale


@triton.jit(do_not_specialize=["count"])
def add_norm_backward(
    total,
    gradient,
    residual,
    weight,
    update,
    update_weight,
    out,
    total_stride,
    gradient_stride,
    residual_stride,
    update_stride,
    eps,
    update_eps,
    count,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns = block_indices(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside, sums = (rows < count) & (columns < WIDTH), total + rows * total_stride + columns
    incoming = tl.load(gradient + rows * gradient_stride + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        x = tl.load(residual + rows * residual_stride + columns, inside, 0.0)
        incoming = _through_norm(incoming, x, weight, eps, columns, WIDTH)
    outgoing = tl.load(sums, inside, 0.0) + incoming
    tl.debug_barrier()  # in place: all read before any writes
    tl.store(sums, outgoing, inside)
    if update_weight is not None:
        x = tl.load(update + rows * update_stride + columns, inside, 0.0).to(tl.float32)
        outgoing = _through_norm(
            tl.where(inside, outgoing, 0.0), x, update_weight, update_eps, columns, WIDTH
        )
    tl.store(out + rows * WIDTH + columns, outgoing, inside)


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
    tl.store(out + rows * WIDTH + columns, x * gate_opening(x, GELU) * factor, inside)


@triton.jit(do_not_specialize=["count"])
def gated_activation_backward(
    gradient,
    gate,
    up,
    to_gate,
    to_up,
    gradient_stride,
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
    incoming = tl.load(gradient + rows * gradient_stride + columns, inside, 0.0).to(tl.float32)
    x = tl.load(gate + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    factor = tl.load(up + rows * up_stride + columns, inside, 0.0).to(tl.float32)
    opening, pace = gate_opening(x, GELU), x  # `pace` is x times the logit's slope
    if GELU:
        pace = 1.5957691216057308 * x * (1.0 + 0.134145 * x * x)
    tl.store(
        to_gate + rows * WIDTH + columns, incoming * factor * opening * (1.0 + (1.0 - opening) * pace), inside
    )
    tl.store(to_up + rows * WIDTH + columns, incoming * x * opening, inside)
