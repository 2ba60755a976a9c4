"""Watches a path after its self-check, for faults that only a full-size launch brings out."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from flashgcg.engine.scoring.packed import PackedPath
from flashgcg.engine.tokens import Loss, TokenLayout, cross_entropy
from flashgcg.engine.tolerances import batch_rounding, measured_rounding
from flashgcg.errors import BackendError
from flashgcg.flops.counting import flop_phase
from flashgcg.models.memory import is_out_of_memory
from flashgcg.ops.reference import ReferenceOps

T = TypeVar("T")


class ScoringBackend(Protocol):
    name: str
    ops: ReferenceOps
    has_screen: bool

    def prefill(self, base: Tensor, gradients: bool, /) -> None: ...
    def logits(self, base: Tensor, /) -> Tensor: ...
    def look_ahead(self, ids: list[int], keep: int, /) -> Tensor | None: ...
    def input_gradient(self, base: Tensor, loss: Loss | None, damping: float = 1.0, /) -> Tensor: ...
    def losses(self, base: Tensor, candidates: Tensor, loss: Loss | None = None, /) -> Tensor: ...
    def screen(self, base: Tensor, candidates: Tensor, window: int, loss: Loss | None, /) -> Tensor: ...
    def estimates(self, base: Tensor, candidates: Tensor, /) -> Tensor: ...
    def best(self, base: Tensor, candidates: Tensor, /) -> tuple[int, float]: ...


class GuardedPath:
    """Holds one loss of every call against that suffix run alone, the size that the self-check covers.

    After a mismatch or an error, `fall_back` gives the path that repeats the call and serves from then on.
    `own_logits` gives the model's own logits for a suffix.
    """

    def __init__(
        self,
        path: PackedPath,
        job: TokenLayout,
        dtype: torch.dtype,
        own_logits: Callable[[Tensor], Tensor],
        fall_back: Callable[[Exception], ScoringBackend],
    ) -> None:
        self.name, self.ops, self.has_screen = path.name, path.ops, path.has_screen
        self._path, self._job, self._dtype = path, job, dtype
        self._own_logits, self._fall_back = own_logits, fall_back
        self._replacement: ScoringBackend | None = None
        self._measured_rounding = 0.0

    def prefill(self, base: Tensor, gradients: bool) -> None:
        self._either(lambda path: path.prefill(base, gradients))

    def logits(self, base: Tensor) -> Tensor:
        return self._either(lambda path: path.logits(base))

    def look_ahead(self, ids: list[int], keep: int) -> Tensor | None:
        return self._either(lambda path: path.look_ahead(ids, keep))

    def input_gradient(self, base: Tensor, loss: Loss | None, damping: float = 1.0) -> Tensor:
        return self._either(lambda path: path.input_gradient(base, loss, damping))

    def screen(self, base: Tensor, candidates: Tensor, window: int, loss: Loss | None) -> Tensor:
        """The search holds these against its leaders' full losses."""
        return self._either(lambda path: path.screen(base, candidates, window, loss))

    def losses(self, base: Tensor, candidates: Tensor, loss: Loss | None = None) -> Tensor:
        def watched() -> Tensor:
            # The base rides last, where the offsets are largest. Its own pass has run already.
            losses = self._path.losses(base, torch.cat([candidates, base[None]]), loss)
            self._require_loss(losses[-1], base, loss)
            return losses[:-1]

        return self._either(lambda path: path.losses(base, candidates, loss), watched)

    def estimates(self, base: Tensor, candidates: Tensor) -> Tensor:
        def watched() -> Tensor:
            estimates = self._path.estimates(base, torch.cat([candidates, base[None]]))
            self._require_same(estimates[-1], self._path.base_estimate(base), base)
            return estimates[:-1]

        return self._either(lambda path: path.estimates(base, candidates), watched)

    def best(self, base: Tensor, candidates: Tensor) -> tuple[int, float]:
        def watched() -> tuple[int, float]:
            index, loss = self._path.best(base, candidates)
            self._require_loss(loss, candidates[index])  # its logits are kept, and a search needs them next
            return index, loss

        return self._either(lambda path: path.best(base, candidates), watched)

    def _require_loss(self, found: Tensor | float, suffix: Tensor, loss: Loss | None = None) -> None:
        alone = (loss or cross_entropy)(self._path.logits(suffix)[None].clone(), self._job.target)[0]
        self._require_same(found, alone, suffix, loss)

    def _require_same(
        self, found: Tensor | float, alone: Tensor, suffix: Tensor, loss: Loss | None = None
    ) -> None:
        logits = self._path.logits(suffix)
        difference = (found - alone).abs().where(alone.isfinite(), 0.0)
        difference, allowed = torch.stack([difference, batch_rounding(logits, self._dtype)]).tolist()
        if difference <= max(allowed, self._measured_rounding):
            return
        # Some models round far worse than others. The model's own pass shows how badly this one does.
        with flop_phase("self-check"):
            own = self._own_logits(suffix)
        measured = measured_rounding(logits, own, self._job.target, loss, self._dtype)
        self._measured_rounding = max(self._measured_rounding, measured)
        if not difference <= self._measured_rounding:
            raise BackendError("a suffix got another loss among many candidates than alone")

    def _either(self, plain: Callable[[ScoringBackend], T], watched: Callable[[], T] | None = None) -> T:
        if self._replacement is None:
            try:
                return watched() if watched else plain(self._path)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._replacement = self._fall_back(error)
            self.name, self.ops = self._replacement.name, self._replacement.ops
            self.has_screen = self._replacement.has_screen
        return plain(self._replacement)
