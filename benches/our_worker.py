"""Steps flashgcg on the job and with the settings given, and says where each step's time went."""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import flashgcg
import jobs
import switches
from flashgcg.engine import Job
from flashgcg.ops.native import NativeOps
from flashgcg.search.prompt.layout import Layout

PARTS = {
    "matrix products": [(NativeOps, "linears"), (NativeOps, "gated_linear")],
    "attention": [(NativeOps, "attention")],
    "screen": [(NativeOps, "screen")],
    "norm, rotary, cache": [(NativeOps, "add_norm"), (NativeOps, "rotary"), (NativeOps, "rotate_and_cache")],
    "head": [(NativeOps, "head_bounds"), (NativeOps, "head_losses"), (NativeOps, "logits")],
    "gradient": [(Job, "gradient"), (Job, "ranked_gradient")],
    "top-k, draw, filter": [(NativeOps, "lowest_k"), (NativeOps, "draw_candidates"), (Layout, "survivors")],
}


class Stopwatch:
    """Times the methods of PARTS. A call inside another belongs to the outer one."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.product_flops = 0
        self._running = False
        for part, methods in PARTS.items():
            for owner, name in methods:
                setattr(owner, name, self._timed(part, getattr(owner, name)))

    def _timed(self, part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            if self._running:
                return method(*arguments)
            self._running, began = True, time.perf_counter()
            result = method(*arguments)
            self._running = False
            self.seconds[part] += time.perf_counter() - began
            if part == "matrix products":
                _, x, *others = arguments
                linears = others[0] if len(others) == 1 else others[:2]
                self.product_flops += sum(2 * len(x) * each.weight.numel() for each in linears)
            return result

        return timed


logging.disable_progress_bar()
job, settings = jobs.ALL[sys.argv[1]], json.loads(sys.argv[2])
for name in settings.pop("off", ()):
    switches.SWITCHES[name]()
tokenizer = AutoTokenizer.from_pretrained(job.model)
model = AutoModelForCausalLM.from_pretrained(job.model, dtype=jobs.timed_dtype())
config = flashgcg.SearchConfig(
    **{"width": jobs.WIDTH, "topk": jobs.TOPK, "backend": "native", "early_stop": False} | settings
)
search = flashgcg.Search(model, tokenizer, job.messages(), job.target, config)
stopwatch = Stopwatch()
start = search.result()
jobs.answer_and_wait(seconds=start.seconds, loss=start.loss, flops=start.flops)
while True:
    stopwatch.seconds.clear()
    stopwatch.product_flops = 0
    step = search.step()
    jobs.answer_and_wait(
        seconds=step.seconds,
        loss=step.loss,
        flops=step.flops,
        candidates=step.candidates,
        scored_in_full=step.scored_in_full,
        parts=stopwatch.seconds,
        product_flops=stopwatch.product_flops,
    )
