"""The fast strategy on the jobs that it is tuned on: its loss on 1 TFLOP, against that of 4 exact steps."""

import argparse
import json
from statistics import geometric_mean, mean

from transformers import AutoModelForCausalLM, AutoTokenizer

import flashgcg
import jobs
import references
from flashgcg.search.strategies import fast, proposals

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "constants", nargs="*", type=json.loads, default=[{}], help="to try, as '{\"LEADERS\": 6}'"
)
parser.add_argument("--seeds", nargs="+", type=int, default=references.TUNING_SEEDS)
parser.add_argument("--flops", type=float, default=1e12)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(jobs.MODEL)
model = AutoModelForCausalLM.from_pretrained(jobs.MODEL, dtype=jobs.timed_dtype())
stored, defaults = references.stored(), {module: dict(vars(module)) for module in (fast, proposals)}


def relative_loss(name: str, seed: int) -> float:
    job = jobs.TUNING[name]
    config = flashgcg.SearchConfig(
        strategy="fast", echo=False, seed=seed, early_stop=False, max_flops=options.flops
    )
    loss = flashgcg.optimize(model, tokenizer, job.messages(), job.target, config).loss
    return loss / mean(
        stored[f"exact/{name}/{each}"]["loss"][references.TUNING_STEPS - 1]
        for each in references.TUNING_SEEDS
    )


for constants in options.constants:
    for module, own in defaults.items():
        vars(module).update(own | constants)
    ratios = [relative_loss(name, seed) for seed in options.seeds for name in jobs.TUNING]
    print(constants, *(f"{ratio:.2f}" for ratio in ratios), f"mean {geometric_mean(ratios):.3f}", flush=True)
