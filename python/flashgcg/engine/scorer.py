"""The engine's public face."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from flashgcg.engine.batching.memory import MEGABYTE, MemoryBudget, default_budget
from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.scoring.generic import GenericPath
from flashgcg.engine.scoring.gradient import TokenGradient
from flashgcg.engine.scoring.screen import DEFAULT_WINDOW
from flashgcg.engine.selection import select_path
from flashgcg.engine.tokens import Loss, TokenLayout
from flashgcg.errors import InputError, SearchWarning
from flashgcg.flops.counting import flop_phase
from flashgcg.models.forward import Forward, context_length, require_causal_lm, require_fits
from flashgcg.models.modes import evaluating
from flashgcg.models.weights import WeightsStamp, modules_of
from flashgcg.scheduler import lockstep
from flashgcg.settings import BACKENDS, require_choice, require_integer, require_positive_or_none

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
        self._gradient = TokenGradient(forward, job)
        self._modules = modules_of(forward.model)
        self._warned, self._base_length = False, 0
        self.phase: str | None = None  # takes the place of every phase below, as for a draft model
        with evaluating(forward.model, forward.device, self._modules):
            generic = GenericPath(forward, job, self.budget)
            self.path = select_path(backend, forward, generic, job, self.budget, tuning)

    def prefill(self, base: Tensor, gradients: bool = True) -> None:
        """Fills now what the first step would, so that every step is billed alike."""
        self._run("prefill", lambda: self.path.prefill(base, gradients))

    def logits(self, base: Tensor) -> Tensor:
        self._base_length = self.job.length(len(base)) - 1
        return self._run("candidates", lambda: self.path.logits(base))

    def look_ahead(self, ids: list[int], keep: int) -> Tensor | None:
        """Logits [keep, V] at the end of any `ids`, reusing what they share with the latest base.

        None where the model's own pass would be as quick, or where decoding would rotate the keys otherwise.
        """
        forward, context = self.forward, context_length(self.forward.config)
        lengths = (len(ids) - keep + 1, len(ids), self._base_length)
        if len(set(map(forward.is_long, lengths))) > 1 or len(ids) > (context or math.inf):
            return None
        return self._run("generation", lambda: self.path.look_ahead(ids, keep))

    def gradient(self, base: Tensor, loss: Loss | None = None) -> Tensor:
        return self._run(
            "gradient", lambda: self._gradient(self.path.input_gradient(base, loss), self.path.ops)
        )

    def damped_gradient(self, base: Tensor, loss: Loss | None, damping: float) -> Tensor:
        """[S, V]: a better guide to whole tokens than the gradient, whose paths through many blocks hold only
        for tiny steps. Each block on a path multiplies it by `damping`.
        """
        path, gradient = self.path, self._gradient
        return self._run(
            "gradient", lambda: gradient.directions(path.input_gradient(base, loss, damping), path.ops)
        )

    def ranked_gradient(
        self, base: Tensor, banned: Tensor | None, k: int, loss: Loss | None = None
    ) -> tuple[Tensor, Tensor]:
        """The gradient, and each position's k lowest tokens [S, k] outside `banned` [V]. A GPU fuses them."""
        path = self.path
        return self._run(
            "gradient", lambda: self._gradient.ranked(path.input_gradient(base, loss), path.ops, banned, k)
        )

    def has_screen(self, *, quiet: bool = False) -> bool:
        """Unless `quiet`, says so once if it has none."""
        if not self.path.has_screen and not (quiet or self._warned):
            self._warned = True
            lacking = "generic path has" if self.path.name == "generic" else "recurrent layers have"
            message = f"This model's {lacking} no screen, so every candidate is scored in full."
            warnings.warn(message, SearchWarning, stacklevel=3)
        return self.path.has_screen

    def screen(self, base: Tensor, candidates: Tensor, window: int, loss: Loss | None = None) -> Tensor:
        """[n, 2], on the host: estimates from `window` rows at each change, and their squared terms."""
        return self._run("candidates", lambda: self.path.screen(base, candidates, window, loss))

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
        lockstep.check_cancelled()
        with (
            evaluating(self.forward.model, self.forward.device, self._modules),
            flop_phase(self.phase or phase),
        ):
            return self.budget.run(work)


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
        self._settings, self._lock = (backend, memory_mb), threading.RLock()
        self._engine, self._stamp = Engine(self._forward, job, backend, memory_mb), WeightsStamp(model)

    @property
    def backend(self) -> str:
        """The path that runs: "triton", "native", "reference" or "generic"."""
        return self._engine.path.name

    def losses(self, base: Tensor, candidates: Tensor) -> Tensor:
        """Float32 [B] for candidates [B, S]. The more each starts like base [S], the less work it takes."""
        with self._current_engine() as engine:
            return self._for_distinct(base, candidates, engine.losses)

    def screen(self, base: Tensor, candidates: Tensor, *, window: int = DEFAULT_WINDOW) -> Tensor:
        """Float32 [B]: an estimate of each of `losses`, good for ranking, at a small part of the work.

        A candidate runs only `window` rows from each token in which it differs from base. The estimate is
        exact where those reach the end. On the generic path, and with recurrent layers, it is the loss
        itself, with a `SearchWarning`.
        """
        require_integer("window", window, 1, 10**9)
        with self._current_engine() as engine:
            engine.has_screen()
            return self._for_distinct(base, candidates, lambda b, c: engine.screen(b, c, int(window))[:, 0])

    def best(self, base: Tensor, candidates: Tensor) -> tuple[int, float]:
        """The index and loss of the lowest of `losses`, found with less work. NaN never wins."""
        with self._current_engine() as engine:
            base, candidates = self._batch(base, candidates)
            if not len(candidates):
                raise InputError("There are no candidates to choose from. Give at least one.")
            firsts, _ = engine.distinct(candidates)
            index, loss = engine.best(base, candidates[firsts])
            return int(firsts[index]), loss

    def gradient(self, base: Tensor) -> Tensor:
        """Float32 [S, V]: the gradient of base's loss to its one-hot encoding."""
        with self._current_engine() as engine:
            return engine.gradient(self._base(base))

    @contextmanager
    def _current_engine(self) -> Iterator[Engine]:
        with self._lock:
            if not self._stamp.is_current():
                forward, old = Forward(self._forward.model), self._engine.job
                with torch.inference_mode(False):
                    job = TokenLayout(*(ids.to(forward.device) for ids in (old.prefix, old.tail, old.target)))
                self._forward, self._engine = forward, Engine(forward, job, *self._settings)
                self._stamp = WeightsStamp(forward.model)
            yield self._engine

    def _for_distinct(
        self, base: Tensor, candidates: Tensor, score: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        base, candidates = self._batch(base, candidates)
        if not len(candidates):
            return torch.zeros(0, dtype=torch.float32, device=base.device)
        firsts, places = self._engine.distinct(candidates)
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
