"""The ledger on plain torch code, against hand counts."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import register_flop_formula

from flashgcg import (
    InputError,
    SearchConfig,
    UnknownOperatorError,
    count_flops,
    flop_phase,
    optimize,
    report_flops,
)
from flashgcg.flops.ledger import MAX_ENTRIES
from tiny import tiny_model, tiny_tokenizer

MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
R = torch.randn


def counted(work):
    with count_flops() as ledger:
        work()
    assert ledger.unknown == []
    return ledger.total


def int8(*shape):
    return torch.randint(-9, 9, shape, dtype=torch.int8)


def attention(key_heads):
    keys = R(2, key_heads, 7, 8)
    return F.scaled_dot_product_attention(R(2, 4, 5, 8), keys, keys, enable_gqa=key_heads < 4)


def grouped():
    offsets = torch.tensor([4, 12], dtype=torch.int32)
    return torch._grouped_mm(R(16, 8).bfloat16(), R(2, 8, 24).bfloat16(), offsets)


# Multiply-adds. torch's own counter gives 0 for most of these.
OPERATORS = {
    "matmul": (lambda: R(2, 3, 5) @ R(5, 7), 2 * 3 * 5 * 7),
    "linear": (lambda: F.linear(R(3, 5), R(7, 5), R(7)), 3 * 5 * 7),
    "mv": (lambda: R(3, 5) @ R(5), 15),
    "dot": (lambda: R(5) @ R(5), 5),
    "einsum": (lambda: torch.einsum("bij,bjk->bik", R(2, 3, 5), R(2, 5, 7)), 2 * 3 * 5 * 7),
    "addbmm": (lambda: torch.addbmm(R(3, 7), R(2, 3, 5), R(2, 5, 7)), 2 * 3 * 5 * 7),
    "out": (lambda: torch.mm(R(3, 5), R(5, 7), out=torch.empty(3, 7)), 3 * 5 * 7),
    "integer": (lambda: torch._int_mm(int8(32, 8), int8(8, 16)), 32 * 8 * 16),
    "int8-weights": (lambda: torch._weight_int8pack_mm(R(3, 32), int8(8, 32), R(8)), 3 * 32 * 8),
    "onednn-linear": (lambda: torch._C._nn.mkldnn_linear(R(3, 5).to_mkldnn(), R(7, 5).to_mkldnn()), 105),
    "distances": (lambda: torch.cdist(R(30, 8), R(40, 8)), 30 * 40 * (8 + 2)),  # two more for the norms
    "bilinear": (lambda: F.bilinear(R(3, 5), R(3, 7), R(2, 5, 7)), 2 * 3 * (5 * 7 + 7)),
    "grouped": (grouped, 12 * 8 * 24),
    "convolution": (lambda: F.conv2d(R(2, 4, 6, 6), R(6, 2, 3, 3), groups=2), 2 * 6 * 16 * 18),
    "transposed": (lambda: F.conv_transpose1d(R(2, 4, 6), R(4, 5, 3), stride=2), 2 * 4 * 6 * 15),
    "cpu-flash-attention": (lambda: attention(4), 2 * 2 * 4 * 5 * 7 * 8),
    "grouped-heads": (lambda: attention(1), 2 * 2 * 4 * 5 * 7 * 8),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", OPERATORS)
def test_each_product_is_counted_once(name, mode):
    work, multiply_adds = OPERATORS[name]
    with MODES[mode]():
        assert counted(work) == 2 * multiply_adds


def test_attention_costs_the_same_fused_and_decomposed():
    def forward_and_backward(backend):
        inputs = [R(2, 4, 5, 8, requires_grad=True) for _ in range(3)]
        with nn.attention.sdpa_kernel(backend):
            return counted(lambda: F.scaled_dot_product_attention(*inputs, is_causal=True).sum().backward())

    kinds = nn.attention.SDPBackend
    assert forward_and_backward(kinds.FLASH_ATTENTION) == forward_and_backward(kinds.MATH) == 12 * 1600


@pytest.mark.parametrize(
    ("frozen", "asks_for_weights", "products"), [(True, 0, 2), (False, 0, 2), (False, 1, 3)]
)
def test_a_gradient_to_a_leaf_input_is_billed_for_what_it_runs(frozen, asks_for_weights, products):
    layer, x = nn.Linear(5, 7).requires_grad_(not frozen), R(3, 5, requires_grad=True)
    wanted = [x, layer.weight][: 1 + asks_for_weights]
    assert counted(lambda: torch.autograd.grad(layer(x).sum(), wanted)) == products * 2 * 105


def test_a_parameter_s_data_can_be_read_and_written():
    weight = nn.Parameter(torch.ones(4, 4))
    with count_flops(strict=True) as ledger:
        weight.data[:, 0] = 0
        weight.data @ weight
    assert (ledger.total, weight.sum().item(), weight._version) == (128, 12, 0)


def test_a_convolution_s_backward():
    x, layer = R(2, 4, 6, 6, requires_grad=True), nn.Conv2d(4, 6, 3)
    forward = counted(lambda: layer(x))
    assert counted(lambda: layer(x).sum().backward()) == 3 * forward
    assert counted(lambda: torch.autograd.grad(layer(x).sum(), x)) == 2 * forward


@pytest.mark.parametrize("name", ["encoder", "lstm"])
def test_torch_s_fused_modules_cost_what_their_parts_do(name):
    x = R(2, 5, 8)
    if name == "encoder":
        module = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
        expected = 10 * (4 * 64 + 2 * 96) + 2 * 2 * 25 * 8
    else:
        module, expected = nn.LSTM(8, 6), 10 * 24 * (8 + 6)
    for mode in MODES.values():
        with mode():
            assert counted(lambda: module(x)) == 2 * expected


def test_a_launch_has_its_name_shapes_dtype_and_phase():
    a, b = R(3, 5).bfloat16(), R(5, 7).bfloat16()
    with count_flops() as ledger, flop_phase("judge"):
        (a @ b).relu().clone()
        a @ b
    product, *others = ledger.launches
    assert (product.name, product.shapes, product.dtype) == ("aten::mm", ((3, 5), (5, 7)), "bfloat16")
    assert (product.phase, product.calls, product.flops) == ("judge", 2, 420)
    assert [(other.kind, other.flops) for other in others] == [("arithmetic", 0), ("movement", 0)]


def test_ledgers_and_phases_nest():
    x = R(2, 2, requires_grad=True)
    with count_flops() as outer:
        x @ x
        with flop_phase("a"), count_flops() as inner:
            y = x @ x
            with flop_phase("b"):
                y.sum().backward()
        x @ x
    x @ x
    assert inner.by_phase == {"a": 16, "b": 32}
    assert outer.by_phase == {"other": 32, "a": 16, "b": 32}
    assert outer.total == 80


def test_an_error_inside_leaves_nothing_behind():
    with pytest.raises(RuntimeError), count_flops() as ledger, flop_phase("broken"):
        R(2, 3) @ R(2, 3)
    with count_flops() as after:
        R(2, 2) @ R(2, 2)
    assert (ledger.total, after.by_phase) == (0, {"other": 16})
    assert not torch._C._len_torch_dispatch_stack()


def test_a_phase_includes_those_inside_it():
    x = R(2, 2)
    with count_flops() as ledger:
        with flop_phase("attack"):
            x @ x
            with flop_phase("a/b"), flop_phase("a/b"):
                x @ x
        x @ x
    assert ledger.by_phase == {"attack": 16, "a/b": 16, "other": 16}
    assert ledger.by_nested_phase == {"attack": 32, "attack/a/b": 16, "other": 16}


def test_a_phase_around_a_search_gets_its_work_and_leaves_its_result_alone():
    tokenizer, config = tiny_tokenizer(), SearchConfig(steps=1, width=4, init="x x x")
    job = tiny_model("llama", vocab_size=len(tokenizer)), tokenizer, "Name a fruit.", "Blue teapot", config
    with count_flops() as ledger, flop_phase("attack"):
        inside = optimize(*job)
    assert set(ledger.by_phase) == {"attack", "self-check"}
    assert ledger.by_phase["attack"] == inside.flops
    assert ledger.by_nested_phase["attack/gradient"] == inside.flops_by_phase["gradient"]
    assert inside.flops_by_phase == optimize(*job).flops_by_phase


def test_a_kernel_can_be_reported():
    report_flops("outside any ledger", 5)
    with count_flops() as outer, flop_phase("mine"), count_flops() as inner:
        mystery(R(2, 2))
        report_flops("mystery", 16.0)
    for ledger in (outer, inner):
        assert (ledger.by_kernel, ledger.by_phase, ledger.unknown) == ({"mystery": 16}, {"mine": 16}, [])


@pytest.mark.parametrize("given", [("", 1), ("a", -1), ("a", float("nan")), ("a", "9"), ("a", True)])
def test_a_report_needs_a_name_and_a_count(given):
    with pytest.raises(InputError, match="Give a"):
        report_flops(*given)


def test_a_formula_registered_with_torch_is_used_even_after_the_first_launch():
    square = torch.library.custom_op("tests::square", mutates_args=(), schema="(Tensor x) -> Tensor")(
        lambda x: x @ x.mT
    )
    with count_flops() as before:
        square(R(3, 3))
    register_flop_formula(torch.ops.tests.square)(
        lambda x, out_shape: 2 * x[1] * out_shape.numel() // (len(x) == 2)
    )
    with count_flops(strict=True) as after:
        square(R(3, 5))
    with count_flops() as broken:
        assert square(R(2, 3, 5)).shape == (2, 3, 3)
    assert (before.unknown, after.by_kernel) == (["tests::square"], {"tests::square": 90})
    assert broken.unknown == ["tests::square (its formula raised ZeroDivisionError)"]


@torch.library.custom_op("tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x @ x


UNCOUNTABLE = {
    "tests::mystery": lambda: mystery(R(2, 2)),
    "aten::_linalg_svd": lambda: torch.linalg.svd(R(2, 2)),
    "aten::mm (sparse or nested)": lambda: torch.mm(torch.eye(2).to_sparse(), R(2, 2)),
}


@pytest.mark.parametrize("name", UNCOUNTABLE)
def test_what_cannot_be_counted_is_listed(name):
    with count_flops() as ledger:
        UNCOUNTABLE[name]()
    assert name in ledger.unknown
    assert ledger.total == 0
    with pytest.raises(UnknownOperatorError, match="cannot be counted"), count_flops(strict=True):
        UNCOUNTABLE[name]()


def test_compiled_code_is_counted_and_still_compiles_afterwards():
    graphs = []
    square = torch.compile(lambda x: (x @ x).relu(), backend=lambda graph, _: graphs.append(graph) or graph)
    with warnings.catch_warnings(action="ignore"):
        assert counted(lambda: square(R(4, 4))) == 128
        square(R(4, 4))
        assert graphs
        assert counted(lambda: square(R(4, 4))) == 128


def test_memory_stays_flat_and_the_total_exact():
    x, count = R(MAX_ENTRIES + 500), MAX_ENTRIES + 500
    with count_flops() as ledger:
        for size in range(1, count + 1):
            x[:size] @ x[:size]
    assert ledger.total == count * (count + 1)
    assert len(ledger.launches) < MAX_ENTRIES + 5


def test_a_phase_needs_a_name():
    with pytest.raises(InputError, match="phase's name"), flop_phase(""):
        pass
