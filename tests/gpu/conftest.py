"""These tests run on the GPU where there is one.

Otherwise those that take `cuda` or `machine` run on the pretend GPU, and the rest in Triton's interpreter.
"""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from on_device import DEVICE, ON_GPU, Moved

from flashgcg.engine.batching.requests import BackwardRequest, ForwardRequest
from flashgcg.engine.checks import kernels as kernel_checks
from flashgcg.engine.checks.table import CHECKS
from flashgcg.engine.generation.replies import ReplyRequest
from flashgcg.ops.backends import has_cuda_extension, load_ops


@pytest.fixture
def machine(seeded_and_poisoned):
    """Two pretend GPUs, for a test that reads their counters or sets their memory."""
    pytest.importorskip("triton")
    if ON_GPU:
        pytest.skip("needs the pretend GPU")
    from pretend import pretend_gpus

    with pretend_gpus(2) as machine:
        yield machine


@pytest.fixture
def cuda(request):
    """The first GPU: a real one if there is any, and otherwise a pretend one."""
    if not ON_GPU:
        request.getfixturevalue("machine")
    return torch.device("cuda", 0)


@pytest.fixture
def shared_passes(monkeypatch):
    """The kind and the number of requests of each shared pass that ran to its end."""
    completed = []

    def recording(run_together):
        def run(request, batch):
            results = run_together(request, batch)
            completed.append((type(request).__name__, len(batch)))
            return results

        return run

    for kind in (ForwardRequest, BackwardRequest, ReplyRequest):
        monkeypatch.setattr(kind, "run_together", recording(kind.run_together))
    return completed


@pytest.fixture(autouse=True)
def lean_interpreter(monkeypatch):
    """Spares the interpreter work that has no effect, and is a third of its time.

    It computes overflow checks that it never asserts, and patches the language anew at each call in a kernel.
    """
    if ON_GPU or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    builder, patched = interpreter.interpreter_builder, set()
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def launch_afresh(*arguments, **options):
        patched.clear()  # the last launch undid its patches
        return launch(*arguments, **options)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)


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


@pytest.fixture
def short_self_check(monkeypatch):
    """Without a GPU it takes seconds. The tests of bad kernels and of a whole search run it all."""
    if not ON_GPU:
        monkeypatch.setitem(CHECKS, "triton", replace(CHECKS["triton"], probe=None))
        for calls in ("_rowwise_calls", "_attention_calls", "_head_calls", "_gradient_calls"):
            monkeypatch.setattr(kernel_checks, calls, lambda *_: [])
