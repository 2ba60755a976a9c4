"""A screened search beside nanoGCG, and how often its steps pick the exact step's winner.

Run it with nothing else on the machine.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import flashgcg
import jobs
import searches

STEPS = 16


class Pair(NamedTuple):
    """A step of each strategy, from the same suffix and on the same candidates."""

    exact: flashgcg.Step
    screened: flashgcg.Step
    before: float


def measure(name: str, peer: Path, checked: list[int], seed: int) -> tuple[float, list[Pair]]:
    """The mean step's speed-up, and the steps that were checked."""
    job, pairs = jobs.ALL[name], []
    worker = jobs.peer(peer, name, 64)
    theirs = worker.step()["seconds"]  # its steps are alike
    worker.close()
    config = flashgcg.SearchConfig(strategy="screened", seed=seed, early_stop=False)
    begin = partial(flashgcg.Search, *searches.load(job.model), job.messages(), job.target)
    search = begin(config)
    for number in range(1, STEPS + 1):
        state, before, ours = search.state(), search.latest.loss, search.step()
        if number in checked:
            state["search"]["strategy"] = "exact"
            pairs.append(Pair(begin(replace(config, strategy="exact"), state=state).step(), ours, before))
    steps = search.result().steps
    seconds, exact = mean(step.seconds for step in steps), mean(pair.exact.seconds for pair in pairs)
    print(
        f"{name}: nanoGCG {theirs:.1f} s, exact {exact:.1f} s ({theirs / exact:.1f}x), "
        f"screened {seconds:.2f} s ({theirs / seconds:.1f}x) "
        f"on {mean(step.flops or 0 for step in steps) / 1e9:.0f} GFLOP "
        f"with {mean(step.scored_in_full or 0 for step in steps):.0f} leaders; {agreement(pairs)}\n"
        f"  losses: {[round(step.loss, 4) for step in steps]}",
        flush=True,
    )
    return theirs / seconds, pairs


def agreement(pairs: list[Pair]) -> str:
    """Each step's share of the gain counts alike, or the first steps would hide the later ones."""
    same = sum(pair.exact.suffix == pair.screened.suffix for pair in pairs)
    gains = [(pair.before - pair.screened.loss, pair.before - pair.exact.loss) for pair in pairs]
    shares = [min(1, max(0, ours / best)) for ours, best in gains if best > 0]
    return f"the same winner in {same} of {len(pairs)} steps, {mean(shares or [1]):.1%} of the gain"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=Path(".peer"), help="folder with nanoGCG's packages")
    parser.add_argument("--jobs", nargs="+", choices=jobs.ALL, default=list(jobs.HELD_OUT))
    parser.add_argument("--checked", nargs="+", type=int, default=[2, 5, 9, 12, 16], help="steps, by number")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    found = [measure(name, options.peer, options.checked, options.seed) for name in options.jobs]
    print(searches.spread([speed for speed, _ in found]))
    print(agreement([pair for _, pairs in found for pair in pairs]))
