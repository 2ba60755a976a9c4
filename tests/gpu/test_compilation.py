"""What the interpreter hides and a compiler shows, for sm_80 and sm_90."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from flashgcg.flops.witnesses import _kernel_sighting

pytest.importorskip("triton")
pytestmark = pytest.mark.long

# sm_86 and sm_89 get sm_80's tiles, and have less than its 163 KB.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma"}
CASES = ["llama-3-8b:bfloat16", "gemma-2-9b:float16"]
FUSED = {"qkv_matmul", "gated_matmul"}  # float32 leaves these to cuBLAS
SMALL_TILES = {"sdpa_to_queries", "sdpa_to_keys", "screen_sdpa"}  # too few rows for wgmma
PRODUCTS = {"packed_sdpa", "vocabulary_matmul", "head_matmul_logsumexp"} | FUSED | SMALL_TILES
ROWWISE = {name + end for name in ("add_norm", "rotary", "gated_activation") for end in ("", "_backward")}


@pytest.fixture(scope="module")
def binaries():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DISABLE_LINE_INFO"] = "1"  # only debuggers and profilers read it
    script = [sys.executable, str(Path(__file__).with_name("compile_kernels.py"))]
    cases = [*(f"{case}:{chip}" for chip in SHARED_MEMORY for case in CASES), "tiny:float32:80"]
    return json.loads(subprocess.check_output([*script, *cases], env=env))


@pytest.mark.parametrize("chip", [80, 90])
@pytest.mark.parametrize("case", CASES)
def test_every_kernel_compiles_once_fits_and_multiplies_on_tensor_cores(binaries, chip, case):
    kernels = binaries[f"{case}:{chip}"]
    assert {kernel["name"] for kernel in kernels} == PRODUCTS | ROWWISE | {"rotate_and_cache"}
    for kernel in kernels:
        assert kernel["chip"] == chip
        assert kernel["cubin"] > 0
        assert kernel["shared"] <= SHARED_MEMORY[chip], kernel
        cores = TENSOR_CORES[80 if kernel["name"] in SMALL_TILES else chip]
        assert kernel["instructions"] == ([cores] if kernel["name"] in PRODUCTS else []), kernel
        assert not kernel["recompiled"], kernel
        assert kernel["self_checked"], kernel


def test_float32_products_are_not_rounded_to_tf32(binaries):
    products = [kernel for kernel in binaries["tiny:float32:80"] if kernel["name"] in PRODUCTS]
    assert {kernel["name"] for kernel in products} == PRODUCTS - FUSED
    assert not any(kernel["instructions"] for kernel in products)


def test_the_audits_witness_knows_the_products_by_name(binaries):
    names = {kernel["name"] for kernel in binaries[f"{CASES[0]}:80"]}
    assert {name for name in names if _kernel_sighting(name).is_product} == PRODUCTS
