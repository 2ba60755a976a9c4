"""A small job on the device under test, and its right losses."""

from types import SimpleNamespace

import pytest
import torch
from on_device import DEVICE, ON_GPU

from flashgcg.engine import ModelEngine, TokenLayout, Tuning
from flashgcg.engine.batching.memory import Allowance, MemoryBudget
from flashgcg.engine.batching.requests import PassLauncher
from flashgcg.engine.scoring.runner import PackedRunner
from flashgcg.ops.backends import has_cuda_extension
from oracle import own_losses
from tiny import random_job, tiny_model

FIXED, BASE, CANDIDATES = random_job(candidates=8)
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.06}
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_extension = pytest.mark.skipif(not has_cuda_extension(), reason="built without the CUDA extension")


def small_model():
    return tiny_model("llama-one-layer").to(DEVICE)


def triton_job(model, tuning=None, fixed=FIXED):
    return ModelEngine.of(model).job(TokenLayout(*fixed).to(model.device), "triton", None, tuning)


def unchecked_runner(decoder, layout):
    """For tensors without values, on which no check can run."""
    allowance = Allowance(MemoryBudget(None, decoder.architecture.device), memory_mb=1)
    launcher = PassLauncher(decoder, SimpleNamespace(has=lambda _: False), allowance, Tuning())
    return PackedRunner(launcher, layout, Tuning())


def expected_losses(model, candidates=CANDIDATES, fixed=FIXED):
    return own_losses(model, [ids.to(DEVICE) for ids in fixed], candidates.to(DEVICE))


def assert_right(scorer, model, candidates=CANDIDATES):
    tolerance = TOLERANCE[model.dtype]
    torch.testing.assert_close(
        scorer.losses(BASE, candidates), expected_losses(model, candidates), atol=tolerance, rtol=0
    )
