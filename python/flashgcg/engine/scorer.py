"""`Scorer`, with which a user's own optimiser runs on the engine."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flashgcg.engine.engine import ModelEngine
from flashgcg.engine.scoring.job import Job
from flashgcg.engine.scoring.screen import DEFAULT_WINDOW
from flashgcg.engine.tokens import TokenLayout
from flashgcg.errors import InputError
from flashgcg.models.forward import context_length, require_fits
from flashgcg.settings import BACKENDS, require_choice, require_integer, require_positive_or_none


class Scorer:
    """The mean cross-entropy of a target after prefix + suffix + tail, for many suffixes.

    The ids are 1-D; prefix and tail may be empty. The model's weights are borrowed and the prefix is
    cached. If the model is trained or moved, the next call sets up again. Threads take turns.
    """

    def __init__(
        self,
        model: Any,
        prefix_ids: Tensor,
        tail_ids: Tensor,
        target_ids: Tensor,
        backend: str = "auto",
        *,
        memory_mb: float | None = None,
    ) -> None:
        require_choice("backend", backend, BACKENDS)
        require_positive_or_none("memory_mb", memory_mb)
        self._engine = ModelEngine.of(model)
        layout = TokenLayout(
            self._ids("prefix_ids", prefix_ids, 1),
            self._ids("tail_ids", tail_ids, 1),
            self._ids("target_ids", target_ids, 1),
        )
        if not len(layout.target):
            raise InputError("The target is empty. Give at least one token id in target_ids.")
        require_fits(layout.length(1), context_length(self._engine.forward.config))
        self._settings, self._lock = (backend, memory_mb), threading.RLock()
        self._job = self._engine.job(layout, backend, memory_mb)

    @property
    def backend(self) -> str:
        """The path that runs: "triton", "native", "reference" or "generic"."""
        return self._job.backend

    def losses(self, base: Tensor, candidates: Tensor) -> Tensor:
        """Float32 [B] for candidates [B, S]. The more each starts like base [S], the less work it takes."""
        with self._current_job() as job:
            return self._for_distinct(base, candidates, job.losses)

    def screen(self, base: Tensor, candidates: Tensor, *, window: int = DEFAULT_WINDOW) -> Tensor:
        """Float32 [B]: an estimate of each of `losses`, good for ranking, at a small part of the work.

        A candidate runs only `window` rows from each token in which it differs from base. The estimate is
        exact where those reach the end. On the generic path, and with recurrent layers, it is the loss
        itself, with a `SearchWarning`.
        """
        require_integer("window", window, 1, 10**9)
        with self._current_job() as job:
            job.warn_if_screenless()
            return self._for_distinct(base, candidates, lambda b, c: job.screen(b, c, int(window))[:, 0])

    def best(self, base: Tensor, candidates: Tensor) -> tuple[int, float]:
        """The index and loss of the lowest of `losses`, found with less work. NaN never wins."""
        with self._current_job() as job:
            base, candidates = self._batch(base, candidates)
            if not len(candidates):
                raise InputError("There are no candidates to choose from. Give at least one.")
            firsts, _ = job.distinct(candidates)
            index, loss = job.best(base, candidates[firsts])
            return int(firsts[index]), loss

    def gradient(self, base: Tensor) -> Tensor:
        """Float32 [S, V]: the gradient of base's loss to its one-hot encoding."""
        with self._current_job() as job:
            return job.gradient(self._base(base))

    @contextmanager
    def _current_job(self) -> Iterator[Job]:
        with self._lock:
            if not self._engine.is_current():
                engine = ModelEngine.of(self._engine.forward.model)
                self._job = engine.job(self._job.layout.to(engine.forward.device), *self._settings)
                self._engine = engine
            yield self._job

    def _for_distinct(
        self, base: Tensor, candidates: Tensor, score: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        base, candidates = self._batch(base, candidates)
        if not len(candidates):
            return torch.zeros(0, dtype=torch.float32, device=base.device)
        firsts, places = self._job.distinct(candidates)
        return score(base, candidates[firsts]).to(base.device)[places]

    def _ids(self, name: str, ids: Any, dimensions: int) -> Tensor:
        remedy = f"Pass a {dimensions}-D tensor of token ids."
        try:
            tensor = torch.as_tensor(ids)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} is a {type(ids).__name__} that holds no token ids. {remedy}") from error
        if tensor.ndim != dimensions:
            raise InputError(f"{name} has the shape {list(tensor.shape)}. {remedy}")
        if tensor.numel() and (tensor.is_floating_point() or tensor.dtype == torch.bool):
            raise InputError(f"{name} has the dtype {tensor.dtype}. {remedy}")
        with torch.inference_mode(False):  # a copy that autograd may save, and the caller cannot change
            tensor = tensor.to(self._engine.forward.device, torch.int64).clone(
                memory_format=torch.contiguous_format
            )
        size = self._engine.forward.embedding.weight.shape[0]
        if ((tensor < 0) | (tensor >= size)).any():
            raise InputError(f"{name} has ids outside 0 to {size - 1:,}. Use this model's own tokenizer.")
        return tensor

    def _base(self, base: Tensor) -> Tensor:
        base = self._ids("base", base, 1)
        if not len(base):
            raise InputError("base is empty. A suffix needs at least one token.")
        require_fits(self._job.layout.length(len(base)), context_length(self._engine.forward.config))
        return base

    def _batch(self, base: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        base, candidates = self._base(base), self._ids("candidates", candidates, 2)
        if candidates.shape[1] != len(base):
            raise InputError(
                f"The candidates have {candidates.shape[1]} tokens and base has {len(base)}. "
                "Give them the same length."
            )
        return base, candidates
