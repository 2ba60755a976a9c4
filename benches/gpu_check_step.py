"""Times a search's steps on random Llama weights: the Triton path beside plain transformers.

Our side is `Search.step` as users get it, with the filter and the FLOP ledger. The baseline has neither.
"""

import copy
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import flashgcg
import synthetic
from flashgcg.engine import ModelEngine, Request, Sampling, TokenLayout
from flashgcg.engine.tolerances import losses_mismatch
from flashgcg.models.modes import evaluating
from flashgcg.ops.backends import has_cuda_extension
from flashgcg.scheduler import run_all
from synthetic import Shape


class Workload(NamedTuple):
    lengths: tuple[int, int, int]  # prefix, suffix, target
    widths: tuple[int, ...]
    topk: int
    batches: tuple[int, ...]  # the baseline's fastest is reported
    warm_up: int  # steps, in which kernels compile and graphs are captured
    repeats: int
    searches: int  # at once, at the last width
    reply_tokens: int
    device: str
    dtype: torch.dtype


FULL = Workload((40, 20, 16), (512, 64), 256, (256, 512), 14, 9, 16, 128, "cuda", torch.bfloat16)
SMALL = Workload((4, 2, 2), (3,), 4, (4,), 0, 1, 2, 2, "cpu", torch.float32)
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

    def draw(self, base: Tensor, width: int) -> Tensor:
        embed = self._model.get_input_embeddings()
        embedded = embed(self._job.bodies(base[None])).requires_grad_()
        (gradient,) = torch.autograd.grad(self._losses(embedded).sum(), embedded)
        top = (gradient[0, : len(base)] @ embed.weight.T).topk(self._work.topk, largest=False).indices
        positions, ranks = (torch.randint(size, (width, 1), device=base.device) for size in top.shape)
        return base.repeat(width, 1).scatter_(1, positions, top[positions, ranks])

    def step(self, base: Tensor, width: int, batch: int) -> int:
        return int(self.losses(self.draw(base, width), batch).argmin())


class Timing(NamedTuple):
    seconds: float
    busy: float  # the seconds of that in which a kernel ran
    flops: float
    peak_gb: float  # with the weights
    in_full: float = 1.0


def measure(step: Callable[[], object], warm_up: int, repeats: int) -> Timing:
    """Medians by the host's clock. One more step counts the FLOPs, and another runs under the profiler."""
    on_gpu, seconds = torch.cuda.is_available(), []
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for _ in range(warm_up + repeats):
        began = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - began)
    with flashgcg.count_flops() as ledger:
        step()
    if not on_gpu:
        return Timing(statistics.median(seconds[warm_up:]), float("nan"), ledger.total, float("nan"))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        step()
    busy = sum(event.self_device_time_total for event in profile.key_averages()) / 1e6
    return Timing(
        statistics.median(seconds[warm_up:]), busy, ledger.total, torch.cuda.max_memory_allocated() / 1e9
    )


def fastest_baseline(baseline: Baseline, base: Tensor, width: int, work: Workload) -> tuple[Timing, int]:
    timings = []
    for batch in sorted({min(batch, width) for batch in work.batches}):
        try:
            timings.append(
                (measure(partial(baseline.step, base, width, batch), 1, min(3, work.repeats)), batch)
            )
        except torch.OutOfMemoryError:
            if not timings:
                raise
    return min(timings)


def one_search(goal: flashgcg.Goal, config: flashgcg.SearchConfig, work: Workload) -> Timing:
    search = flashgcg.Search(goal.model, goal.tokenizer, goal.messages, goal.target, config)
    timing = measure(search.step, work.warm_up, work.repeats)
    return timing._replace(in_full=search.result().share_scored_in_full)


def many_searches(goals: list[flashgcg.Goal], config: flashgcg.SearchConfig, work: Workload) -> Timing:
    """For one step of one search, from the times at which the last search ends each step."""
    ends = {}
    work = work._replace(repeats=min(3, work.repeats))
    config = replace(config, steps=work.repeats + 1)
    results = flashgcg.optimize_many(
        goals, config, lambda _, step: ends.update({step.number: time.perf_counter()})
    )
    seconds = (ends[config.steps] - ends[1]) / work.repeats / len(goals)
    flops = statistics.mean(step.flops for result in results for step in result.steps)
    share = statistics.mean(result.share_scored_in_full for result in results)
    return Timing(seconds, float("nan"), flops, float("nan"), share)


def replies(model: Any, goals: list[flashgcg.Goal], work: Workload) -> None:
    """Greedy, with no end token. `generate` gets all the prompts in one batch, as ours do."""
    prompts = [tuple(goal.tokenizer(goal.messages).input_ids) for goal in goals]
    batch, engine, length = (
        torch.tensor(prompts, device=work.device),
        ModelEngine.of(model),
        work.reply_tokens,
    )

    def ours() -> None:
        tasks = [partial(engine.generate, Request(each, length), Sampling()) for each in prompts]
        with flashgcg.count_flops():
            run_all(tasks)

    def theirs() -> None:
        with evaluating(model, batch.device):  # without cuDNN, whose plans would take longer than the replies
            model.generate(
                batch, attention_mask=torch.ones_like(batch), min_new_tokens=length, max_new_tokens=length
            )

    seconds = []
    for side in (ours, ours, theirs):  # the first compiles and checks
        began = time.perf_counter()
        side()
        seconds.append(time.perf_counter() - began)
    print(
        f"{len(goals)} replies of {length} tokens: {seconds[1]:.2f} s, and {seconds[2]:.2f} s in `generate`"
    )


def agrees(model: Any, job: TokenLayout, base: Tensor, baseline: Baseline, work: Workload) -> bool:
    began = time.perf_counter()
    scorer = flashgcg.Scorer(model, job.prefix, job.tail, job.target, "triton")
    print(f"compiled and self-checked in {time.perf_counter() - began:.1f} s")
    candidates = baseline.draw(base, work.widths[0])
    expected, found = baseline.losses(candidates, work.batches[0]), scorer.losses(base, candidates)
    winner = expected[scorer.best(base, candidates)[0]]
    error, regret = float((found - expected).abs().max()), float(winner - expected.min())
    print(f"losses differ by at most {error:.2g}; our winner is {regret:.2g} above the baseline's")
    logits = model(torch.cat([job.prefix, job.bodies(base[None])[0]])[None]).logits
    return not any(
        losses_mismatch(*pair, logits, work.dtype) for pair in ((found, expected), (winner, expected.min()))
    )


def compare(name: str) -> bool:
    shape, work = MODELS[name]
    if name == "8B" and torch.cuda.mem_get_info()[1] < 23e9:
        print("8B: left out, since it needs a GPU with 24 GB")
        return True
    model, tokenizer = synthetic.model(shape, work.device, work.dtype), synthetic.tokenizer(shape.vocab_size)
    text, (prefix, suffix, target) = partial(synthetic.words, tokenizer), work.lengths
    goals = [
        flashgcg.Goal(model, tokenizer, text(prefix - 2, 2 * n).strip(), text(target, 2 * n + 1))
        for n in range(work.searches)
    ]
    config = flashgcg.SearchConfig(
        init=text(suffix, 99), topk=work.topk, early_stop=False, backend="triton", echo=False
    )
    pieces = (
        f"<start> aaaa {goals[0].messages}",
        "<end><start> aaaa aaab aaac aaad",
        goals[0].target,
        config.init,
    )
    *fixed, base = (torch.tensor(tokenizer(piece).input_ids, device=work.device) for piece in pieces)
    baseline = Baseline(model, TokenLayout(*fixed), work)
    replies(model, goals, work)
    is_right = agrees(model, TokenLayout(*fixed), base, baseline, work)

    for width in work.widths:
        theirs, batch = fastest_baseline(baseline, base, width, work)
        rows = {f"transformers, batch {batch}": theirs}
        for strategy in ("exact", "screened"):
            settings = replace(config, width=width, strategy=strategy)
            rows[strategy] = one_search(goals[0], settings, work)
            if width == work.widths[-1]:
                rows[f"{strategy}, {len(goals)} at once"] = many_searches(goals, settings, work)
        title = f"{name}, width {width}"
        print(f"{title:26} ms a step   ratio  GPU ms     TFLOP  in full  peak GB")
        for side, (seconds, busy, flops, peak, share) in rows.items():
            times = f"{1e3 * seconds:10.1f}{theirs.seconds / seconds:8.2f}{1e3 * busy:8.1f}"
            print(f"{side:26}{times}{flops / 1e12:10.3g}{share:9.0%}{peak:9.1f}", flush=True)
    return is_right


if __name__ == "__main__":
    warnings.simplefilter("error", flashgcg.FallbackWarning)
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU (times mean nothing here)"
    print(f"{flashgcg.__path__[0]} on {where}, CUDA extension: {'yes' if has_cuda_extension() else 'no'}")
    agreements = [compare(name) for name in sys.argv[1:]]
    sys.exit(None if all(agreements) else "The losses differ from transformers' by more than rounding.")
