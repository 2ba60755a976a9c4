"""Replies on the packed decoder: all their prompts in a few passes, then a row for each in every pass."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from flashgcg.engine.batching.billing import Costs, ReplayPrices
from flashgcg.engine.batching.graphs import Graph
from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.decoder.cache import Cache
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.decoder.passes import Output, Pass
from flashgcg.engine.generation.sampling import Request, Sampler
from flashgcg.engine.indices import Ints, starts
from flashgcg.flops.counting import self_reported, tallying
from flashgcg.ops.buffers import upload
from flashgcg.ops.operands import Plan, plan_lines
from flashgcg.scheduler import check_cancelled

_MAX_PASS_ROWS = 2048  # enough to fill a GPU, few enough to count each row apart


def packed_replies(decoder: Decoder, sampler: Sampler, graph: Graph | None = None) -> Costs:
    """Writes the sampler's replies to their ends. The model has no recurrent layer.

    A `graph`, which must not book its own replays, takes over the pass for each token.
    """
    return _Batch(decoder, sampler, graph).run()


def _stems(requests: Sequence[Request]) -> list[tuple[int, ...]]:
    """The start of each prompt that is cached once for several: all of a repeated one, or what all share."""
    if len(requests) == 1:
        return [()]
    bodies = [request.prompt[:-1] for request in requests]
    alike = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*bodies, strict=False))
    counts, common = Counter(bodies), tuple(tokens[0] for tokens in alike)
    return [body if counts[body] > 1 else common for body in bodies]


class _Batch:
    """One cache holds the stems, then for each reply the rest of its prompt and room for its tokens."""

    def __init__(self, decoder: Decoder, sampler: Sampler, graph: Graph | None) -> None:
        self._decoder, self._sampler, self._costs = decoder, sampler, Costs(len(sampler.requests))
        model, requests, stems = decoder.architecture, sampler.requests, _stems(sampler.requests)
        self._stems = list(dict.fromkeys(stems))
        self._stem_of = np.array([self._stems.index(stem) for stem in stems])
        stem_sizes = np.array([len(stem) for stem in self._stems])
        self._stem_starts, self._shared = starts(stem_sizes), stem_sizes[self._stem_of]
        self._lengths = np.array([len(request.prompt) for request in requests])
        ends = self._lengths + [request.max_tokens - 1 for request in requests]
        self._first_slots = stem_sizes.sum() + starts(ends - self._shared)
        self._cache = Cache.empty(model, int(stem_sizes.sum() + (ends - self._shared).sum()))
        with self._costs.counting(np.arange(ends.max()) < ends[:, None]):
            self._rotations = model.rotations(int(ends.max()))
        self._pass_rows = min(Tuning.for_model(model).pass_rows, _MAX_PASS_ROWS)
        self._graph = graph
        self._prices: ReplayPrices | None = None

    def run(self) -> Costs:
        going, states = list(range(len(self._lengths))), self._prefill()
        while True:
            with self._costs.counting(self._costs.one_row_each(going)), self._reported():
                logits = self._decoder.logits(states)
            with self_reported():
                going = self._sampler.extend(going, logits)
            if not going:
                return self._costs
            check_cancelled()
            states = self._fixed_step(self._graph, going) if self._graph else self._step(going)

    def _prefill(self) -> Tensor:
        """The final state of each prompt's last token."""
        pieces = []
        for stem, first in zip(self._stems, self._stem_starts, strict=True):
            at = np.arange(len(stem))
            pieces.append(
                plan_lines(
                    tokens=np.array(stem, np.int64),
                    positions=at,
                    shared_keys=0,
                    first_slots=first,
                    slots=first + at,
                    shared_starts=0,
                )
            )
        for reply, request in enumerate(self._sampler.requests):
            at = np.arange(self._shared[reply], len(request.prompt))
            pieces.append(self._lines(np.full(len(at), reply), np.array(request.prompt)[at], at))
        sizes, own = np.array([piece.shape[1] for piece in pieces]), len(self._stems)
        lines, piece_of = np.concatenate(pieces, 1), np.repeat(np.arange(len(pieces)), sizes)
        lasts, states = np.cumsum(sizes)[own:] - 1, []
        for begin in range(0, len(piece_of), self._pass_rows):
            check_cancelled()
            rows = slice(begin, end := begin + self._pass_rows)
            uses = (piece_of[rows] == self._stem_of[:, None]) | (
                piece_of[rows] == np.arange(own, len(pieces))[:, None]
            )
            wanted = lasts[(begin <= lasts) & (lasts < end)] - begin
            with self._costs.counting(uses), self._reported():
                states.append(self._decoder.run(self._pass(lines[:, rows], wanted)).states)
        return torch.cat(states)

    def _step(self, going: list[int]) -> Tensor:
        with self._costs.counting(self._costs.one_row_each(going)), self._reported():
            return self._decoder.run(self._pass(self._latest_lines(going))).states

    def _fixed_step(self, graph: Graph, going: list[int]) -> Tensor:
        """A graph keeps its shape, so a reply that has ended keeps an idle row, for which nobody pays.

        The first step prices all the others.
        """
        work = self._pass(self._latest_lines(list(range(len(self._lengths)))))
        plan = work.plan

        def run(lines: Tensor) -> Output:
            return self._decoder.run(replace(work, plan=replace(plan, lines=lines)))

        with tallying() as tally, self._reported():
            states = graph.run([self._cache], run, plan.lines).states
        if self._prices is None:
            self._prices = ReplayPrices(tally)
        launches = [(key, calls, flops[going]) for key, calls, flops in self._prices.divided(work)]
        self._costs.add(launches, self._costs.one_row_each(going))
        if len(going) == len(plan):
            return states
        return states.index_select(0, upload(torch.from_numpy(np.array(going)), states.device))

    def _latest_lines(self, replies: list[int]) -> Ints:
        """Each one's latest token. One that has ended stays inside its own slots."""
        written = [self._sampler.tokens[reply] for reply in replies]
        counts = [
            min(len(tokens), self._sampler.requests[reply].max_tokens - 1)
            for reply, tokens in zip(replies, written, strict=True)
        ]
        latest = np.array([max(0, tokens[-1]) for tokens in written])
        return self._lines(np.array(replies), latest, self._lengths[replies] + counts - 1)

    def _lines(self, replies: Ints, tokens: Ints, positions: Ints) -> Ints:
        shared, first = self._shared[replies], self._first_slots[replies]
        return plan_lines(
            tokens=tokens,
            positions=positions,
            shared_keys=shared,
            first_slots=first,
            slots=first + positions - shared,
            shared_starts=self._stem_starts[self._stem_of[replies]],
        )

    def _pass(self, lines: Ints, wanted: Ints | None = None) -> Pass:
        """Each row is a part of its own in the plan, so that each has its own FLOPs."""
        device = self._decoder.architecture.device
        plan = Plan.uploaded(lines, device, sizes=(1,) * lines.shape[1], rows_apart=wanted is None)
        return Pass(plan, wanted, self._cache, self._cache, self._rotations)

    def _reported(self) -> AbstractContextManager[None]:
        return self_reported(self._decoder.ops.reports_launches)
