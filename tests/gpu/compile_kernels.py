"""Compiles every kernel that a search launches on real model shapes, with no GPU. Prints JSON.

    python compile_kernels.py llama-3-8b:bfloat16:90 gemma-2-9b:float16:80

A process of its own, since Triton either interprets or compiles. The decoder and the launchers are the
product's, and Triton itself specialises their arguments. Only the launch is left out.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from flashgcg.engine.architecture.model import read_architecture
from flashgcg.engine.batching.memory import Allowance, MemoryBudget
from flashgcg.engine.batching.requests import PassLauncher
from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.checks import kernels as kernel_checks
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.features import GRAPHS
from flashgcg.engine.scoring.packed import PackedPath
from flashgcg.engine.scoring.runner import PackedRunner
from flashgcg.engine.tokens import TokenLayout
from flashgcg.ops.buffers import CPU
from flashgcg.ops.triton import OPTIONS, TritonOps

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
SHAPES = {
    "llama-3-8b": ("llama", 4096, 14336, 32, 8, 128, 128256),
    "gemma-2-9b": ("gemma2", 3584, 14336, 16, 8, 256, 256000),
    "gemma-3-4b": ("gemma3_text", 2560, 10240, 8, 4, 256, 262208),
    "phi-3-mini": ("phi3", 3072, 8192, 32, 32, 96, 32064),
    "tiny": ("qwen3", 48, 76, 4, 2, 10, 211),
}


class CompilingOps(TritonOps):
    def __init__(self):
        super().__init__(CPU)
        self.binaries = {}

    def linear(self, x, linear):
        return x.new_empty(len(x), len(linear.weight))

    def linear_backward(self, gradients, linears):
        return gradients[0].new_empty(len(gradients[0]), linears[0].weight.shape[1])

    def _start(self, kernel, grid, arguments, tile):
        binary = kernel.warmup(*arguments, grid=grid, **tile, **OPTIONS)
        self.binaries[binary.hash] = binary

    def _last_round(self, values, banned, winners, k):
        return torch.zeros(len(values), k, dtype=torch.int64)


def unfilled_architecture(shape, dtype):
    """The weights are never read, so they take no memory."""
    model_type, *sizes = SHAPES[shape]
    settings = dict(zip(SIZES, sizes, strict=True)) | {"num_hidden_layers": 2, "attn_implementation": "eager"}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings), dtype=dtype)
    return read_architecture(model.to_empty(device="cpu"))


def launch_a_step(ops, model, prefix, suffix, target, width):
    job = TokenLayout(torch.arange(prefix), torch.arange(2), torch.arange(target))
    features, tuning = SimpleNamespace(has=lambda feature: feature != GRAPHS), Tuning.for_device("cuda")
    launcher = PassLauncher(Decoder(model, ops), features, Allowance(MemoryBudget(None, CPU), 2**13), tuning)
    base = torch.arange(suffix)
    path, candidates = (
        PackedPath(PackedRunner(launcher, job, tuning), features),
        base.repeat(width, 1).fill_diagonal_(suffix),
    )
    path.losses(base, candidates)
    path.screen(base, candidates, 2, None)
    states = torch.zeros(width, target, model.width, dtype=model.dtype)
    likely = torch.zeros(target + 1, 1023, dtype=torch.int64)[1:]
    ops.head_bounds(states, model.head, likely, model.final_softcap)
    ops.ranked_logits(states[0], model.head, 1.0, torch.zeros(model.vocabulary, dtype=torch.bool), 200)


def pretend_gpu(chip):
    """Triton keeps binaries by device, so each chip is a device of its own."""
    target = GPUTarget("cuda", chip, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: chip, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)


def report(shape, dtype, chip):
    pretend_gpu(int(chip))
    ops, model = CompilingOps(), unfilled_architecture(shape, getattr(torch, dtype))
    kernel_checks.require_triton_agrees(ops, model)
    checked = set(ops.binaries)
    ops.binaries.clear()
    launch_a_step(ops, model, prefix=9, suffix=6, target=5, width=3)
    first = set(ops.binaries)
    for sizes in [(16, 16, 16, 16), (1, 1, 1, 1), (0, 3, 2, 7)]:
        launch_a_step(ops, model, *sizes)
    return [
        {
            "name": binary.name,
            "chip": binary.metadata.target.arch,
            "shared": binary.metadata.shared,
            "cubin": len(binary.asm["cubin"]),
            "instructions": [
                word for word in ("wgmma.mma", "mma.sync", ".tf32") if word in binary.asm["ptx"]
            ],
            "self_checked": key in checked,
            "recompiled": key not in first,
        }
        for key, binary in ops.binaries.items()
    ]


if __name__ == "__main__":
    kernel_checks._require_same = lambda *_: None  # nothing runs
    kernel_checks._REFERENCE.linear = lambda x, linear: CompilingOps.linear(None, x, linear)
    print(json.dumps({case: report(*case.split(":")) for case in sys.argv[1:]}))
