"""Estimates a candidate's loss from the few rows at its changes, and the base's gradient for the rest.

Each change starts a window of rows that run through the layers. What a window's keys and values do to later
rows is taken to first order by the `screen` operation. A row that predicts the target adds its exact change.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from flashgcg.engine.batching.requests import PassKind
from flashgcg.engine.decoder.passes import Screen
from flashgcg.engine.indices import Ints, batches, starts
from flashgcg.engine.scoring.runner import PackedRunner
from flashgcg.engine.tokens import Loss, cross_entropy, token_losses
from flashgcg.flops.counting import watched
from flashgcg.ops.operands import Windows, span_table, window_lines

DEFAULT_WINDOW = 2


class WindowSpans(NamedTuple):
    """Rows of candidates, as offsets from the start of the suffix."""

    candidates: Ints
    begins: Ints
    ends: Ints


def find_windows(changed: NDArray[np.bool_], window: int, length: int) -> WindowSpans:
    """For `changed` [n, S] in bodies of `length`. Windows that touch are one. Like ones lie together."""
    width = min(length, changed.shape[1] + window - 1)
    counts = np.cumsum(np.pad(changed, ((0, 0), (0, width - changed.shape[1]))), 1)
    covered = counts > np.pad(counts, ((0, 0), (min(window, width), 0)))[:, :width]
    edges = np.diff(covered.astype(np.int8), axis=1, prepend=0, append=0)
    (candidates, begins), ends = np.nonzero(edges > 0), np.nonzero(edges < 0)[1]
    order = np.lexsort((ends, begins))
    return WindowSpans(candidates[order], begins[order], ends[order])


def as_exact(losses: Tensor) -> Tensor:
    """Full losses in the form that `screen` returns."""
    return F.pad(losses.cpu()[:, None], (0, 1))


def screen(runner: PackedRunner, base: Tensor, suffixes: Tensor, window: int, loss: Loss | None) -> Tensor:
    """Float32 [n, 2], on the host: the estimate, and the sum of the squares of its first-order terms."""
    both = torch.cat([base[None], suffixes]).cpu().numpy()
    runner.rebase(base, both[0].tolist(), traced=True)
    bodies = runner.layout.bodies(suffixes)
    spans = find_windows(both[1:] != both[0], window, bodies.shape[1])
    sizes = spans.ends - spans.begins
    with watched(loss is not None):
        base_loss = (loss or cross_entropy)(runner.base_logits[None].clone(), runner.layout.target)
    limit = runner.pass_rows(sizes) if len(sizes) else 1
    changes = [
        _changes(runner, bodies, WindowSpans(*(line[batch] for line in spans)), loss, base_loss)
        for batch in batches(sizes, limit)
    ]
    found = torch.cat([F.pad(base_loss[:, None], (0, 1)), *changes]).cpu().numpy()
    sums = [np.bincount(spans.candidates, column, len(suffixes)) for column in found[1:].T]
    return torch.from_numpy(found[0] + np.stack(sums, 1)).float()


def _changes(
    runner: PackedRunner, bodies: Tensor, spans: WindowSpans, loss: Loss | None, base_loss: Tensor
) -> Tensor:
    """[windows, 2], in one pass: what each adds to the loss, and its squared terms."""
    (candidates, begins, ends), length, target = spans, bodies.shape[1], runner.layout.target
    sizes, first_scored = ends - begins, length - len(target)
    slots = starts(sizes)
    lines = window_lines(
        own_slots=slots,
        lengths=sizes,
        base_slots=len(runner.layout.prefix) + begins,
        later_rows=ends,
        end_rows=length,
    )
    sensitivities = runner.gradients(loss).sensitivities
    assert sensitivities is not None
    windows = Screen(sensitivities, Windows.uploaded(lines, bodies.device))
    offsets = np.arange(sizes.sum()) + np.repeat(begins - slots, sizes)
    scored = np.flatnonzero(offsets >= first_scored)
    table = span_table(candidates=candidates, splits=begins, begins=begins, ends=ends, first_slots=slots)
    states, changes, *_ = runner.run_spans(PassKind.SCREEN, bodies, table, scored, screen=windows)
    assert changes is not None
    if not len(scored):
        return changes
    owners, tokens = np.repeat(np.arange(len(sizes)), sizes)[scored], offsets[scored] - first_scored
    if loss is None:
        places = runner.on_device(tokens)
        exact = changes.new_zeros(len(sizes), len(target))
        before = token_losses(runner.base_logits, target)[places]
        exact[runner.on_device(owners), places] = runner.decoder.row_losses(states, target[places]) - before
        changes[:, 0] += exact.mean(1)
        return changes
    # Another loss need not be a sum over tokens, so it gets the base's logits with these rows replaced.
    scoring, size = np.unique(owners), runner.logits_chunk(len(sizes))
    for group in np.split(scoring, range(size, len(scoring), size)):
        rows = slice(*np.searchsorted(owners, [group[0], group[-1] + 1]))
        logits = runner.base_logits.repeat(len(group), 1, 1)
        places = runner.on_device(np.stack([np.searchsorted(group, owners[rows]), tokens[rows]]))
        logits[places[0], places[1]] = runner.decoder.logits(states[rows])
        with watched():
            changes[runner.on_device(group), 0] += loss(logits, target) - base_loss
    return changes
