"""These tests run on the GPU where there is one, and otherwise on the CPU in Triton's interpreter."""

import pytest
import torch
from on_device import DEVICE, ON_GPU, Moved

from flashgcg.ops.backends import has_cuda_extension, load_ops


@pytest.fixture(params=["float32", "float16", "bfloat16"] if ON_GPU else ["float32", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def triton_ops():
    pytest.importorskip("triton")
    return Moved(load_ops("triton", DEVICE, torch.float32))


@pytest.fixture
def cuda_ops():
    if not has_cuda_extension():
        pytest.skip("built without the CUDA extension")
    from flashgcg.ops.cuda import CudaOps

    return Moved(CudaOps(DEVICE))
