"""Scoring on the packed decoder."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from flashgcg.engine.architecture.borrowed import BorrowedModel
from flashgcg.engine.batching.memory import Allowance
from flashgcg.engine.batching.requests import PassLauncher
from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.features import BOUNDS, CUDA_EXTENSION, SCREEN, Features, kernels_of
from flashgcg.engine.indices import batches
from flashgcg.engine.scoring.race import Race
from flashgcg.engine.scoring.runner import PackedRunner
from flashgcg.engine.scoring.screen import as_exact, screen
from flashgcg.engine.tokens import Loss, TokenLayout, lowest
from flashgcg.flops.counting import self_reported, watched


class PackedPath:
    def __init__(self, runner: PackedRunner, features: Features) -> None:
        self.runner, self.ops, self.name = runner, runner.decoder.ops, runner.decoder.ops.name
        self.has_screen = features.has(SCREEN)
        self._has_bounds = runner.tuning.bound_head and features.has(BOUNDS)

    def held_bytes(self, suffix_length: int, gradients: bool) -> int:
        return self.runner.held_bytes(suffix_length, gradients)

    def prefill(self, base: Tensor, gradients: bool) -> None:
        self.runner.traces |= gradients

    def logits(self, base: Tensor) -> Tensor:
        with self_reported(self.ops.reports_launches):
            return self.runner.logits(base)

    def look_ahead(self, ids: list[int], keep: int) -> Tensor | None:
        with self_reported(self.ops.reports_launches):
            return self.runner.look_ahead(ids, keep)

    def input_gradient(self, base: Tensor, loss: Loss | None, damping: float = 1.0) -> Tensor:
        """The gradient [S, d] to the outputs of the embedding modules, side by side."""
        with self_reported(self.ops.reports_launches):
            self.runner.rebase(base, base.tolist(), traced=True)
            return self.runner.gradients(loss, damping).to_embeddings[: len(base)]

    def losses(self, base: Tensor, suffixes: Tensor, loss: Loss | None = None) -> Tensor:
        decoder, target, losses = self.runner.decoder, self.runner.layout.target, []
        with self_reported(self.ops.reports_launches):
            for states in self._states(base, suffixes):
                if loss is None:
                    losses.append(decoder.losses(states, target).mean(1))
                    continue
                for chunk in states.split(self.runner.logits_chunk(len(suffixes))):
                    logits = decoder.logits(chunk.flatten(0, 1)).view(*chunk.shape[:2], -1)
                    with watched():
                        losses.append(loss(logits, target))
            return torch.cat(losses)

    def screen(self, base: Tensor, suffixes: Tensor, window: int, loss: Loss | None) -> Tensor:
        if not self.has_screen:
            return as_exact(self.losses(base, suffixes, loss))
        with self_reported(self.ops.reports_launches):
            return screen(self.runner, base, suffixes, window, loss)

    def best(self, base: Tensor, suffixes: Tensor) -> tuple[int, float]:
        runner = self.runner
        if not self._has_bounds:
            return lowest(self.losses(base, suffixes))
        with self_reported(self.ops.reports_launches):
            return Race(runner, runner.prepare(base, suffixes), runner.base_logits).run()

    def _states(self, base: Tensor, suffixes: Tensor) -> Iterator[Tensor]:
        runner = self.runner
        candidates, everyone = runner.prepare(base, suffixes), np.arange(len(suffixes))
        for batch in batches(candidates.rows, runner.pass_rows(candidates.rows)):
            yield runner.run_whole(candidates, everyone[batch])


def packed_path(
    model: BorrowedModel,
    features: Features,
    layout: TokenLayout,
    backend: str,
    allowance: Allowance,
    tuning: Tuning | None,
) -> PackedPath:
    """On a back end whose kernels have passed their check."""
    kernels = CUDA_EXTENSION if backend == "triton" and features.has(CUDA_EXTENSION) else kernels_of(backend)
    decoder = Decoder(model.architecture, features.verdict(kernels).found)
    tuning = tuning or Tuning.for_model(model.architecture)
    return PackedPath(
        PackedRunner(PassLauncher(decoder, features, allowance, tuning), layout, tuning), features
    )
