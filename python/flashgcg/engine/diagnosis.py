"""Which path one model takes here, which savings it gets, and why not the others."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flashgcg.engine.architecture.model import Architecture, read_architecture, unpacked_reason
from flashgcg.engine.generation.choice import chosen_path
from flashgcg.engine.scorer import Engine
from flashgcg.engine.scoring.generic import GenericPath
from flashgcg.engine.scoring.guard import ScoringBackend
from flashgcg.engine.tokens import TokenLayout
from flashgcg.errors import BackendError, FallbackWarning
from flashgcg.models.devices import dtype_name
from flashgcg.models.forward import Forward, unwrap
from flashgcg.models.modes import evaluating
from flashgcg.ops.backends import load_ops
from flashgcg.ops.operands import Linear

_FIRST_TOKEN = 100  # past most special tokens, some of which stand for images


@dataclass(frozen=True)
class Finding:
    name: str
    used: bool
    reason: str | None  # why not


@dataclass(frozen=True)
class Diagnosis:
    family: str
    device: str
    dtype: str
    path: str
    paths: list[Finding]
    savings: list[Finding]


def _findings(obstacles: dict[str, str | None]) -> list[Finding]:
    return [Finding(name, reason is None, reason) for name, reason in obstacles.items()]


def _path_obstacle(backend: str, forward: Forward, failures: list[str]) -> str:
    if reason := unpacked_reason(unwrap(forward.model)):
        return reason
    try:
        load_ops(backend, forward.device, forward.dtype)
    except BackendError as error:
        return str(error)
    return next((each for each in failures if f"The {backend} " in each), "'auto' does not try it here")


def _savings(
    path: ScoringBackend, model: Architecture | None, replies: bool, bodies: Tensor
) -> dict[str, str | None]:
    """Each saving's obstacle, if it has one."""
    uncached = isinstance(path, GenericPath) and path.cache_for(bodies) is None
    generic = None if model else "it needs the packed decoder"
    recurrent = "the model has recurrent layers" if model and model.is_recurrent else None
    spread = "the model is spread over several devices" if model and model.is_spread else None
    called_head = "the head runs as a module" if model and not isinstance(model.head, Linear) else None
    called = "parts of the layers run as the model's own modules" if model and model.calls_modules else None
    other_path = None if path.name == "triton" else "they need the triton path"
    return {
        "prompt cache": "no cache of the model's gives its own logits" if uncached else None,
        "shared suffix": generic,
        "bounds": generic or called_head,
        "own backward pass": generic,
        "screen": generic or recurrent,
        "passes shared by searches": generic or recurrent or spread,
        "batched replies": None if replies else "a batch would not give each reply what it gets alone",
        "CUDA graphs": other_path or recurrent or spread or called,
    }


def diagnose(model: Any) -> Diagnosis:
    """Sets up a small search, self-check included, so that what it reports is what a search would get."""
    forward, inner = Forward(model), unwrap(model)
    tokens = (_FIRST_TOKEN + torch.arange(20, device=forward.device)) % forward.embedding.weight.shape[0]
    prefix, base, tail, target = tokens.split_with_sizes([10, 4, 2, 4])
    job = TokenLayout(prefix, tail, target)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        path = Engine(forward, job, "auto", None).path
        with evaluating(model, forward.device):
            replies = chosen_path(forward, prefix.tolist(), may_pack=True).joins
    failures = [str(each.message) for each in caught if each.category is FallbackWarning]
    paths = {
        name: None if name == path.name else _path_obstacle(name, forward, failures)
        for name in ("triton", "native")
    }
    is_generic = isinstance(path, GenericPath)
    paths["generic"] = None if is_generic else "a faster path passed its self-check"
    with evaluating(model, forward.device):
        savings = _savings(
            path, None if is_generic else read_architecture(inner), replies, job.bodies(base[None])
        )
    family, dtype = inner.config.get_text_config().model_type, dtype_name(forward.dtype)
    return Diagnosis(family, str(forward.device), dtype, path.name, _findings(paths), _findings(savings))
