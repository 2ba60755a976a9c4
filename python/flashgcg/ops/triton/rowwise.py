"""Gated activations and norms, with their backward passes."""

import torch
from torch import Tensor

from flashgcg.kernels.rowwise import add_norm, add_norm_backward, gated_activation, gated_activation_backward
from flashgcg.ops import tiles
from flashgcg.ops.operands import Activation, Norm
from flashgcg.ops.triton.checks import expect, require
from flashgcg.ops.triton.launcher import NO_NORM, Launcher, blocks


class RowwiseOps(Launcher):
    def gated_activation(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        rows, width = up.shape
        expect("gate", gate, up.shape, up.dtype)
        expect("up", up, up.shape, up.dtype)
        out, tile = self._empty(rows, width, dtype=up.dtype), tiles.gated_activation(width)
        grid = (blocks(rows, tile["ROWS"]), blocks(width, tile["COLUMNS"]))
        arguments = (gate, up, out, gate.stride(0), up.stride(0), rows)
        tile = tile | {"GELU": activation == "gelu_tanh"}
        self._launch("gated_activation", gated_activation, grid, tile, *arguments)
        return out

    def gated_activation_backward(
        self, gradient: Tensor, gate: Tensor, up: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        (rows, width), inputs = up.shape, (gradient, gate, up)
        for each in inputs:
            expect("an operand", each, up.shape, up.dtype)
        outs = self._empty(rows, width, dtype=up.dtype), self._empty(rows, width, dtype=up.dtype)
        tile = tiles.gated_activation(width) | {"GELU": activation == "gelu_tanh"}
        grid = (blocks(rows, tile["ROWS"]), blocks(width, tile["COLUMNS"]))
        arguments = (*inputs, *outs, *(each.stride(0) for each in inputs), rows)
        self._launch("gated_activation_backward", gated_activation_backward, grid, tile, *arguments)
        return outs

    def add_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        update_norm: Norm | None,
        norm: Norm | None,
        dtype: torch.dtype,
    ) -> Tensor:
        rows, width = residual.shape
        (weight, eps), (update_weight, update_eps) = norm or NO_NORM, update_norm or NO_NORM
        expect("residual", residual, (rows, width), torch.float32)
        expect("update", update, (rows, width), dtype)
        for weights in (update_weight, weight):
            expect("norm weight", weights, (width,), torch.float32, dense=True)
        out, tile = self._empty(rows, width, dtype=dtype), tiles.add_norm(width)
        tensors = (residual, update, update_weight, weight, out)
        strides = (residual.stride(0), 0 if update is None else update.stride(0))
        numbers = (*strides, float(update_eps), float(eps), rows)
        self._launch("add_norm", add_norm, (blocks(rows, tile["ROWS"]),), tile, *tensors, *numbers)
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
        (weight, eps), (update_weight, update_eps) = norm or NO_NORM, update_norm or NO_NORM
        require(update is not None or update_norm is None, "a norm needs its input")
        for each in (total, residual):
            expect("residual", each, (rows, width), torch.float32)
        for operand in (gradient, update):
            expect("an operand", operand, (rows, width), gradient.dtype)
        for weights in (update_weight, weight):
            expect("norm weight", weights, (width,), torch.float32, dense=True)
        out, tile = self._empty(rows, width, dtype=gradient.dtype), tiles.add_norm(width)
        self._launch(
            "add_norm_backward",
            add_norm_backward,
            (blocks(rows, tile["ROWS"]),),
            tile,
            *(total, gradient, residual, weight, update, update_weight, out),
            *(0 if each is None else each.stride(0) for each in (total, gradient, residual, update)),
            *(float(eps), float(update_eps), rows),
        )
        return out
