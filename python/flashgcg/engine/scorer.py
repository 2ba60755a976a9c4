"""The engine's public face."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from flashgcg.engine.forward import Forward, context_length, evaluating, require_causal_lm, require_fits
from flashgcg.engine.generic import GenericPath
from flashgcg.engine.gradient import TokenGradient
from flashgcg.engine.memory import MEGABYTE, MemoryBudget, default_budget
from flashgcg.engine.schedule import Tuning
from flashgcg.engine.selection import select_path
from flashgcg.engine.tokens import Loss, TokenLayout
from flashgcg.errors import InputError
from flashgcg.flops.counting import flop_phase
from flashgcg.settings import BACKENDS, require_choice, require_positive_or_none

T = TypeVar("T")


def overflow_error(what: str, dtype: torch.dtype) -> InputError:
    remedy = "Load the model in bfloat16 or float32" if dtype == torch.float16 else "Check its weights"
    return InputError(f"{what} is NaN or infinite with the model in {dtype}. {remedy}.")


class Engine:
    """Scoring on ids that are known to be good. The search uses it directly."""

    def __init__(
        self,
        forward: Forward,
        job: TokenLayout,
        backend: str,
        memory_mb: float | None,
        tuning: Tuning | None = None,
    ) -> None:
        self.forward, self.job = forward, job
        size = int(memory_mb * MEGABYTE) if memory_mb else default_budget(forward.model, forward.device)
        self.budget = MemoryBudget(size, forward.device)
        generic = GenericPath(forward, job, self.budget)
        self._gradient = TokenGradient(forward, generic, job)
        tuning = tuning or Tuning.for_device(forward.device.type)
        self._generic = generic
        self.phase: str | None = None  # takes the place of every phase below, as for a draft model
        with evaluating(forward.model, forward.device), flop_phase("self-check"):
            self.path = select_path(backend, forward, generic, job, self.budget, tuning)

    def prefill(self, base: Tensor) -> None:
        """Fills now the caches that the first gradient would, so that every step is billed alike."""
        self._run("prefill", lambda: self._generic.cache_for(self.job.bodies(base[None])))

    def logits(self, base: Tensor) -> Tensor:
        return self._run("candidates", lambda: self.path.logits(base))

    def gradient(self, base: Tensor, loss: Loss | None = None) -> Tensor:
        return self._run("gradient", lambda: self._gradient(base, self.path.ops, loss))

    def ranked_gradient(
        self, base: Tensor, banned: Tensor | None, k: int, loss: Loss | None = None
    ) -> tuple[Tensor, Tensor]:
        """The gradient, and each position's k lowest tokens [S, k] outside `banned` [V]. A GPU fuses them."""
        return self._run("gradient", lambda: self._gradient.ranked(base, self.path.ops, banned, k, loss))

    def distinct(self, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """The indices of the first of each distinct row, and each row's place among those."""
        firsts = self.path.ops.first_occurrences(candidates)
        is_first = firsts == torch.arange(len(firsts), device=firsts.device)
        return is_first.nonzero()[:, 0], (is_first.cumsum(0) - 1)[firsts]

    def losses(self, base: Tensor, candidates: Tensor, loss: Loss | None = None) -> Tensor:
        return self._run("candidates", lambda: self.path.losses(base, candidates, loss))

    def estimates(self, base: Tensor, candidates: Tensor) -> Tensor:
        """Lower bounds on the cross-entropy, tight for candidates that predict much as `base` does."""
        return self._run("candidates", lambda: self.path.estimates(base, candidates))

    def best(self, base: Tensor, candidates: Tensor) -> tuple[int, float]:
        index, loss = self._run("candidates", lambda: self.path.best(base, candidates))
        if not math.isfinite(loss):
            raise overflow_error("Every candidate's loss", self.forward.dtype)
        return index, loss

    def _run(self, phase: str, work: Callable[[], T]) -> T:
        with evaluating(self.forward.model, self.forward.device), flop_phase(self.phase or phase):
            return self.budget.run(work)


class Scorer:
    """The mean cross-entropy of a target after prefix + suffix + tail, for many suffixes.

    The ids are 1-D; prefix and tail may be empty. The model's weights are borrowed and the prefix is
    cached, so make a new Scorer after changing or moving the model. Use one Scorer from one thread.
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
        require_causal_lm(model)
        self._forward = Forward(model)
        job = TokenLayout(
            self._ids("prefix_ids", prefix_ids, 1),
            self._ids("tail_ids", tail_ids, 1),
            self._ids("target_ids", target_ids, 1),
        )
        if not len(job.target):
            raise InputError("The target is empty. Give at least one token id in target_ids.")
        require_fits(job.length(1), context_length(self._forward.config))
        self._engine = Engine(self._forward, job, backend, memory_mb)

    @property
    def backend(self) -> str:
        """The path that runs: "triton", "native", "reference" or "generic"."""
        return self._engine.path.name

    def losses(self, base: Tensor, candidates: Tensor) -> Tensor:
        """Float32 [B] for candidates [B, S]. The more each starts like base [S], the less work it takes."""
        base, candidates = self._batch(base, candidates)
        if not len(candidates):
            return torch.zeros(0, dtype=torch.float32, device=base.device)
        firsts, places = self._engine.distinct(candidates)
        return self._engine.losses(base, candidates[firsts])[places]

    def best(self, base: Tensor, candidates: Tensor) -> tuple[int, float]:
        """The index and loss of the lowest of `losses`, found with less work. NaN never wins."""
        base, candidates = self._batch(base, candidates)
        if not len(candidates):
            raise InputError("There are no candidates to choose from. Give at least one.")
        firsts, _ = self._engine.distinct(candidates)
        index, loss = self._engine.best(base, candidates[firsts])
        return int(firsts[index]), loss

    def gradient(self, base: Tensor) -> Tensor:
        """Float32 [S, V]: the gradient of base's loss to its one-hot encoding."""
        return self._engine.gradient(self._base(base))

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
            tensor = tensor.to(self._forward.device, torch.int64).clone(memory_format=torch.contiguous_format)
        size = self._forward.embedding.weight.shape[0]
        if ((tensor < 0) | (tensor >= size)).any():
            raise InputError(f"{name} has ids outside 0 to {size - 1:,}. Use this model's own tokenizer.")
        return tensor

    def _base(self, base: Tensor) -> Tensor:
        base = self._ids("base", base, 1)
        if not len(base):
            raise InputError("base is empty. A suffix needs at least one token.")
        require_fits(self._engine.job.length(len(base)), context_length(self._forward.config))
        return base

    def _batch(self, base: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        base, candidates = self._base(base), self._ids("candidates", candidates, 2)
        if candidates.shape[1] != len(base):
            raise InputError(
                f"The candidates have {candidates.shape[1]} tokens and base has {len(base)}. "
                "Give them the same length."
            )
        return base, candidates
