"""Operands' shapes, checked before a launch.

Indices that lie on the device cannot be, so the kernels mask them: an illegal access would end the CUDA
context, and every fallback with it.
"""

import torch
from torch import Tensor

from flashgcg.ops import tiles
from flashgcg.ops.operands import KeyValues, Linear


def require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(what)


def expect(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, *, dense: bool = False
) -> None:
    if tensor is None:
        return
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, expected {dtype} {list(shape)}")
    if not (tensor.is_contiguous() or (not dense and tensor.stride(-1) == 1)):
        raise ValueError(f"{name} must be contiguous" if dense else f"{name} must have contiguous rows")


def expect_head(x: Tensor, head: Linear) -> None:
    vocabulary = head.weight.shape[0]
    expect("x", x, x.shape, x.dtype)
    expect("weight", head.weight, (vocabulary, x.shape[-1]), x.dtype, dense=True)
    expect("bias", head.bias, (vocabulary,), x.dtype, dense=True)


def expect_caches(width: int, dtype: torch.dtype, *caches: KeyValues) -> None:
    for keys, values in caches:
        require(keys.stride() == values.stride(), "keys and values must be laid out alike")
        expect("the cache", keys, (keys.shape[0], width), dtype)
        expect("the cache", values, keys.shape, dtype)


def head_counts(queries: Tensor, size: int, *caches: KeyValues) -> tuple[int, int]:
    """The key heads, and the query heads that share each."""
    key_heads = caches[-1].keys.shape[1] // size
    group = queries.shape[1] // (key_heads * size)
    require(size <= tiles.LARGEST_HEAD, f"its attention takes heads of up to {tiles.LARGEST_HEAD}")
    expect("queries", queries, (queries.shape[0], group * key_heads * size), queries.dtype)
    expect_caches(key_heads * size, queries.dtype, *caches)
    return key_heads, group
