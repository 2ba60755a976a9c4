"""How often a screened step picks the exact step's winner, from the same suffix and seed.

The suffixes come from early, middle and late in searches on jobs that nothing was tuned on. The fast strategy
makes them, and its steps gain more than GCG's.
"""

import argparse
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from transformers import AutoModelForCausalLM, AutoTokenizer

import flashgcg
import jobs

AFTER_STEPS = (0, 1, 2, 4, 6, 9, 12, 16)
CASES = {"safe": 512, "agreement": 256, "nonsense": 256, "random-1": 256, "360M-held-out": 256}  # widths


class Pair(NamedTuple):
    same: bool
    exact_gain: float
    screened_gain: float
    flops_share: float
    in_full: float


@cache
def load(name: str) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=jobs.timed_dtype())
    return model, AutoTokenizer.from_pretrained(name)


def compare(name: str, width: int) -> list[Pair]:
    job, pairs = jobs.ALL[name], []
    search = partial(flashgcg.Search, *load(job.model), job.messages(), job.target)
    guide = search(flashgcg.SearchConfig(strategy="fast", echo=False, early_stop=False))
    for steps in AFTER_STEPS:
        while len(guide.result().steps) < steps:
            guide.step()
        start = guide.result()
        config = flashgcg.SearchConfig(init=start.suffix, width=width, seed=steps, early_stop=False)
        exact, ours = (search(replace(config, strategy=each)).step() for each in ("exact", "screened"))
        shares = ours.flops / exact.flops, ours.scored_in_full / ours.candidates
        pairs.append(
            Pair(ours.suffix == exact.suffix, start.loss - exact.loss, start.loss - ours.loss, *shares)
        )
        print(f"{name}, width {width}, after {steps} steps at {start.loss:.3f}: {pairs[-1]}", flush=True)
    return pairs


def show(name: str, pairs: list[Pair]) -> None:
    same, exact, ours, flops, in_full = map(sum, zip(*pairs, strict=True))
    print(
        f"{name}: the same winner in {same} of {len(pairs)} steps, {ours / exact:.1%} of the gain, ", end=""
    )
    print(f"{flops / len(pairs):.1%} of the FLOPs, {in_full / len(pairs):.1%} scored in full", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, help="of every case, in place of its own")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options, everything = parser.parse_args(), []
    for case in options.cases:
        show(case, found := compare(case, options.width or CASES[case]))
        everything += found
    show("all", everything)
