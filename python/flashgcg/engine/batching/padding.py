"""Pads a small pass of candidates to one of a few sizes, so that a CUDA graph can replay it.

Below a thousand rows or so the host takes longer to launch a pass than the GPU to run it. Padding rows are
thrown away, and as in the kernels' own tiles they are not counted.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from flashgcg.engine.batching.graphs import Graph
from flashgcg.engine.batching.replays import ReplayPrices
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.decoder.passes import Output, Pass, Screen, Sensitivities
from flashgcg.flops.counting import account, self_reported, tallying
from flashgcg.flops.tally import Tally
from flashgcg.ops.buffers import upload
from flashgcg.ops.operands import Plan, Sensitivity, Windows

_MAX_GRAPHS = 12  # each keeps one layer's activations


def padded_size(size: int) -> int:
    """Above `size` by at most a quarter, or by 64."""
    step = max(64, 1 << size.bit_length() >> 3)
    return (size // step + 1) * step


@dataclass
class _Bucket:
    graph: Graph
    prices: ReplayPrices | None = None  # from the latest pass that was not a replay


class PaddedPasses:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._buckets: dict[tuple[int, int, bool], _Bucket] = {}  # the latest used comes last

    def release(self) -> None:
        self._buckets.clear()

    def run(self, work: Pass) -> Output:
        """`work` keeps no keys and no trace."""
        assert work.wanted is not None
        padded, device = _padded(work), self._decoder.architecture.device
        inputs = [padded.plan.lines]
        if padded.screen:
            inputs += [padded.screen.windows.lines, *padded.screen.base.columns]

        def run(lines: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
            screen = padded.screen and Screen(
                Sensitivities(Sensitivity(*others[1:]), padded.screen.base.widths),
                padded.screen.windows._replace(lines=others[0]),
                padded.screen.sizes,
            )
            states, changes, _ = self._decoder.run(
                replace(padded, plan=replace(padded.plan, lines=lines), screen=screen)
            )
            return states if changes is None else changes, states

        key = (len(padded.plan), inputs[1].shape[1] if padded.screen else 0, padded.wanted is None)
        bucket = self._buckets.pop(key) if key in self._buckets else _Bucket(Graph(device, books=False))
        self._buckets[key] = bucket
        if len(self._buckets) > _MAX_GRAPHS:
            del self._buckets[next(iter(self._buckets))]
        payer = account()
        with tallying() as launches, self_reported():
            changes, states = bucket.graph.run([work.shared], run, *inputs)
        if launches.entries():
            bucket.prices = ReplayPrices(self._decoder.architecture, padded, launches)
        assert bucket.prices is not None
        real = Tally()
        for launch, calls, flops in bucket.prices.divided(padded):
            real.add(launch, int(flops[0]), calls)
        real.book([payer])
        # Copies, since the next replay overwrites the graph's own.
        states = states.index_select(0, upload(torch.from_numpy(work.wanted), device))
        return Output(states, work.screen and changes[: work.screen.windows.lines.shape[1]].clone())


def _padded(work: Pass) -> Pass:
    """A padding row is a candidate of one row at the last position, where every window bites if it ever does.

    A graph cannot choose its wanted rows anew, so all rows go through the last layer if any does.
    """
    assert work.wanted is not None
    assert work.plan.host_positions is not None
    rows, last, device = len(work.plan), work.shared.slots - 1, work.plan.lines.device
    slots = np.arange(rows, padded_size(rows))
    same = np.ones_like(slots)
    padding = np.stack([0 * same, last * same, last * same, slots, slots, 0 * same])
    lines = torch.cat([work.plan.lines, upload(torch.from_numpy(padding), device)], 1)
    plan = Plan(lines, np.append(work.plan.host_positions, padding[1]), (rows, len(slots)))
    screen = work.screen and _padded_screen(work.screen, device)
    return replace(work, plan=plan, wanted=None if len(work.wanted) else work.wanted, screen=screen)


def _padded_screen(screen: Screen, device: torch.device) -> Screen:
    real = screen.windows.host_lines.shape[1]
    extra = padded_size(real) - real
    window = [[0], [1], [0], [1], [len(screen.base)]]  # one row, before all the base's others
    lines = np.concatenate([screen.windows.host_lines, np.repeat(window, extra, 1)], 1)
    return Screen(screen.base, Windows(upload(torch.from_numpy(lines), device), lines), (real, extra))
