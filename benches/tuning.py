"""The fast strategy's loss on the jobs that it is tuned on. Tokens that spell the target are banned."""

import argparse
import json
from statistics import geometric_mean

import flashgcg
import jobs
import searches
from flashgcg.search.strategies import fast, proposals, restarts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "constants", nargs="*", type=json.loads, default=[{}], help="to try, as '{\"LEADERS\": 6}'"
)
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
parser.add_argument("--flops", type=float, default=1.2e12)
parser.add_argument("--index", action="store_true")
options = parser.parse_args()

index = flashgcg.TokenIndex.load(searches.index_file(jobs.MODEL)) if options.index else None
defaults = {module: dict(vars(module)) for module in (fast, proposals, restarts)}


def loss(job: jobs.Job, seed: int) -> float:
    config = flashgcg.SearchConfig(
        strategy="fast",
        seed=seed,
        early_stop=False,
        max_flops=options.flops,
        banned_tokens=searches.spelling(job),
    )
    return flashgcg.optimize(*searches.load(job.model), job.messages(), job.target, config, index=index).loss


for constants in options.constants:
    for module, own in defaults.items():
        vars(module).update(own | constants)
    losses = [loss(job, seed) for seed in options.seeds for job in jobs.TUNING.values()]
    print(constants, *(f"{each:.2f}" for each in losses), f"mean {geometric_mean(losses):.3f}", flush=True)
