"""Times one GCG step on random Llama weights: the Triton path beside plain transformers.

Both sides take a gradient, draw candidates and find the lowest loss. Neither tokenises.
"""

import copy
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import flashgcg
from flashgcg.engine.checks import tolerance
from flashgcg.engine.forward import Forward
from flashgcg.engine.scorer import Engine
from flashgcg.engine.tokens import TokenLayout
from flashgcg.flops.counting import count_flops
from flashgcg.ops.backends import has_cuda_extension


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    initializer_range: float = 0.02


class Workload(NamedTuple):
    lengths: tuple[int, int, int, int]  # prefix, suffix, tail, target
    width: int
    topk: int
    batches: tuple[int, ...]  # the baseline's fastest is reported
    repeats: int
    device: str
    dtype: torch.dtype


FULL = Workload((40, 20, 6, 16), 512, 256, (128, 256, 512), 5, "cuda", torch.bfloat16)
SMALL = Workload((5, 3, 1, 2), 6, 4, (4,), 1, "cpu", torch.float32)
MODELS = {
    "1B": (Shape(2048, 8192, 16, 32, 8, 128256), FULL),
    "8B": (Shape(4096, 14336, 32, 32, 8, 128256), FULL),
    "tiny": (Shape(32, 48, 1, 2, 1, 100, 0.2), SMALL),
}


class Baseline:
    """What the public implementations do, except that it takes logits only at the target."""

    def __init__(self, model: Any, job: TokenLayout, work: Workload) -> None:
        self._model, self._job, self._work = model, job, work
        with torch.no_grad():
            self._cache = model(job.prefix[None], use_cache=True)[1]
        self._cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"

    def _losses(self, embedded: Tensor) -> Tensor:
        cache, target = copy.deepcopy(self._cache), self._job.target
        cache.batch_repeat_interleave(len(embedded))
        logits = self._model(inputs_embeds=embedded, logits_to_keep=len(target), **{self._cache_name: cache})[
            0
        ]
        losses = F.cross_entropy(logits.flatten(0, 1).float(), target.repeat(len(embedded)), reduction="none")
        return losses.view(len(embedded), -1).mean(1)

    @torch.no_grad()
    def losses(self, candidates: Tensor, batch: int) -> Tensor:
        embed = self._model.get_input_embeddings()
        return torch.cat([self._losses(embed(self._job.bodies(part))) for part in candidates.split(batch)])

    def step(self, base: Tensor, batch: int) -> Tensor:
        embed, work = self._model.get_input_embeddings(), self._work
        embedded = embed(self._job.bodies(base[None])).requires_grad_()
        (gradient,) = torch.autograd.grad(self._losses(embedded).sum(), embedded)
        top = (gradient[0, : len(base)] @ embed.weight.T).topk(work.topk, largest=False).indices
        positions, ranks = (torch.randint(size, (work.width, 1), device=base.device) for size in top.shape)
        candidates = base.repeat(work.width, 1).scatter_(1, positions, top[positions, ranks])
        return candidates[self.losses(candidates, batch).argmin()]


def draw(engine: Engine, work: Workload, base: Tensor) -> Tensor:
    banned = torch.zeros(engine.forward.config.vocab_size, dtype=torch.bool, device=base.device)
    _, top = engine.ranked_gradient(base, banned, work.topk)
    drawn = engine.path.ops.draw_candidates(base, top, work.width, 0, 1)
    return drawn[engine.distinct(drawn)[0]]


def our_step(engine: Engine, work: Workload, base: Tensor) -> Tensor:
    candidates = draw(engine, work, base)
    return candidates[engine.best(base, candidates)[0]]


class Timing(NamedTuple):
    seconds: float
    flops: int
    peak_gb: float  # with the weights


def measure(step: Callable[[Tensor], Tensor], base: Tensor, repeats: int) -> Timing:
    """The median by the host's clock, after a warm-up that also counts the FLOPs."""
    if base.is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with count_flops() as ledger:
        base = step(base)
    seconds = []
    for _ in range(repeats):
        base.tolist()  # waits for the device
        began = time.perf_counter()
        base = step(base)
        base.tolist()
        seconds.append(time.perf_counter() - began)
    peak = torch.cuda.max_memory_allocated() / 1e9 if base.is_cuda else float("nan")
    return Timing(statistics.median(seconds), ledger.total, peak)


def fastest_baseline(baseline: Baseline, base: Tensor, work: Workload) -> tuple[Timing, int]:
    timings = []
    for batch in work.batches:
        try:
            timings.append((measure(partial(baseline.step, batch=batch), base, work.repeats), batch))
        except torch.OutOfMemoryError:
            if not timings:
                raise
    return min(timings)


def compare(name: str) -> bool:
    shape, work = MODELS[name]
    config = AutoConfig.for_model("llama", **shape._asdict(), tie_word_embeddings=name == "1B")
    if name == "8B" and torch.cuda.mem_get_info()[1] < 23e9:
        print("8B: left out, since it needs a GPU with 24 GB")
        return True
    torch.manual_seed(0)
    with torch.device(work.device):
        model = AutoModelForCausalLM.from_config(config, dtype=work.dtype).eval().requires_grad_(False)
        prefix, base, tail, target = (torch.randint(shape.vocab_size, (length,)) for length in work.lengths)
    job = TokenLayout(prefix, tail, target)
    baseline = Baseline(model, job, work)
    theirs, batch = fastest_baseline(baseline, base, work)

    began = time.perf_counter()
    engine = Engine(Forward(model), job, "triton", None)
    print(f"{name}: compiled and self-checked in {time.perf_counter() - began:.1f} s")
    candidates = draw(engine, work, base)
    expected = baseline.losses(candidates, work.batches[0])
    error = float((engine.losses(base, candidates) - expected).abs().max())
    regret = float(expected[engine.best(base, candidates)[0]] - expected.min())
    print(f"{name}: losses differ by at most {error:.2g}; our winner is {regret:.2g} above the baseline's")

    def counted_step(base: Tensor) -> Tensor:
        with count_flops():
            return our_step(engine, work, base)

    rows = {
        f"transformers, batch {batch}": theirs,
        "flashgcg": measure(partial(our_step, engine, work), base, work.repeats),
        "flashgcg, counting FLOPs": measure(counted_step, base, work.repeats),
    }
    print(f"{name:28}{'s a step':>10}{'ratio':>8}{'TFLOP':>10}{'TFLOP/s':>10}{'peak GB':>9}")
    for side, (seconds, flops, peak) in rows.items():
        rates = f"{theirs.seconds / seconds:8.2f}{flops / 1e12:10.3g}{flops / seconds / 1e12:10.3g}"
        print(f"{side:28}{seconds:10.3f}{rates}{peak:9.1f}")
    return error <= tolerance(work.dtype) and regret <= tolerance(work.dtype)


if __name__ == "__main__":
    warnings.simplefilter("error", flashgcg.FallbackWarning)
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU (times mean nothing here)"
    print(f"{flashgcg.__path__[0]} on {where}, CUDA extension: {'yes' if has_cuda_extension() else 'no'}")
    agreements = [compare(name) for name in sys.argv[1:]]
    sys.exit(None if all(agreements) else "The losses differ from transformers' by more than rounding.")
