"""Awkward operands for testing one back end's operations against the reference."""

import torch

from flashgcg.ops.operands import KeyValues, Linear, Norm
from flashgcg.ops.reference import ReferenceOps

REFERENCE = ReferenceOps()


def assert_close(actual, expected, dtype=None):
    """Within float32's rounding, or within a few units in the last place of a narrower `dtype`."""
    assert actual.shape == expected.shape
    tolerance = {torch.bfloat16: 2e-2, torch.float16: 3e-3}.get(dtype or actual.dtype, 3e-5)
    torch.testing.assert_close(
        actual.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True
    )


def strided(rows, columns, dtype, scale=1.0):
    """A view at an odd offset in a wider buffer, with NaN all around it."""
    buffer = torch.full((rows + 2, columns + 3), torch.nan, dtype=dtype)
    view = buffer[1:-1, 1:-2]
    return view.copy_(scale * torch.randn(rows, columns))


def assert_surroundings_untouched(view):
    assert view._base.isnan().sum() == view._base.numel() - view.numel()


def random_linear(outputs, inputs, dtype, bias=True):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    return Linear(weight, torch.randn(outputs).to(dtype) if bias else None)


def widened(linear):
    return Linear(*(None if part is None else part.float() for part in linear))


def random_norm(size):
    return Norm(1 + 0.3 * torch.randn(size), 1e-5)


def spans_of(*triples):
    """Spans from each candidate's (split, begin, end), with a gap between their slots."""
    spans, slot, row = [], 0, 0
    for candidate, (split, begin, end) in enumerate(triples):
        spans.append([candidate, split, begin, end, slot, row])
        slot, row = slot + end - split + 2, row + end - begin
    return torch.tensor(spans), row, slot


def attention_case(triples, origin, heads, key_heads, size, dtype):
    """Queries, both caches and the plan. Slots that no row may see hold NaN."""
    spans, rows, slots = spans_of(*triples)
    longest = max(end for _, _, end in triples)
    plan = REFERENCE.pack_rows(torch.zeros(len(triples), longest, dtype=torch.int64), spans, origin, rows)
    shared = torch.randn(2, origin + longest, key_heads * size).to(dtype)
    shared[:, origin + max(split for split, _, _ in triples) :] = torch.nan
    own = torch.full((2, slots, key_heads * size), torch.nan, dtype=dtype)
    for _, split, _, end, first, _ in spans.tolist():
        own[:, first : first + end - split] = torch.randn(2, end - split, key_heads * size)
    return strided(rows, heads * size, dtype), KeyValues(*shared), KeyValues(*own), plan
