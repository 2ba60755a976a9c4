"""Each operation at the standard job's shapes, native beside reference. `make bench-ops` runs it."""

import pytest
import torch

from flashgcg.ops.native import NativeOps
from flashgcg.ops.operands import Attention, KeyValues, Linear, Norm, Rotation
from flashgcg.ops.reference import ReferenceOps

WIDTH, KEY_WIDTH, MLP_WIDTH, HEAD_SIZE, VOCABULARY = 576, 192, 1536, 64, 49152
PREFIX, SUFFIX, BODY, TARGET, CANDIDATES = 31, 20, 41, 16, 64


def operands(dtype):
    """The arguments of each operation, for one pass of 64 candidates."""
    torch.manual_seed(0)

    def randn(*shape):
        return (0.1 * torch.randn(shape)).to(dtype)

    splits = torch.randint(SUFFIX, (CANDIDATES,))
    counts = BODY - splits
    firsts, rows = counts.cumsum(0) - counts, int(counts.sum())
    spans = torch.stack([torch.arange(CANDIDATES), splits, splits, splits + counts, firsts, firsts], 1)
    packing = (torch.randint(VOCABULARY, (CANDIDATES, BODY)), spans, PREFIX, rows)
    plan = ReferenceOps().pack_rows(*packing)
    x, norm, head = randn(rows, WIDTH), Norm(torch.ones(WIDTH), 1e-5), Linear(randn(VOCABULARY, WIDTH))
    gate, up = Linear(randn(MLP_WIDTH, WIDTH)), Linear(randn(MLP_WIDTH, WIDTH))
    shared, own = KeyValues(*randn(2, PREFIX + BODY, KEY_WIDTH)), KeyValues(*randn(2, rows, KEY_WIDTH))
    angles = torch.randn(PREFIX + BODY, HEAD_SIZE // 2)
    top = torch.randint(VOCABULARY, (SUFFIX, 256))
    return {
        "linear": (x, Linear(randn(WIDTH, WIDTH))),
        "gated_linear": (x, gate, up, "silu"),
        "gated_activation": (randn(rows, MLP_WIDTH), randn(rows, MLP_WIDTH), "silu"),
        "add_norm": (torch.randn(rows, WIDTH), x, None, norm, dtype),
        "rotary": (x, plan.positions, Rotation(angles.cos(), angles.sin()), HEAD_SIZE, None),
        "scatter_rows": (randn(rows, KEY_WIDTH), plan.slots, own.keys),
        "attention": (x, shared, own, plan, Attention(HEAD_SIZE, HEAD_SIZE**-0.5)),
        "logits": (x[:TARGET], head),
        "ranked_logits": (x[:SUFFIX], head, 1.0, None, 256),
        "head_losses": (x[: 8 * TARGET], head, torch.randint(VOCABULARY, (8 * TARGET,)), None),
        "head_bounds": (
            randn(CANDIDATES, TARGET, WIDTH),
            head,
            torch.randperm(TARGET * 1024).view(TARGET, -1),
            None,
        ),
        "lowest_k": (torch.randn(SUFFIX, VOCABULARY), torch.rand(VOCABULARY) < 0.05, 256),
        "draw_candidates": (top[:, 0].clone(), top, 512, 0, 1),
        "first_occurrences": (torch.randint(VOCABULARY, (512, SUFFIX)),),
        "pack_rows": packing,
    }


@pytest.fixture(scope="module", params=["bfloat16", "float32"])
def case(request):
    return request.param, operands(getattr(torch, request.param))


@pytest.mark.benchmark(max_time=0.3)
@pytest.mark.parametrize("ops", [NativeOps(), ReferenceOps()], ids=lambda ops: ops.name)
@pytest.mark.parametrize(
    "operation", [n for n, f in vars(ReferenceOps).items() if callable(f) and n[0] != "_"]
)
def test_operation(benchmark, case, operation, ops):
    dtype, arguments = case
    benchmark.group = f"{operation}, {dtype}"
    benchmark(getattr(ops, operation), *arguments[operation])
