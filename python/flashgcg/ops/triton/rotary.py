"""Rotary embedding, and writing keys and values to the cache."""

import torch
from torch import Tensor

from flashgcg.kernels.rotary import rotary, rotary_backward, rotate_and_cache
from flashgcg.ops import tiles
from flashgcg.ops.operands import KeyValues, Norm, Turn
from flashgcg.ops.triton.checks import expect, expect_caches, require
from flashgcg.ops.triton.launcher import NO_NORM, Launcher, blocks


def _rotary_tile(x: Tensor, turn: Turn, *norms: Norm | None) -> tiles.Tile:
    (positions, rotation, size), rows = turn, x.shape[0]
    heads, half = x.shape[1] // size, rotation.cos.shape[1]
    require(2 * half <= size, "the rotation is larger than a head")
    expect("x", x, (rows, heads * size), x.dtype)
    expect("positions", positions, (rows,), torch.int64, dense=True)
    for norm in filter(None, norms):
        expect("norm weight", norm.weight, (size,), torch.float32, dense=True)
    for table in rotation:
        expect("the rotation", table, rotation.cos.shape, torch.float32, dense=True)
    return tiles.rotary(heads, size, half)


class RotaryOps(Launcher):
    def rotary(self, x: Tensor, turn: Turn, norm: Norm | None) -> None:
        tile, (weight, eps), rows = _rotary_tile(x, turn, norm), norm or NO_NORM, x.shape[0]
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
        self._launch("rotary", rotary, (blocks(rows * tile["HEADS"], tile["BLOCK"]),), tile, *arguments)

    def rotary_backward(self, gradient: Tensor, x: Tensor | None, turn: Turn, norm: Norm | None) -> None:
        tile, (weight, eps), rows = _rotary_tile(gradient, turn, norm), norm or NO_NORM, gradient.shape[0]
        require(x is not None or norm is None, "a norm needs its input")
        expect("x", x, gradient.shape, gradient.dtype)
        self._launch(
            "rotary_backward",
            rotary_backward,
            (blocks(rows * tile["HEADS"], tile["BLOCK"]),),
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
        expect("queries", queries, (rows, heads * size), keys.dtype)
        expect("values", values, keys.shape, keys.dtype)
        expect("slots", slots, (rows,), torch.int64, dense=True)
        expect_caches(width, keys.dtype, cache)
        (query_weight, query_eps), (key_weight, key_eps) = query_norm or NO_NORM, key_norm or NO_NORM
        key_programs = blocks(rows * tile["KEY_HEADS"], tile["BLOCK"])
        self._launch(
            "rotate_and_cache",
            rotate_and_cache,
            (key_programs + blocks(rows * heads, tile["BLOCK"]),),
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
