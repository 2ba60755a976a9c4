"""Watches the GPU's kernels after their self-check, for faults that only a full-size launch brings out."""

import torch
from torch import Tensor

from flashgcg.engine.features import SELF_CHECK
from flashgcg.engine.scoring.generic import GenericPath
from flashgcg.engine.scoring.packed import PackedPath
from flashgcg.engine.tokens import Loss, cross_entropy
from flashgcg.engine.tolerances import batch_rounding, measured_rounding
from flashgcg.errors import BackendError
from flashgcg.flops.counting import flop_phase


class Guard:
    """Holds one loss of every call against that suffix run alone, the size that the self-check covers."""

    def __init__(self, path: PackedPath, generic: GenericPath) -> None:
        self._path, self._generic = path, generic
        self._target, self._dtype = path.runner.layout.target, path.runner.decoder.architecture.dtype
        self._measured_rounding = 0.0

    def losses(self, base: Tensor, candidates: Tensor, loss: Loss | None, bounded: bool) -> Tensor:
        # The base rides last, where the offsets are largest. Its own pass has run already.
        losses = self._path.losses(base, torch.cat([candidates, base[None]]), loss, bounded)
        self._require_loss(losses[-1], base, loss)
        return losses[:-1]

    def best(self, base: Tensor, candidates: Tensor) -> tuple[int, float]:
        index, loss = self._path.best(base, candidates)
        self._require_loss(loss, candidates[index], None)  # its logits are kept, and a search needs them next
        return index, loss

    def _require_loss(self, found: Tensor | float, suffix: Tensor, loss: Loss | None) -> None:
        logits = self._path.logits(suffix)
        alone = (loss or cross_entropy)(logits[None].clone(), self._target)[0]
        difference = (found - alone).abs().where(alone.isfinite(), 0.0)
        difference, allowed = torch.stack([difference, batch_rounding(logits, self._dtype)]).tolist()
        if difference <= max(allowed, self._measured_rounding):
            return
        # Some models round far worse than others. The model's own pass shows how badly this one does.
        with flop_phase(SELF_CHECK):
            own = self._generic.uncached_logits(suffix)
        measured = measured_rounding(logits, own, self._target, loss, self._dtype)
        self._measured_rounding = max(self._measured_rounding, measured)
        if not difference <= self._measured_rounding:
            raise BackendError("a suffix got another loss among many candidates than alone")
