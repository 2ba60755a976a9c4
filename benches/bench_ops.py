"""Each operation at the standard job's shapes, native beside reference. `make bench-ops` runs it."""

import pytest
import torch

from flashgcg.ops.native import NativeOps
from flashgcg.ops.operands import Attention, KeyValues, Linear, Norm, Rotation, Sensitivity, Turn, Windows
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
    turn, attention = (
        Turn(plan.positions, Rotation(angles.cos(), angles.sin()), HEAD_SIZE),
        Attention(HEAD_SIZE, HEAD_SIZE**-0.5),
    )
    base = ReferenceOps().pack_rows(packing[0], torch.tensor([[0, 0, 0, BODY, 0, 0]]), PREFIX, BODY)
    sensitivity = Sensitivity(x[:BODY], x[:BODY], torch.full((BODY, 2 * WIDTH // HEAD_SIZE), 5.0))
    at = torch.randint(SUFFIX, (512,)).sort().values
    windows = torch.stack([torch.arange(512), at * 0 + 1, PREFIX + at, at + 1, at * 0 + BODY])
    changes = torch.zeros(2 * KEY_WIDTH // HEAD_SIZE, 512)
    return {
        "linear": (x, Linear(randn(WIDTH, WIDTH))),
        "gated_linear": (x, gate, up, "silu"),
        "gated_activation": (randn(rows, MLP_WIDTH), randn(rows, MLP_WIDTH), "silu"),
        "add_norm": (torch.randn(rows, WIDTH), x, None, norm, dtype),
        "linears": (x, [Linear(randn(size, WIDTH)) for size in (WIDTH, KEY_WIDTH, KEY_WIDTH)]),
        "rotary": (x, turn, None),
        "rotate_and_cache": (x, KeyValues(*randn(2, rows, KEY_WIDTH)), turn, None, None, plan.slots, own),
        "linear_backward": (list(randn(2, BODY, MLP_WIDTH)), [gate, up]),
        "gated_activation_backward": (*randn(3, BODY, MLP_WIDTH), "silu"),
        "add_norm_backward": (torch.zeros(BODY, WIDTH), x[:BODY], torch.randn(BODY, WIDTH), norm, None, None),
        "rotary_backward": (x, None, turn, None),
        "attention_backward": (x[:BODY], x[:BODY], shared, base, attention),
        "screen": (sensitivity, shared, own, Windows(windows, windows.numpy()), attention, changes),
        "attention": (x, shared, own, plan, attention),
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
