"""A small job on the device under test, and its right losses."""

import pytest
import torch
from on_device import DEVICE, ON_GPU

from flashgcg.ops.backends import has_cuda_extension
from oracle import own_losses
from tiny import random_job, tiny_model

FIXED, BASE, CANDIDATES = random_job(candidates=8)
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.06}
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_extension = pytest.mark.skipif(not has_cuda_extension(), reason="built without the CUDA extension")


def small_model():
    return tiny_model("llama-one-layer").to(DEVICE)


def expected_losses(model, candidates=CANDIDATES, fixed=FIXED):
    return own_losses(model, [ids.to(DEVICE) for ids in fixed], candidates.to(DEVICE))


def assert_right(scorer, model, candidates=CANDIDATES):
    tolerance = TOLERANCE[model.dtype]
    torch.testing.assert_close(
        scorer.losses(BASE, candidates), expected_losses(model, candidates), atol=tolerance, rtol=0
    )
