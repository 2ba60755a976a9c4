"""The CUDA kernels give exactly the reference's results. Without a GPU their bodies run on the host."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from on_device import ON_GPU

from flashgcg.flops.counting import count_flops
from flashgcg.ops.backends import has_cuda_extension
from flashgcg.ops.native import NativeOps
from operands import REFERENCE, spans_of, strided


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no CUDA compiler")
def test_the_extension_is_built_where_there_is_a_compiler():
    assert has_cuda_extension()


@pytest.mark.parametrize(("size", "k"), [(1, 1), (17, 17), (33, 1), (1000, 999), (70001, 256)])
@pytest.mark.parametrize("banned_share", [None, 0.3, 0.99])
def test_lowest_k(cuda_ops, size, k, banned_share):
    values = strided(5, size, torch.float32)
    values[0], values[1] = 1e-42 * values[0].round(), values[1].round()  # ties, denormals and both zeros
    values[2, ::2], values[2, 1::5], values[3] = torch.nan, -torch.inf, torch.inf
    banned = None if banned_share is None else torch.rand(size) < banned_share
    assert torch.equal(cuda_ops.lowest_k(values, banned, k), REFERENCE.lowest_k(values, banned, k))


@given(
    seed=st.integers(0, 2**64 - 1),
    step=st.integers(0, 10**9),
    width=st.integers(1, 700),
    k=st.integers(1, 99),
)
def test_the_same_seed_and_gradient_give_the_cpus_candidates(cuda_ops, seed, step, width, k):
    gradient, base, results = torch.randn(7, 99), torch.arange(7), []
    for ops in (cuda_ops, NativeOps(), REFERENCE):
        drawn = ops.draw_candidates(base, ops.lowest_k(gradient, None, k), width, seed, step)
        results.append((drawn.tolist(), ops.first_occurrences(drawn).tolist()))
    assert results[0] == results[1] == results[2]


def test_rows_with_one_hash_are_still_told_apart(cuda_ops):
    rows, zeros = torch.randint(2, (40, 3)), torch.zeros(40, dtype=torch.int64)
    firsts = zeros.clone()
    cuda_ops._call("first_occurrences", rows, zeros, firsts)
    assert torch.equal(firsts, REFERENCE.first_occurrences(rows))


@given(offsets=st.lists(st.lists(st.integers(0, 8), min_size=3, max_size=3), min_size=1, max_size=200))
def test_pack_rows(cuda_ops, offsets):
    spans, rows, _ = spans_of(*((split, begin, last + 1) for split, begin, last in map(sorted, offsets)))
    arguments = (torch.randint(99, (len(spans), 9)), spans, 13, rows)
    plan, expected = cuda_ops.pack_rows(*arguments), REFERENCE.pack_rows(*arguments)
    assert torch.equal(plan.lines.cpu(), expected.lines)
    assert plan.host_positions.tolist() == expected.positions.tolist()


def test_every_launch_enters_the_ledger(cuda_ops):
    with count_flops(strict=True) as ledger:
        drawn = cuda_ops.draw_candidates(
            torch.arange(3), cuda_ops.lowest_k(torch.randn(3, 9), None, 2), 5, 0, 1
        )
        cuda_ops.first_occurrences(drawn)
        cuda_ops.pack_rows(drawn, spans_of((0, 0, 3))[0], 0, 3)
    ours = [launch.name.removeprefix("cuda::") for launch in ledger.launches if "cuda::" in launch.name]
    assert ours == ["lowest_k", "draw_candidates", "hash_rows", "first_occurrences", "pack_rows"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.lowest_k(torch.ones(2, 4), None, 5), "k must be"),
        (lambda ops: ops.lowest_k(torch.ones(2, 4), torch.ones(3).bool(), 1), r"banned is bool \[1, 3\]"),
        (lambda ops: ops.lowest_k(torch.ones(2, 4).half(), None, 1), "cannot read torch.float16"),
        (lambda ops: ops.draw_candidates(torch.arange(3), torch.ones(2, 4).long(), 1, 0, 0), "base is"),
    ],
)
def test_a_wrong_call_is_refused_before_it_launches(cuda_ops, call, message):
    with pytest.raises(ValueError, match=message):
        call(cuda_ops)


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_a_refused_launch_raises(cuda_ops):
    from flashgcg.ops import _cuda
    from flashgcg.ops.buffers import as_matrix

    rows, hashes = torch.ones(2, 3).long(), torch.ones(2).long()
    with pytest.raises(RuntimeError, match="CUDA: "):
        _cuda.hash_rows((0, 0), as_matrix(rows), as_matrix(hashes))
