"""Chooses the fastest path that agrees with the model's own forward pass."""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from flashgcg.engine.architecture.model import Architecture, read_architecture, unpacked_reason
from flashgcg.engine.batching.memory import MemoryBudget
from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.checks.kernels import checked_gpu_ops, require_gradients_agree
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.scoring.generic import GenericPath
from flashgcg.engine.scoring.guard import GuardedPath, ScoringBackend
from flashgcg.engine.scoring.packed import PackedPath
from flashgcg.engine.scoring.runner import PackedRunner
from flashgcg.engine.tokens import TokenLayout, token_losses
from flashgcg.engine.tolerances import logits_mismatch, losses_mismatch, probe_suffixes
from flashgcg.errors import BackendError, FallbackWarning, InputError, first_line
from flashgcg.flops.counting import flop_phase
from flashgcg.models.forward import Forward, unwrap
from flashgcg.models.weights import structure
from flashgcg.ops.backends import backends_for, load_ops
from flashgcg.ops.reference import ReferenceOps
from flashgcg.scheduler import lockstep

# For a model: the operations that passed, by back end and by what the model looked like then.
Passed = WeakKeyDictionary[nn.Module, dict[Hashable, ReferenceOps]]

_passed_here: ContextVar[Passed | None] = ContextVar("passed", default=None)
_gpu_kernels_passed: Passed = WeakKeyDictionary()


@contextmanager
def checking_once(passed: Passed | None = None) -> Iterator[None]:
    """Inside, only a model's first search runs the self-check. Pass the same `passed` to go on later."""
    outer = _passed_here.get()
    token = _passed_here.set(next((each for each in (passed, outer) if each is not None), Passed()))
    try:
        yield
    finally:
        _passed_here.reset(token)


def checks_are_shared() -> bool:
    return _passed_here.get() is not None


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


def checked_kernels(name: str, model: nn.Module, packed: Architecture) -> ReferenceOps:
    ops = load_ops(name, packed.device, packed.dtype)
    if name == "native":
        require_gradients_agree(ops, packed)
    if name != "triton":
        return ops
    passed, key = _gpu_kernels_passed.setdefault(model, {}), (packed.device, packed.dtype)
    if key not in passed:
        passed[key] = checked_gpu_ops(ops, packed)
    return passed[key]


def select_path(
    backend: str,
    forward: Forward,
    generic: GenericPath,
    job: TokenLayout,
    budget: MemoryBudget,
    tuning: Tuning | None,
) -> ScoringBackend:
    model = unwrap(forward.model)
    if backend == "generic" or (backend == "auto" and unpacked_reason(model)):
        return generic

    def own_logits(suffixes: Tensor) -> Tensor:
        bodies = job.bodies(suffixes)
        size = budget.chunk(generic.candidate_bytes(bodies.shape[1], cached=False), len(bodies))
        return torch.cat([generic.plain_logits(rows) for rows in bodies.split(size)])

    def checked(name: str) -> PackedPath:
        packed, shared = read_architecture(model), _passed_here.get()
        passed = {} if shared is None else shared.setdefault(model, {})
        key = (name, shared is not None and structure(forward.model))
        ops = passed.get(key) or budget.run(partial(checked_kernels, name, model, packed))
        new_runner = partial(
            PackedRunner, Decoder(packed, ops), job, budget, tuning or Tuning.for_model(packed)
        )
        runner = tested = new_runner()
        if key not in passed:
            if shared is not None:  # the search that runs the check is to be billed as the others are
                tested = new_runner()
                tested.prefill_phase = "self-check"
            with lockstep.alone():  # or every search that waits behind this one would check too
                probes = probe_suffixes(forward, job)
                expected = budget.run(partial(own_logits, probes))
                budget.run(
                    lambda: _require_agreement(PackedPath(tested), probes, expected, job, forward.dtype)
                )
            passed[key] = ops
        return PackedPath(runner)

    def give_up(name: str, error: Exception) -> ScoringBackend:
        if isinstance(error, InputError) and not isinstance(error, BackendError):
            raise error
        problem = f"The {name} back end cannot run this model: {first_line(error)}."
        if backend != "auto":
            raise BackendError(f"{problem} Use backend='auto'.") from error
        warnings.warn(f"{problem} Taking a slower path.", FallbackWarning, stacklevel=5)
        return generic

    def fall_back(error: Exception) -> ScoringBackend:
        slower = give_up("triton", error)
        budget.release()
        return slower

    for name in backends_for(forward.device, forward.dtype) if backend == "auto" else [backend]:
        try:
            with flop_phase("self-check"):
                path = checked(name)
        except Exception as error:
            give_up(name, error)
            continue
        if name == "triton":
            return GuardedPath(path, job, forward.dtype, lambda each: own_logits(each[None])[0], fall_back)
        return path
    return generic
