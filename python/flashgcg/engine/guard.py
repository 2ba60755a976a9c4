"""Watches a path after its self-check, for faults that only a full-size launch brings out."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from flashgcg.engine.checks import losses_mismatch
from flashgcg.engine.memory import is_out_of_memory
from flashgcg.engine.tokens import Loss, TokenLayout, cross_entropy
from flashgcg.errors import BackendError
from flashgcg.ops.reference import ReferenceOps

T = TypeVar("T")


class ScoringBackend(Protocol):
    name: str
    ops: ReferenceOps

    def logits(self, base: Tensor, /) -> Tensor: ...
    def losses(self, base: Tensor, candidates: Tensor, loss: Loss | None = None, /) -> Tensor: ...
    def estimates(self, base: Tensor, candidates: Tensor, /) -> Tensor: ...
    def best(self, base: Tensor, candidates: Tensor, /) -> tuple[int, float]: ...


class GuardedPath:
    """Holds one loss of every call against that suffix run alone, the size that the self-check covers.

    After a mismatch or an error, `fall_back` gives the path that repeats the call and serves from then on.
    """

    def __init__(
        self,
        path: ScoringBackend,
        job: TokenLayout,
        dtype: torch.dtype,
        fall_back: Callable[[Exception], ScoringBackend],
    ) -> None:
        self.name, self.ops = path.name, path.ops
        self._path, self._job, self._dtype, self._fall_back = path, job, dtype, fall_back
        self._replaced = False

    def logits(self, base: Tensor) -> Tensor:
        def call() -> Tensor:
            return self._path.logits(base)

        return self._either(call, call)

    def losses(self, base: Tensor, candidates: Tensor, loss: Loss | None = None) -> Tensor:
        def watched() -> Tensor:
            # The base rides last, where the offsets are largest. Its own pass has run already.
            logits = self._path.logits(base)
            losses = self._path.losses(base, torch.cat([candidates, base[None]]), loss)
            self._require_loss(losses[-1], logits, loss)
            return losses[:-1]

        return self._either(watched, lambda: self._path.losses(base, candidates, loss))

    def estimates(self, base: Tensor, candidates: Tensor) -> Tensor:
        def watched() -> Tensor:
            alone = self._path.estimates(base, base[None])[0]
            estimates = self._path.estimates(base, torch.cat([candidates, base[None]]))
            self._require_same(estimates[-1], alone, self._path.logits(base))
            return estimates[:-1]

        return self._either(watched, lambda: self._path.estimates(base, candidates))

    def best(self, base: Tensor, candidates: Tensor) -> tuple[int, float]:
        def watched() -> tuple[int, float]:
            index, loss = self._path.best(base, candidates)
            logits = self._path.logits(candidates[index])  # kept, and a search needs it next
            self._require_loss(logits.new_full((), loss), logits)
            return index, loss

        return self._either(watched, lambda: self._path.best(base, candidates))

    def _require_loss(self, found: Tensor, logits: Tensor, loss: Loss | None = None) -> None:
        alone = (loss or cross_entropy)(logits[None].clone(), self._job.target)[0]
        self._require_same(found, alone, logits)

    def _require_same(self, found: Tensor, alone: Tensor, logits: Tensor) -> None:
        if losses_mismatch(found, alone, logits, self._dtype):
            raise BackendError("a suffix got another loss among many candidates than alone")

    def _either(self, watched: Callable[[], T], plain: Callable[[], T]) -> T:
        if not self._replaced:
            try:
                return watched()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._path = self._fall_back(error)
            self.name, self.ops, self._replaced = self._path.name, self._path.ops, True
        return plain()
