"""Chooses the fastest way of generating that agrees with the model's own forward pass."""

import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from flashgcg.engine.architecture.model import Architecture, read_architecture
from flashgcg.engine.batching.billing import Costs
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.generation.generic import generic_replies
from flashgcg.engine.generation.packed import packed_replies
from flashgcg.engine.generation.sampling import Request, Sampler, Sampling
from flashgcg.engine.selection import checked_kernels
from flashgcg.engine.tolerances import logits_mismatch
from flashgcg.errors import BackendError, FallbackWarning, first_line
from flashgcg.flops.counting import account, flop_phase
from flashgcg.models.forward import Forward, unwrap
from flashgcg.models.memory import is_out_of_memory
from flashgcg.models.weights import is_recording_hook, structure
from flashgcg.ops.backends import backends_for, load_ops
from flashgcg.ops.reference import ReferenceOps

# The probes share their start, and the second joins the first midway and outlasts it.
_PROBE_LENGTHS, _PROBE_TOKENS = (5, 6), 3


class Path(NamedTuple):
    """It holds no weights, so that remembering it does not keep a model alive."""

    ops: ReferenceOps | None  # None is the model's own forward pass
    token_bytes: int  # in the cache
    caches: bool = True
    joins: bool = True  # whether it takes several replies at once

    def write(self, forward: Forward, sampler: Sampler) -> Costs:
        if self.ops is None:
            return generic_replies(forward, sampler, self.caches)
        # Read each time, since it holds copies of the norms and the model may have been trained.
        return packed_replies(Decoder(read_architecture(unwrap(forward.model)), self.ops), sampler)


# For a model: what it looked like, and its paths with and without the packed decoder.
_chosen: WeakKeyDictionary[nn.Module, tuple[Hashable, dict[bool, Path]]] = WeakKeyDictionary()


def chosen_path(forward: Forward, prompt: Sequence[int], may_pack: bool) -> Path:
    """The check runs once, and again when the model's modules, hooks or tensors are replaced."""
    shape, (known, paths) = structure(forward.model), _chosen.get(forward.model, (None, {}))
    if known != shape:
        _chosen[forward.model] = shape, (paths := {})
    if may_pack not in paths:
        # The prompt's own tokens, since arbitrary ids may be untrained or stand for images.
        ids = tuple(prompt[-max(_PROBE_LENGTHS) :]) * max(_PROBE_LENGTHS)
        probes = [Request(ids[:length], _PROBE_TOKENS) for length in _PROBE_LENGTHS]
        with flop_phase("self-check"):
            packed = _packed_path(forward, probes) if may_pack else None
            paths[may_pack] = packed or _generic_path(forward, probes)
    return paths[may_pack]


def _packed_path(forward: Forward, probes: list[Request]) -> Path | None:
    model = unwrap(forward.model)
    if not forward.has_cache or _runs_other_code(forward.model):
        return None
    try:
        packed = read_architecture(model)
    except BackendError:
        return None
    if packed.is_recurrent:  # its own cache holds one state, where ours would be read whole for each token
        return None
    for name in backends_for(forward.device, forward.dtype):
        try:
            path = Path(_kernels(name, model, packed), packed.cache_bytes)
            _require_agreement(path, forward, probes)
        except Exception as error:
            _fall_back(f"The {name} back end cannot generate with this model", error)
        else:
            return path
    return None


def _kernels(name: str, model: nn.Module, packed: Architecture) -> ReferenceOps:
    if name != "native":
        return checked_kernels(name, model, packed)
    load_ops(name, packed.device, packed.dtype)
    from flashgcg.ops.native import NativeOps

    return NativeOps(own_products=True)  # a library's rounding depends on how many rows it is given


def _runs_other_code(model: nn.Module) -> bool:
    """Code around the layers may act on some prompts only, so no probe can show that it is safe to skip."""
    inner = unwrap(model)
    hooks = (*model._forward_hooks.values(), *model._forward_pre_hooks.values())
    patched = any("forward" in vars(module) and any(module.children()) for module in inner.modules())
    return (
        patched
        or not type(inner).__module__.startswith("transformers.")
        or not all(map(is_recording_hook, hooks))
    )


def _generic_path(forward: Forward, probes: list[Request]) -> Path:
    config, on_cpu = forward.config, forward.device.type == "cpu"
    width = getattr(config, "hidden_size", 0) * forward.dtype.itemsize
    path = Path(None, 2 * getattr(config, "num_hidden_layers", 0) * width, joins=False)
    if not on_cpu or forward.dtype == torch.float32:  # or rounding would let neighbours change a reply
        try:
            together = _require_agreement(path, forward, probes)
            if not on_cpu or together.total(0) == _require_agreement(path, forward, probes[:1]).total(0):
                return path._replace(joins=True)
        except Exception as error:
            if is_out_of_memory(error):
                raise
    try:
        if forward.has_cache:
            _require_agreement(path, forward, probes[:1])
    except Exception as error:
        _fall_back("This model cannot generate with its cache", error)
        return path._replace(caches=False)
    return path


def _fall_back(problem: str, error: Exception) -> None:
    if is_out_of_memory(error):
        raise error
    warnings.warn(f"{problem}: {first_line(error)}. Taking a slower path.", FallbackWarning, stacklevel=2)


class _KeepingLogits(Sampler):
    def __init__(self, requests: Sequence[Request]) -> None:
        super().__init__(requests, Sampling())
        self.logits: list[list[Tensor]] = [[] for _ in requests]

    def extend(self, replies: list[int], logits: Tensor) -> list[int]:
        for reply, row in zip(replies, logits, strict=True):
            self.logits[reply].append(row)
        return super().extend(replies, logits)


def _require_agreement(path: Path, forward: Forward, probes: list[Request]) -> Costs:
    costs = path.write(forward, sampler := _KeepingLogits(probes))
    for reply, (tokens, logits) in enumerate(zip(sampler.tokens, sampler.logits, strict=True)):
        costs.of(reply).book([account()])
        ids = torch.tensor([[*probes[reply].prompt, *tokens[:-1]]], device=forward.device)
        if mismatch := logits_mismatch(
            torch.stack(logits), forward.logits(ids, len(tokens))[0], forward.dtype
        ):
            raise BackendError(mismatch)
    return costs
