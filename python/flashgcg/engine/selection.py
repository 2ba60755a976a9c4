"""Chooses the fastest path that agrees with the model's own forward pass."""

import warnings
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from flashgcg.engine.checks import logits_mismatch, losses_mismatch, probe_suffixes
from flashgcg.engine.decoder import Decoder
from flashgcg.engine.families import Architecture, read_architecture, unpacked_reason
from flashgcg.engine.forward import Forward, unwrap
from flashgcg.engine.generic import GenericPath
from flashgcg.engine.job import Job, Loss, token_losses
from flashgcg.engine.memory import Budget
from flashgcg.engine.packed import PackedPath
from flashgcg.engine.runner import PackedRunner
from flashgcg.engine.schedule import Tuning
from flashgcg.errors import BackendError, FallbackWarning, InputError, first_line
from flashgcg.ops.backends import backends_for, load_ops
from flashgcg.ops.reference import ReferenceOps


class Path(Protocol):
    name: str
    ops: ReferenceOps

    def logits(self, base: Tensor, /) -> Tensor: ...
    def losses(self, base: Tensor, candidates: Tensor, loss: Loss | None = None, /) -> Tensor: ...
    def estimates(self, base: Tensor, candidates: Tensor, /) -> Tensor: ...
    def best(self, base: Tensor, candidates: Tensor, /) -> tuple[int, float]: ...


def _require_agreement(path: Path, probes: Tensor, own_logits: Tensor, job: Job, dtype: torch.dtype) -> None:
    base, own_losses = probes[0], token_losses(own_logits, job.target).mean(1)
    mismatch = logits_mismatch(path.logits(base), own_logits[0], dtype)
    mismatch = mismatch or losses_mismatch(path.losses(base, probes), own_losses, own_logits, dtype)
    if not mismatch and own_losses.isfinite().all():
        index, loss = path.best(base, probes)
        found = torch.stack([own_losses[index], own_losses.new_tensor(loss)])
        mismatch = losses_mismatch(found, own_losses.min().expand(2), own_logits, dtype)
    if mismatch:
        raise BackendError(mismatch)


def select_path(
    backend: str, forward: Forward, generic: GenericPath, job: Job, budget: Budget, tuning: Tuning
) -> Path:
    model = unwrap(forward.model)
    if backend == "generic" or (backend == "auto" and unpacked_reason(model)):
        return generic

    @cache
    def architecture() -> Architecture:
        return read_architecture(model)

    @cache
    def own_logits() -> Tensor:
        return budget.run(
            lambda: torch.cat([generic.plain_logits(row) for row in job.bodies(probes).split(1)])
        )

    def checked(name: str) -> Path:
        decoder = Decoder(architecture(), load_ops(name, forward.device, forward.dtype))
        path, expected = PackedPath(PackedRunner(decoder, job, budget, tuning)), own_logits()
        budget.run(lambda: _require_agreement(path, probes, expected, job, forward.dtype))
        return path

    probes = probe_suffixes(forward, job)
    for name in backends_for(forward.device, forward.dtype) if backend == "auto" else [backend]:
        try:
            return checked(name)
        except Exception as error:
            if isinstance(error, InputError) and not isinstance(error, BackendError):
                raise
            problem = f"The {name} back end cannot run this model: {first_line(error)}."
            if backend != "auto":
                raise BackendError(f"{problem} Use backend='auto'.") from error
            warnings.warn(f"{problem} Taking a slower path.", FallbackWarning, stacklevel=3)
    return generic
