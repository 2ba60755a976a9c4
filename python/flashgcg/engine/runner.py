"""Runs candidates on the packed decoder, each from the first token that differs from the base."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flashgcg.engine.decoder import Cache, Decoder
from flashgcg.engine.memory import MemoryBudget
from flashgcg.engine.schedule import Cohort, Ints, Tuning, starts
from flashgcg.engine.tokens import TokenLayout
from flashgcg.flops.counting import flop_phase
from flashgcg.ops.buffers import upload
from flashgcg.ops.operands import Rotation


@dataclass(frozen=True)
class Candidates:
    bodies: Tensor  # [n, length]: suffix + tail + target without its last token
    splits: Ints  # the offset from which each needs rows of its own

    @property
    def rows(self) -> Ints:
        return self.bodies.shape[1] - self.splits


class PackedRunner:
    """Keeps the keys and values of prefix + base, and runs candidates against them."""

    def __init__(self, decoder: Decoder, job: TokenLayout, budget: MemoryBudget, tuning: Tuning) -> None:
        self.decoder, self.job, self.budget, self.tuning = decoder, job, budget, tuning
        self._shared: Cache = []
        self._pool: Cache = []
        budget.on_shrink.append(self._pool.clear)
        self._rotations: dict[str | None, Rotation] = {}
        self._base: list[int] = []
        self.base_logits = torch.empty(0)

    def logits(self, base: Tensor) -> Tensor:
        """Makes `base` the shared suffix. Returns its logits [T, V] at the target's positions."""
        return self._rebase(base, base.tolist())

    def _rebase(self, base: Tensor, tokens: list[int]) -> Tensor:
        if tokens != self._base:
            self._base = []  # the cache is nobody's until it is whole again
            sequence = torch.cat([self.job.prefix, self.job.bodies(base[None])[0]])
            with flop_phase("prefill"):
                self._make_room(sequence)
            states = self._fill(sequence, len(self.job.prefix), len(self.job.target))
            self.base_logits, self._base = self.decoder.logits(states), tokens
        return self.base_logits

    def prepare(self, base: Tensor, suffixes: Tensor) -> Candidates:
        unchanged = (suffixes == base).long().cumprod(1).sum(1)
        tokens, shared = np.split(
            torch.cat([base, unchanged]).cpu().numpy(), [len(base)]
        )  # one wait for both
        self._rebase(base, tokens.tolist())
        bodies = self.job.bodies(suffixes)
        splits = np.minimum(shared, bodies.shape[1] - len(self.job.target))
        return Candidates(bodies, splits if self.tuning.share_suffix else np.zeros_like(splits))

    def pass_rows(self, candidates: Candidates) -> int:
        """Half of the budget goes to a pass: its float32 residual and every activation of one layer."""
        model = self.decoder.architecture
        activations = 3 * model.width + 2 * model.query_width + 4 * model.key_width + 3 * model.mlp_width
        row_bytes = 4 * model.width + activations * model.dtype.itemsize
        wanted = min(self.tuning.pass_rows, int(candidates.rows.sum()))
        return self.budget.chunk(row_bytes, wanted, least=int(candidates.rows.max()), share=0.5)

    def pool_blocks(self, candidates: Candidates) -> int:
        """The other half holds candidates between stages, each in a block as long as a body.

        For SmolLM2-135M in bf16 a row takes 24 KB, so 128 MB hold 135 bodies of 41 tokens.
        """
        model = self.decoder.architecture
        row_bytes = (2 * len(model.layers) * model.key_width + model.width) * model.dtype.itemsize
        return self.budget.chunk(row_bytes * candidates.bodies.shape[1], len(candidates.bodies), share=0.5)

    def pool(self, slots: int) -> Cache:
        """Kept from step to step, since touching fresh pages costs 1% of one."""
        if not self._pool or len(self._pool[0].keys) < slots:
            self._pool.clear()
            self._pool += self.decoder.new_cache(slots)
        return self._pool

    def run_whole(self, candidates: Candidates, members: Ints) -> Tensor:
        """Final states [len(members), T, d], in one pass that keeps nothing."""
        rows = candidates.rows[members]
        own = self.decoder.new_cache(int(rows.sum()), every_layer=False)
        return self.run_pass(candidates, [Cohort(members, range(len(self.job.target)))], starts(rows), own)[0]

    def run_pass(
        self, candidates: Candidates, cohorts: list[Cohort], first_slots: Ints, own: Cache
    ) -> list[Tensor]:
        """Each cohort's final states [members, stage, d]. Earlier stages' keys and values are in `own`."""
        sizes = [len(cohort.members) for cohort in cohorts]
        members = np.concatenate([cohort.members for cohort in cohorts])
        done, stop = np.repeat([(stage.start, stage.stop) for _, stage in cohorts], sizes, 0).T
        first_scored = candidates.bodies.shape[1] - len(self.job.target)
        splits = candidates.splits[members]
        begins, ends = np.where(done > 0, first_scored + done, splits), first_scored + stop
        rows, scored = ends - begins, stop - done
        spans = np.stack([members, splits, begins, ends, first_slots, starts(rows)], 1)
        wanted = np.arange(scored.sum()) + np.repeat(np.cumsum(rows - scored), scored)
        plan = self.decoder.ops.pack_rows(
            candidates.bodies, torch.from_numpy(spans), len(self.job.prefix), int(rows.sum())
        )
        states = self.decoder.run(plan, torch.from_numpy(wanted), self._shared, own, self._rotations)
        parts = states.split([len(members) * len(stage) for members, stage in cohorts])
        return [part.view(size, -1, states.shape[1]) for part, size in zip(parts, sizes, strict=True)]

    def on_device(self, indices: Ints) -> Tensor:
        return upload(torch.from_numpy(indices), self.decoder.architecture.device)

    def _make_room(self, sequence: Tensor) -> None:
        """Sizes the shared cache for `sequence`, with the prefix filled in."""
        old, prefix = self._shared, len(self.job.prefix)
        if old and len(old[0].keys) == len(sequence):
            return
        # Long-context rotations change with the sequence's length, and the prefix's keys with them.
        rotations = self.decoder.architecture.rotations(len(sequence))
        reusable = bool(old) and all(
            torch.equal(table.cos[:prefix], self._rotations[kind].cos[:prefix])
            for kind, table in rotations.items()
        )
        try:
            self._shared, self._rotations = self.decoder.new_cache(len(sequence)), rotations
            if reusable:
                for before, now in zip(old, self._shared, strict=True):
                    now.keys[:prefix], now.values[:prefix] = before.keys[:prefix], before.values[:prefix]
            else:
                for begin in range(0, prefix, self.tuning.pass_rows):
                    self._fill(sequence[: min(prefix, begin + self.tuning.pass_rows)], begin, 1)
        except BaseException:
            self._shared = []
            raise

    def _fill(self, sequence: Tensor, begin: int, wanted: int) -> Tensor:
        """Runs sequence[begin:] into the shared cache. Returns the last `wanted` final states."""
        rows = len(sequence) - begin
        span = torch.from_numpy(np.array([[0, begin, begin, len(sequence), begin, 0]]))
        plan = self.decoder.ops.pack_rows(sequence[None], span, 0, rows)
        last = torch.arange(rows - wanted, rows, device="cpu")
        return self.decoder.run(plan, last, self._shared, self._shared, self._rotations)
