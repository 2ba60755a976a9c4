"""Pads a small pass of candidates to one of a few sizes, so that a CUDA graph can replay it.

Below a thousand rows or so the host takes longer to launch a pass than the GPU to run it. Padding rows are
thrown away, and as in the kernels' own tiles they are not counted.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from flashgcg.engine.batching.billing import ReplayPrices
from flashgcg.engine.batching.graphs import Graph, OnFailure
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.decoder.passes import Output, Pass, Screen, Sensitivities
from flashgcg.flops.counting import account, self_reported, tallying
from flashgcg.flops.tally import Tally
from flashgcg.ops.buffers import upload
from flashgcg.ops.operands import Plan, Sensitivity, Windows, plan_lines, window_lines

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
    def __init__(self, decoder: Decoder, on_failure: OnFailure) -> None:
        self._decoder, self._on_failure = decoder, on_failure
        self._buckets: dict[tuple[int, int, bool, bool], _Bucket] = {}  # the latest used comes last

    @property
    def held_bytes(self) -> int:
        """The GPU memory that the graphs keep between passes."""
        return sum(bucket.graph.held_bytes for bucket in self._buckets.values())

    def release(self) -> None:
        self._buckets.clear()

    def run(self, work: Pass) -> Output:
        """`work` has no cache of its own and keeps no trace."""
        assert work.wanted is not None
        padded, device = _padded(work), self._decoder.architecture.device
        inputs = [padded.plan.lines]
        if padded.screen:
            inputs += [padded.screen.windows.lines, *padded.screen.base.columns]

        def run(lines: Tensor, *others: Tensor) -> Output:
            screen = padded.screen and Screen(
                Sensitivities(Sensitivity(*others[1:]), padded.screen.base.widths),
                padded.screen.windows._replace(lines=others[0]),
                padded.screen.sizes,
            )
            return self._decoder.run(replace(padded, plan=replace(padded.plan, lines=lines), screen=screen))

        windows = inputs[1].shape[1] if padded.screen else 0
        key = len(padded.plan), windows, padded.wanted is None, work.returns_own
        bucket = self._buckets.pop(key, None) or _Bucket(
            Graph(device, books=False, on_failure=self._on_failure)
        )
        self._buckets[key] = bucket
        if len(self._buckets) > _MAX_GRAPHS:
            del self._buckets[next(iter(self._buckets))]
        payer = account()
        with tallying() as launches, self_reported():
            states, changes, _, own = bucket.graph.run([work.shared], run, *inputs)
        if any(flops for *_, flops in launches.entries()):
            bucket.prices = ReplayPrices(launches)
        assert bucket.prices is not None
        real = Tally()
        for launch, calls, flops in bucket.prices.divided(padded):
            real.add(launch, int(flops[0]), calls)
        real.book([payer])
        # Copies, since the next replay overwrites the graph's own.
        states = states.index_select(0, upload(torch.from_numpy(work.wanted), device))
        if work.screen is None or changes is None:
            return Output(states, own=tuple(part[:, :, : len(work.plan)].clone() for part in own))
        return Output(states, changes[: work.screen.windows.lines.shape[1]].clone())


def _padded(work: Pass) -> Pass:
    """A padding row is a candidate of one row, at the last position.

    A graph cannot choose its wanted rows anew, so all rows go through the last layer if any does.
    """
    assert work.wanted is not None
    assert work.plan.host_positions is not None
    rows, last, device = len(work.plan), work.shared.slots - 1, work.plan.lines.device
    slots = np.arange(rows, padded_size(rows))
    padding = plan_lines(
        tokens=0, positions=last, shared_keys=last, first_slots=slots, slots=slots, shared_starts=0
    )
    lines = torch.cat([work.plan.lines, upload(torch.from_numpy(padding), device)], 1)
    plan = Plan(lines, np.append(work.plan.host_positions, np.full(len(slots), last)), (rows, len(slots)))
    screen = work.screen and _padded_screen(work.screen, device)
    return replace(work, plan=plan, wanted=None if len(work.wanted) else work.wanted, screen=screen)


def _padded_screen(screen: Screen, device: torch.device) -> Screen:
    real = screen.windows.host_lines.shape[1]
    extra = padded_size(real) - real
    window = window_lines(own_slots=0, lengths=1, base_slots=0, later_rows=1, end_rows=len(screen.base))
    lines = np.concatenate([screen.windows.host_lines, np.repeat(window, extra, 1)], 1)
    return Screen(screen.base, Windows.uploaded(lines, device), (real, extra))
