"""Pieces that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def block_indices(axis: tl.constexpr, SIZE: tl.constexpr):
    """This program's indices along a grid axis, in 64 bits: times a stride they can pass 2**31."""
    return tl.program_id(axis).to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def soft_cap(x, cap):
    """cap * tanh(x / cap), through exp, since the interpreter has no libdevice."""
    decay = tl.exp(-2.0 * tl.abs(x / cap))
    size = cap * (1.0 - decay) / (1.0 + decay)
    return tl.where(x < 0, -size, size)


@triton.jit
def exp_shift(peak):
    """What to subtract before exp. A row that has seen nothing yet would give -inf - -inf."""
    return tl.where(peak == float("-inf"), 0.0, peak)
