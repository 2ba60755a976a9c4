"""Scoring through the model's own forward pass: right for any causal language model."""

import threading
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flashgcg.engine.checks import logits_mismatch, probe_suffixes
from flashgcg.engine.forward import Forward
from flashgcg.engine.gradient import embeddings_of
from flashgcg.engine.memory import MemoryBudget, is_out_of_memory
from flashgcg.engine.projections import NO_GRADIENT
from flashgcg.engine.tokens import Loss, TokenLayout, cross_entropy
from flashgcg.errors import InputError
from flashgcg.flops.counting import flop_phase
from flashgcg.ops.reference import ReferenceOps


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
    def _prefix_cache(self) -> Any:
        """None unless the model gives the same logits with the cache as without."""
        forward, job = self._forward, self._job
        if not len(job.prefix) or not forward.cache_holds(len(job.prefix)):
            return None
        bodies, keep = job.bodies(probe_suffixes(forward, job)[:2]), len(job.target)
        with flop_phase("self-check"):
            try:
                with flop_phase("prefill"):
                    _, cache = forward.extend(job.prefix[None], 1, None)
                if cache is None:
                    return None
                cached = forward.logits_after(cache, bodies, keep)
            except Exception as error:  # remote and older model code fails at caches in many ways
                if is_out_of_memory(error) or isinstance(error, InputError):
                    raise
                return None
            return None if logits_mismatch(cached, self.plain_logits(bodies), forward.dtype) else cache

    def cache_for(self, bodies: Tensor) -> Any:
        holds = self._forward.cache_holds(len(self._job.prefix) + bodies.shape[1])
        return self._prefix_cache if holds else None

    def plain_logits(self, bodies: Tensor) -> Tensor:
        ids = torch.cat([self._job.prefix.expand(len(bodies), -1), bodies], 1)
        return self._forward.logits(ids, len(self._job.target))

    def batch_logits(self, bodies: Tensor, cache: Any) -> Tensor:
        if cache is None:
            return self.plain_logits(bodies)
        return self._forward.logits_after(cache, bodies, len(self._job.target))

    def prefill(self, base: Tensor, gradients: bool) -> None:
        self.cache_for(self._job.bodies(base[None]))

    def input_gradient(self, base: Tensor, loss: Loss | None) -> Tensor:
        """The gradient [S, d] to the outputs of the embedding modules, side by side."""
        bodies = self._job.bodies(base[None])
        return self._gradient(bodies, self.cache_for(bodies), loss)[: len(base)]

    def _gradient(self, bodies: Tensor, cache: Any, loss: Loss | None) -> Tensor:
        """Hooks tap those outputs. `inputs_embeds` would skip what some models do only to embedded ids."""
        taps: dict[Any, Tensor] = {}
        thread = threading.get_ident()

        def tap(module: Any, _inputs: Any, output: Tensor) -> Tensor:
            if module in taps or threading.get_ident() != thread:
                return output
            taps[module] = output.detach().requires_grad_()
            return taps[module].clone()  # some models scale it in place

        with ExitStack() as hooks, torch.enable_grad():
            for embedding in self._embeddings:
                hooks.enter_context(embedding.register_forward_hook(tap))
            value = (loss or cross_entropy)(self.batch_logits(bodies, cache).float(), self._job.target).mean()
            leaves = [taps[each] for each in self._embeddings if each in taps]
            reaches = len(leaves) == len(self._embeddings) and value.requires_grad
            gradients = torch.autograd.grad(value, leaves, allow_unused=True) if reaches else ()
        if not gradients or any(each is None for each in gradients):
            raise InputError(NO_GRADIENT)
        return torch.cat([each.flatten(0, -2)[-bodies.shape[1] :].to(bodies.device) for each in gradients], 1)

    def screen(self, base: Tensor, candidates: Tensor, window: int, loss: Loss | None) -> Tensor:
        return self.losses(base, candidates, loss).cpu()

    def logits(self, base: Tensor) -> Tensor:
        bodies = self._job.bodies(base[None])
        return self.batch_logits(bodies, self.cache_for(bodies))[0].float()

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
        if cached:
            key_heads = getattr(config, "num_key_value_heads", None) or heads
            elements += 2 * len(self._prefix_cache.layers) * length * width * key_heads // heads
        return int(12 * len(job.target) * vocabulary + elements * self._forward.dtype.itemsize)
