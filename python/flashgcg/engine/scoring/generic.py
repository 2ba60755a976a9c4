"""Scoring through the model's own forward pass: right for any causal language model."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flashgcg.engine.batching.memory import MemoryBudget
from flashgcg.engine.decoder.projections import NO_GRADIENT
from flashgcg.engine.scoring.gradient import embeddings_of
from flashgcg.engine.scoring.screen import as_exact
from flashgcg.engine.tokens import Loss, TokenLayout, cross_entropy
from flashgcg.engine.tolerances import logits_mismatch, probe_suffixes, tolerance
from flashgcg.errors import InputError
from flashgcg.flops.counting import flop_phase
from flashgcg.models.forward import Forward
from flashgcg.models.memory import is_out_of_memory
from flashgcg.models.prefix import Prefix
from flashgcg.ops.reference import ReferenceOps

T = TypeVar("T")

_FAR_CLOSER = 4


def _attempt(work: Callable[[], T]) -> T | None:
    try:
        return work()
    except Exception as error:  # remote and older model code fails at caches in many ways
        if is_out_of_memory(error) or isinstance(error, InputError):
            raise
        return None


def lowest(losses: Tensor | NDArray[Any]) -> tuple[int, float]:
    """The first lowest finite loss; infinity if there is none."""
    finite = np.nan_to_num(torch.as_tensor(losses).cpu().numpy(), nan=np.inf, posinf=np.inf, neginf=np.inf)
    index = int(finite.argmin())
    return index, float(finite[index])


class GenericPath:
    name = "generic"
    has_screen = False

    def __init__(self, forward: Forward, job: TokenLayout, budget: MemoryBudget) -> None:
        self.ops = ReferenceOps()
        self._forward, self._job, self._budget = forward, job, budget
        self._embeddings = embeddings_of(forward)

    @cached_property
    def _prefix(self) -> Prefix | None:
        """None unless the model gives the same logits with the cache as without."""
        forward, job = self._forward, self._job
        if not len(job.prefix) or not forward.cache_holds(len(job.prefix)):
            return None
        with flop_phase("prefill"):
            cache = _attempt(lambda: forward.resume(job.prefix[None], 1, len(job.prefix), None)[1])
        if cache is None:
            return None
        whole = Prefix(forward, cache, len(job.prefix))
        with flop_phase("self-check"):
            bodies = job.bodies(probe_suffixes(forward, job)[:2])
            # A state that was dropped shows most in the first rows, and may be forgotten by the target.
            keep = bodies.shape[1] if whole.has_states else len(job.target)
            expected = forward.logits(torch.cat([job.prefix.expand(2, -1), bodies], 1), keep)
            errors = {}
            for stepwise in (False, True) if whole.has_states else (False,):
                found = _attempt(partial(replace(whole, stepwise=stepwise).logits, bodies, keep))
                if found is not None and not logits_mismatch(found, expected, forward.dtype):
                    errors[stepwise] = float((found - expected).float().nan_to_num(0, 0, 0).norm())
        if not errors:
            return None
        # Both may pass where the state counts for little, but then one is far closer than rounding explains.
        return replace(whole, stepwise=errors.get(False, math.inf) > _FAR_CLOSER * errors.get(True, math.inf))

    @cached_property
    def _prefix_takes_gradients(self) -> bool:
        """A model may write its states where autograd does not follow."""
        prefix = self._prefix
        if prefix is None or not prefix.has_states:
            return True
        with flop_phase("self-check"):
            bodies = self._job.bodies(probe_suffixes(self._forward, self._job)[:1])
            expected = self._gradient(bodies, None, None).float()
            try:
                found = _attempt(partial(self._gradient, bodies, prefix, None))
            except InputError:
                return False
        allowed = tolerance(self._forward.dtype) * expected.norm()
        return found is not None and bool((found - expected).norm() <= allowed)

    def cache_for(self, bodies: Tensor) -> Prefix | None:
        holds = self._forward.cache_holds(len(self._job.prefix) + bodies.shape[1])
        return self._prefix if holds else None

    def _gradient_cache_for(self, bodies: Tensor) -> Prefix | None:
        prefix = self.cache_for(bodies)
        return prefix if prefix and self._prefix_takes_gradients else None

    def plain_logits(self, bodies: Tensor) -> Tensor:
        ids = torch.cat([self._job.prefix.expand(len(bodies), -1), bodies], 1)
        return self._forward.logits(ids, len(self._job.target))

    def batch_logits(self, bodies: Tensor, cache: Prefix | None) -> Tensor:
        if cache is None:
            return self.plain_logits(bodies)
        return cache.logits(bodies, len(self._job.target))

    def prefill(self, base: Tensor, gradients: bool) -> None:
        (self._gradient_cache_for if gradients else self.cache_for)(self._job.bodies(base[None]))

    def input_gradient(self, base: Tensor, loss: Loss | None, damping: float = 1.0) -> Tensor:
        """The gradient [S, d] to the outputs of the embedding modules, side by side. It is never damped."""
        bodies = self._job.bodies(base[None])
        return self._gradient(bodies, self._gradient_cache_for(bodies), loss)[: len(base)]

    def _gradient(self, bodies: Tensor, cache: Prefix | None, loss: Loss | None) -> Tensor:
        """Hooks tap those outputs. `inputs_embeds` would skip what some models do only to embedded ids."""
        taps: dict[Any, list[Tensor]] = {embedding: [] for embedding in self._embeddings}
        thread, calls = threading.get_ident(), bodies.shape[1] if cache and cache.stepwise else 1

        def tap(module: Any, _inputs: Any, output: Tensor) -> Tensor:
            if len(taps[module]) == calls or threading.get_ident() != thread:
                return output
            taps[module].append(output.detach().requires_grad_())
            return taps[module][-1].clone()  # some models scale it in place

        with ExitStack() as hooks, torch.enable_grad():
            for embedding in self._embeddings:
                hooks.enter_context(embedding.register_forward_hook(tap))
            value = (loss or cross_entropy)(self.batch_logits(bodies, cache).float(), self._job.target).mean()
            leaves = [leaf for found in taps.values() for leaf in found]
            reaches = len(leaves) == calls * len(taps) and value.requires_grad
            gradients = torch.autograd.grad(value, leaves, allow_unused=True) if reaches else ()
        if not gradients or any(each is None for each in gradients):
            raise InputError(NO_GRADIENT)
        rows = [each.flatten(0, -2).to(bodies.device) for each in gradients]
        tables = [torch.cat(rows[at : at + calls]) for at in range(0, len(rows), calls)]
        return torch.cat([each[-bodies.shape[1] :] for each in tables], 1)

    def screen(self, base: Tensor, candidates: Tensor, window: int, loss: Loss | None) -> Tensor:
        return as_exact(self.losses(base, candidates, loss))

    def logits(self, base: Tensor) -> Tensor:
        bodies = self._job.bodies(base[None])
        return self.batch_logits(bodies, self.cache_for(bodies))[0].float()

    def look_ahead(self, ids: list[int], keep: int) -> None:
        """This is the model's own pass, so decoding is as quick."""

    def losses(self, base: Tensor, candidates: Tensor, loss: Loss | None = None) -> Tensor:
        bodies = self._job.bodies(candidates)
        cache = self.cache_for(bodies)
        size = self._budget.chunk(self.candidate_bytes(bodies.shape[1], cache is not None), len(bodies))
        target, loss = self._job.target, loss or cross_entropy
        return torch.cat(
            [loss(self.batch_logits(chunk, cache).float(), target) for chunk in bodies.split(size)]
        )

    def estimates(self, base: Tensor, candidates: Tensor) -> Tensor:
        return self.losses(base, candidates)

    def best(self, base: Tensor, candidates: Tensor) -> tuple[int, float]:
        return lowest(self.losses(base, candidates))

    def candidate_bytes(self, body_length: int, cached: bool) -> int:
        """A generous estimate: three float32 copies of the logits, one layer's activations, the cache."""
        config, job = self._forward.config, self._job
        vocabulary, width = self._forward.embedding.weight.shape
        length = len(job.prefix) + body_length
        rows = body_length if cached else length
        heads = getattr(config, "num_attention_heads", None) or 1
        elements = rows * (24 * width + 2 * heads * length)
        held = self._prefix.bytes_after(body_length) if cached and self._prefix else 0
        return int(12 * len(job.target) * vocabulary + elements * self._forward.dtype.itemsize + held)
