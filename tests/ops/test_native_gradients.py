"""The native kernels of the backward pass and the screen against the reference."""

import pytest
import torch

from gradient_cases import GRADIENT_CASES, assert_agrees
from operands import REFERENCE, assert_close, random_linear, strided, widened


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_caching_gradients_and_the_screen(ops, dtype, case):
    assert_agrees(ops, *GRADIENT_CASES[case](dtype))


@pytest.mark.parametrize(
    ("rows", "inputs", "sizes"), [(1, 1, [1]), (7, 130, [301, 64]), (200, 65, [33, 1, 128])]
)
def test_several_linear_layers_and_their_gradient(ops, dtype, rows, inputs, sizes):
    x, linears = strided(rows, inputs, dtype), [random_linear(size, inputs, dtype) for size in sizes]
    gradients, wide = [strided(rows, size, dtype) for size in sizes], [widened(each) for each in linears]
    assert_close(torch.cat(ops.linears(x, linears), 1), torch.cat(REFERENCE.linears(x.float(), wide), 1))
    expected = sum(gradient.float() @ linear.weight for gradient, linear in zip(gradients, wide, strict=True))
    assert_close(ops.linear_backward(gradients, linears), expected)
