"""The reference operations against plain loops and torch's own functions."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import chisquare

from flashgcg.ops.operands import Attention
from operands import REFERENCE, assert_close, attention_case, random_linear, spans_of


@pytest.mark.parametrize("window", [None, 3])
def test_attention_equals_sdpa_over_each_rows_own_history(window):
    triples = [(0, 0, 40), (2, 2, 39), (4, 7, 9)]
    queries, shared, own, plan = attention_case(triples, 5, 4, 2, 8, torch.float32)
    actual = REFERENCE.attention(queries, shared, own, plan, Attention(8, 0.4, window))
    for row, (_, _, shared_keys, first, last, _) in enumerate(plan.lines.T.tolist()):
        keys, values = (
            torch.cat([s[:shared_keys], o[first : last + 1]])[-(window or 0) :].view(-1, 2, 8).transpose(0, 1)
            for s, o in zip(shared, own, strict=True)
        )
        query = queries[row].view(1, 4, 1, 8)
        expected = F.scaled_dot_product_attention(query, keys[None], values[None], scale=0.4, enable_gqa=True)
        assert_close(actual[row], expected.flatten())


def test_head_losses_equal_cross_entropy_across_tiles():
    x, head = torch.randn(5, 12), random_linear(9001, 12, torch.float32)
    targets = torch.tensor([0, 4095, 4096, 8192, 9000])
    expected = F.cross_entropy(F.linear(x, *head), targets, reduction="none")
    assert_close(REFERENCE.head_losses(x, head, targets, None), expected)


def test_head_bounds_rise_to_the_loss_as_the_subset_grows():
    x, head = torch.randn(7, 3, 12), random_linear(50, 12, torch.float32)
    order = torch.stack([torch.randperm(50) for _ in range(3)])
    exact = F.cross_entropy(F.linear(x, *head).transpose(1, 2), order[:, 0].expand(7, -1), reduction="none")
    one, some, every = (REFERENCE.head_bounds(x, head, order[:, :k], None) for k in (1, 20, 50))
    assert (one == 0).all()
    assert ((one < some) & (some < exact)).all()
    assert_close(every, exact)


def test_lowest_k_orders_numbers_then_nan_then_banned():
    values = torch.tensor([[0.0, math.nan, -0.0, math.inf, -5.0, -math.inf, 2.0, -1.0, -5.0]])
    banned = torch.arange(9) == 7
    assert REFERENCE.lowest_k(values, banned, 9).tolist() == [[5, 4, 8, 0, 2, 6, 3, 1, 7]]


def test_draws_are_uniform_and_keyed_by_seed_step_and_candidate():
    base, top = torch.zeros(5, dtype=torch.int64), torch.arange(1, 36).view(5, 7)
    drawn = REFERENCE.draw_candidates(base, top, 20000, 3, 1)
    assert ((drawn != 0).sum(1) == 1).all()
    assert chisquare(drawn.sum(1).bincount()[1:]).pvalue > 0.01
    assert torch.equal(REFERENCE.draw_candidates(base, top, 50, 3, 1), drawn[:50])
    for seed, step in [(4, 1), (3, 2), (1, 3)]:
        same = (REFERENCE.draw_candidates(base, top, 20000, seed, step) == drawn).all(1)
        assert same.float().mean() == pytest.approx(1 / 35, abs=0.01)


def test_pack_rows_lists_each_row():
    spans, rows, _ = spans_of((1, 1, 3), (0, 2, 3))
    plan = REFERENCE.pack_rows(torch.tensor([[10, 11, 12], [20, 21, 22]]), spans, 100, rows)
    assert plan.lines.T.tolist() == [
        [11, 101, 101, 0, 0, 0],
        [12, 102, 101, 0, 1, 0],
        [22, 102, 100, 4, 6, 0],
    ]
