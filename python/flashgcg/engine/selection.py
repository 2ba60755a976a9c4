"""Chooses the fastest path that agrees with the model's own forward pass."""

import warnings
from functools import cache, partial

import torch
from torch import Tensor

from flashgcg.engine.architectures import Architecture, read_architecture, unpacked_reason
from flashgcg.engine.checks import logits_mismatch, losses_mismatch, probe_suffixes
from flashgcg.engine.decoder import Decoder
from flashgcg.engine.forward import Forward, unwrap
from flashgcg.engine.generic import GenericPath
from flashgcg.engine.guard import GuardedPath, ScoringBackend
from flashgcg.engine.kernel_checks import checked_gpu_ops
from flashgcg.engine.memory import MemoryBudget
from flashgcg.engine.packed import PackedPath
from flashgcg.engine.runner import PackedRunner
from flashgcg.engine.schedule import Tuning
from flashgcg.engine.tokens import TokenLayout, token_losses
from flashgcg.errors import BackendError, FallbackWarning, InputError, first_line
from flashgcg.flops.counting import flop_phase
from flashgcg.ops.backends import backends_for, load_ops


def _require_agreement(
    path: ScoringBackend, probes: Tensor, own_logits: Tensor, job: TokenLayout, dtype: torch.dtype
) -> None:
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
    backend: str,
    forward: Forward,
    generic: GenericPath,
    job: TokenLayout,
    budget: MemoryBudget,
    tuning: Tuning,
) -> ScoringBackend:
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

    def checked(name: str) -> ScoringBackend:
        packed, ops = architecture(), load_ops(name, forward.device, forward.dtype)
        if name == "triton":
            ops = budget.run(partial(checked_gpu_ops, ops, packed))
        path = PackedPath(PackedRunner(Decoder(packed, ops), job, budget, tuning))
        expected = own_logits()
        budget.run(lambda: _require_agreement(path, probes, expected, job, forward.dtype))
        return path

    def give_up(name: str, error: Exception) -> None:
        if isinstance(error, InputError) and not isinstance(error, BackendError):
            raise error
        problem = f"The {name} back end cannot run this model: {first_line(error)}."
        if backend != "auto":
            raise BackendError(f"{problem} Use backend='auto'.") from error
        warnings.warn(f"{problem} Taking a slower path.", FallbackWarning, stacklevel=5)

    def fall_back(names: list[str], error: Exception) -> ScoringBackend:
        give_up(names[0], error)
        budget.release()
        with flop_phase("self-check"):
            return first_working(names[1:])

    def first_working(names: list[str]) -> ScoringBackend:
        for at, name in enumerate(names):
            try:
                path = checked(name)
            except Exception as error:
                give_up(name, error)
                continue
            if name == "triton":
                return GuardedPath(path, job, forward.dtype, partial(fall_back, names[at:]))
            return path
        return generic

    probes = probe_suffixes(forward, job)
    return first_working(backends_for(forward.device, forward.dtype) if backend == "auto" else [backend])
