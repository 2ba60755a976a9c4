"""Runs candidates on the packed decoder, each from the first token that differs from the base."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flashgcg.engine.architecture.model import Rotations
from flashgcg.engine.batching import merging
from flashgcg.engine.batching.graphs import Graph
from flashgcg.engine.batching.memory import MemoryBudget
from flashgcg.engine.batching.padding import PaddedPasses
from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.decoder.backward import run_backward, through_head
from flashgcg.engine.decoder.cache import Cache
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.decoder.passes import BackwardPass, Gradients, Output, Pass, Screen, TracedRows
from flashgcg.engine.indices import Ints, starts
from flashgcg.engine.scoring.stages import Cohort
from flashgcg.engine.tokens import Loss, TokenLayout
from flashgcg.flops.counting import flop_phase
from flashgcg.ops.buffers import upload
from flashgcg.ops.operands import span_table
from flashgcg.scheduler import lockstep


@dataclass(frozen=True)
class Candidates:
    bodies: Tensor  # [n, length]: suffix + tail + target without its last token
    splits: Ints  # the offset from which each needs rows of its own

    @property
    def rows(self) -> Ints:
        return self.bodies.shape[1] - self.splits


@dataclass
class _Base:
    """The suffix whose keys and values are in the shared cache."""

    tokens: list[int]
    forward: Pass
    states: Tensor  # [T, d], at the target's positions
    logits: Tensor
    trace: TracedRows | None  # until the backward pass has used it
    gradients: tuple[Loss | None, Gradients] | None = None


class PackedRunner:
    """Keeps the keys and values of prefix + base, and runs candidates against them."""

    def __init__(self, decoder: Decoder, job: TokenLayout, budget: MemoryBudget, tuning: Tuning) -> None:
        self.decoder, self.job, self.budget, self.tuning = decoder, job, budget, tuning
        self.traces = False  # whether each base keeps its activations, since a gradient will follow
        self.prefill_phase = "prefill"
        self._shared: Cache | None = None
        self._pool: list[Cache] = []  # one at most
        budget.on_shrink.append(self._pool.clear)
        self._rotations: Rotations = {}
        self._base: _Base | None = None
        model = decoder.architecture
        capturable = tuning.graphs and decoder.ops.name == "triton" and model.only_launches
        self._forward_graph = Graph(model.device, capturable)
        self._backward_graphs: dict[float, Graph] = defaultdict(partial(Graph, model.device, capturable))
        self._padded = PaddedPasses(decoder) if capturable else None
        if self._padded:
            budget.on_shrink.append(self._padded.release)

    @property
    def base_logits(self) -> Tensor:
        assert self._base is not None
        return self._base.logits

    @property
    def base_states(self) -> Tensor:
        assert self._base is not None
        return self._base.states

    def held_bytes(self, suffix_length: int) -> int:
        """What stays between passes: the shared cache, and the base's trace, logits and gradient."""
        model, length = self.decoder.architecture, self.job.length(suffix_length)
        traced = (length - len(self.job.prefix)) * model.trace_bytes * self.traces
        return (
            length * model.cache_bytes
            + traced
            + 4 * model.vocabulary * (len(self.job.target) + suffix_length)
        )

    def logits(self, base: Tensor) -> Tensor:
        """Makes `base` the shared suffix. Returns its logits [T, V] at the target's positions."""
        self.rebase(base, base.tolist())
        return self.base_logits

    def look_ahead(self, ids: list[int], keep: int) -> Tensor | None:
        """Logits [keep, V] at the end of `ids`, run from where they leave the base, if there is one."""
        if self._base is None:
            return None
        assert self._shared is not None
        prefix, rest = self._fixed_ids
        cached = (prefix + self._base.tokens + rest)[: len(ids) - keep]
        split = next((at for at, token in enumerate(cached) if token != ids[at]), len(cached))
        rows = len(ids) - split
        span = span_table(candidates=0, splits=split, begins=split, ends=len(ids), first_slots=0)
        plan = self.decoder.ops.pack_rows(self.on_device(np.array([ids])), torch.from_numpy(span), 0, rows)
        work = Pass(plan, np.arange(rows - keep, rows), self._shared, None, self._rotations)
        if len(ids) <= self._shared.slots:
            return self.decoder.logits(self._submit(work).states)
        # Joint and padded passes count on tables that are as long as the shared cache.
        work = replace(work, rotations=self.decoder.architecture.rotations(len(ids)))
        return self.decoder.logits(self.decoder.run(work).states)

    @cached_property
    def _fixed_ids(self) -> tuple[list[int], list[int]]:
        """The inputs before and after a suffix."""
        return self.job.prefix.tolist(), self.job.tail.tolist() + self.job.target.tolist()[:-1]

    def rebase(self, base: Tensor, tokens: list[int], *, traced: bool = False) -> None:
        self.traces |= traced
        known = self._base
        if known and known.tokens == tokens and (not traced or known.trace or known.gradients):
            return
        self._base = None  # the cache is nobody's until it is whole again
        sequence = torch.cat([self.job.prefix, self.job.bodies(base[None])[0]])
        with flop_phase(self.prefill_phase):
            self._make_room(sequence)
        scored, rows = len(self.job.target), len(sequence) - len(self.job.prefix)
        work = self._filling(sequence, len(self.job.prefix), np.arange(rows - scored, rows))
        if self.traces:
            work = replace(work, wanted=None, traced=True)
        output = self._submit(work)
        states = output.states[-scored:]
        self._base = _Base(tokens, work, states, self.decoder.logits(states), output.trace)

    def gradients(self, loss: Loss | None, damping: float = 1.0) -> Gradients:
        """Of the base, which was traced. The true gradient uses the trace up, so a damped one goes first."""
        base = self._base
        assert base is not None
        if base.gradients and base.gradients[0] is loss and damping == 1:
            return base.gradients[1]
        if base.trace is None:  # another gradient has used it
            self._base = None
            self.rebase(self.on_device(np.array(base.tokens)), base.tokens, traced=True)
            return self.gradients(loss, damping)
        with flop_phase("gradient"):
            to_states = through_head(self.decoder, base.states, base.logits, self.job.target, loss)
            to_states = F.pad(to_states, (0, 0, len(base.forward.plan) - len(to_states), 0))
            work = BackwardPass(base.forward, base.trace, to_states, damping)
            gradients = merging.backward(self.decoder, work, self._max_rows(), self._backward_alone)
        if damping == 1:
            base.gradients, base.trace = (loss, gradients), None
        return gradients

    def prepare(self, base: Tensor, suffixes: Tensor) -> Candidates:
        unchanged = (suffixes == base).long().cumprod(1).sum(1)
        both = torch.cat([base, unchanged]).cpu().numpy()  # one wait
        self.rebase(base, both[: len(base)].tolist())
        bodies = self.job.bodies(suffixes)
        splits = np.minimum(both[len(base) :], bodies.shape[1] - len(self.job.target))
        return Candidates(bodies, splits if self.tuning.share_suffix else np.zeros_like(splits))

    def pass_rows(self, rows: Ints) -> int:
        """Half of the budget goes to a pass. `rows` has the sizes of the items that cannot be cut."""
        wanted, row_bytes = min(self.tuning.pass_rows, int(rows.sum())), self.decoder.architecture.pass_bytes
        return self.budget.chunk(row_bytes, wanted, least=int(rows.max()), share=0.5)

    def logits_chunk(self, wanted: int) -> int:
        """For a loss that reads whole rows of logits, and may make a few copies of them."""
        return self.budget.chunk(12 * self.base_logits.numel(), wanted, share=0.5)

    def pool_blocks(self, candidates: Candidates) -> int:
        """The other half holds candidates between stages, each in a block as long as a body.

        For SmolLM2-135M in bf16 a row takes 24 KB, so 128 MB hold 135 bodies of 41 tokens.
        """
        model = self.decoder.architecture
        row_bytes = model.cache_bytes + model.width * model.dtype.itemsize
        return self.budget.chunk(row_bytes * candidates.bodies.shape[1], len(candidates.bodies), share=0.5)

    def pool(self, slots: int) -> Cache:
        """Kept from step to step, since touching fresh pages costs 1% of one. Not among many searches."""
        if lockstep.is_active():
            return Cache.empty(self.decoder.architecture, slots)
        if not self._pool or self._pool[0].slots < slots:
            self._pool.clear()
            self._pool.append(Cache.empty(self.decoder.architecture, slots))
        return self._pool[0]

    def run_whole(self, candidates: Candidates, members: Ints) -> Tensor:
        """Final states [len(members), T, d], in one pass that keeps nothing."""
        cohort = Cohort(members, range(len(self.job.target)))
        return self.run_pass(candidates, [cohort], starts(candidates.rows[members]), None)[0]

    def run_pass(
        self, candidates: Candidates, cohorts: list[Cohort], first_slots: Ints, own: Cache | None
    ) -> list[Tensor]:
        """Each cohort's final states [members, stage, d]. Earlier stages' keys and values are in `own`."""
        sizes = [len(cohort.members) for cohort in cohorts]
        members = np.concatenate([cohort.members for cohort in cohorts])
        done, stop = np.repeat([(stage.start, stage.stop) for _, stage in cohorts], sizes, 0).T
        first_scored = candidates.bodies.shape[1] - len(self.job.target)
        splits = candidates.splits[members]
        begins, ends = np.where(done > 0, first_scored + done, splits), first_scored + stop
        rows, scored = ends - begins, stop - done
        spans = span_table(
            candidates=members, splits=splits, begins=begins, ends=ends, first_slots=first_slots
        )
        wanted = np.arange(scored.sum()) + np.repeat(np.cumsum(rows - scored), scored)
        states = self.run_spans(candidates.bodies, spans, wanted, own).states
        parts = states.split([len(members) * len(stage) for members, stage in cohorts])
        return [part.view(size, -1, states.shape[1]) for part, size in zip(parts, sizes, strict=True)]

    def run_spans(
        self,
        bodies: Tensor,
        spans: Ints,
        wanted: Ints,
        own: Cache | None = None,
        screen: Screen | None = None,
    ) -> Output:
        """One pass. `spans` is a `span_table`."""
        assert self._shared is not None
        rows = int((spans[:, 3] - spans[:, 2]).sum())
        plan = self.decoder.ops.pack_rows(bodies, torch.from_numpy(spans), len(self.job.prefix), rows)
        return self._submit(Pass(plan, wanted, self._shared, own, self._rotations, screen))

    def on_device(self, indices: Ints) -> Tensor:
        return upload(torch.from_numpy(indices), self.decoder.architecture.device)

    def _max_rows(self) -> int:
        return min(self.tuning.pass_rows, self.budget.size // 2 // self.decoder.architecture.pass_bytes)

    def _submit(self, work: Pass) -> Output:
        return merging.forward(self.decoder, work, self._max_rows(), self._forward_alone)

    def _forward_alone(self, work: Pass) -> Output:
        if self._padded and work.own is None and len(work.plan) <= self.tuning.padded_rows:
            return self._padded.run(work)
        if not work.traced:
            return self.decoder.run(work)

        def run(lines: Tensor) -> Output:
            return self.decoder.run(replace(work, plan=replace(work.plan, lines=lines)))

        return self._forward_graph.run([work.shared], run, work.plan.lines)

    def _backward_alone(self, work: BackwardPass) -> Gradients:
        def run(lines: Tensor, to_states: Tensor) -> Gradients:
            forward = replace(work.forward, plan=replace(work.forward.plan, lines=lines))
            return run_backward(self.decoder, work._replace(forward=forward, to_states=to_states))

        # A replayed forward pass writes the same trace each time, so its backward pass can be replayed too.
        reads = [work.forward.shared, work.trace.trace]
        return self._backward_graphs[work.damping].run(reads, run, work.forward.plan.lines, work.to_states)

    def _make_room(self, sequence: Tensor) -> None:
        """Sizes the shared cache for `sequence`, with the prefix filled in."""
        old, prefix, model = self._shared, len(self.job.prefix), self.decoder.architecture
        if old and old.slots == len(sequence):
            return
        # Long-context rotations change with the sequence's length, and the prefix's keys with them.
        rotations = model.rotations(len(sequence))
        try:
            before, self._rotations = self._rotations, rotations
            self._shared = Cache.empty(model, len(sequence))
            if old and all(torch.equal(rotations[k].cos[:prefix], before[k].cos[:prefix]) for k in rotations):
                self._shared.copy_from(old, 0, prefix)
                return
            for begin in range(0, prefix, self.tuning.pass_rows):
                end = min(prefix, begin + self.tuning.pass_rows)
                self._submit(self._filling(sequence[:end], begin, np.arange(0)))
        except BaseException:
            self._shared = None
            raise

    def _filling(self, sequence: Tensor, begin: int, wanted: Ints) -> Pass:
        """The pass that runs sequence[begin:] into the shared cache."""
        assert self._shared is not None
        span = span_table(candidates=0, splits=begin, begins=begin, ends=len(sequence), first_slots=begin)
        plan = self.decoder.ops.pack_rows(sequence[None], torch.from_numpy(span), 0, len(sequence) - begin)
        return Pass(plan, wanted, self._shared, self._shared, self._rotations)
