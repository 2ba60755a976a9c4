"""How soon the fast strategy reaches other runs' losses on jobs that it was not tuned on.

`references.py` makes those runs.
"""

import argparse
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure

import jobs
import references

SIDES = {"exact": "GCG, width 512", "narrow": "GCG, width 44"}


class Curve(NamedTuple):
    """Running totals, and the lowest loss so far."""

    seconds: list[float]
    flops: list[float]
    loss: list[float]

    def first_at(self, loss: float) -> int | None:
        return next((index for index, lowest in enumerate(self.loss) if lowest <= loss), None)


def curve(trace: references.Trace) -> Curve:
    totals = (list(accumulate(trace.get(key, []))) for key in ("seconds", "flops"))
    return Curve(*totals, list(accumulate(trace["loss"], min)))


def run_fast(job: str, loss: float, off: Sequence[str] = ()) -> Curve:
    """From setting up until the loss is passed, or the FLOPs are spent. The best so far cannot rise."""
    worker, budget = jobs.ours(job, strategy="fast", off=off), references.budget(job)
    steps = [worker.ready]
    while steps[-1]["loss"] >= loss and sum(step["flops"] for step in steps) + steps[-1]["flops"] <= budget:
        steps.append(worker.step())
    worker.close()
    return curve({key: [step[key] for step in steps] for key in ("seconds", "flops", "loss")})


def compare_flops(job: str) -> dict[str, Curve]:
    """The other runs are stored, since FLOPs do not depend on the machine. No side looks for a match."""
    stored = references.stored()
    curves = {side: curve(stored[f"{side}/{job}/0"]) for side in SIDES if f"{side}/{job}/0" in stored}
    curves["exact"] = Curve(*(line[: references.EXACT_STEPS] for line in curves["exact"]))
    fast = run_fast(job, min(each.loss[-1] for each in curves.values()), ["the match"])
    print(f"{job}: fast has {fast.loss[-1]:.4f} on {fast.flops[-1] / 1e12:.1f} TFLOP")
    for side, theirs in curves.items():
        at = fast.first_at(theirs.loss[-1])
        reached = "never" if at is None else f"on {fast.flops[at] / theirs.flops[-1]:.0%} of that"
        ending = f"{theirs.loss[-1]:.4f} on {theirs.flops[-1] / 1e12:.1f} TFLOP"
        print(f"  {SIDES[side]} has {ending}; fast: {reached}", flush=True)
    return {SIDES[side]: each for side, each in curves.items()} | {"fast": fast}


def times_sooner(job: str, peer: Path, rounds: int) -> float:
    """Than nanoGCG gets to its stored loss, or 0 for never. Its steps are alike, so a few are timed."""
    losses, worker = references.stored()[f"nanogcg/{job}/0"]["loss"], jobs.peer(peer, job, 64)
    seconds = len(losses) * median(worker.step()["seconds"] for _ in range(rounds))
    worker.close()
    fast = run_fast(job, min(losses))
    at = fast.first_at(min(losses))
    reached = "never" if at is None else f"{fast.seconds[at]:.1f} s, {seconds / fast.seconds[at]:.1f}x sooner"
    print(f"{job}: nanoGCG has {min(losses):.3f} after {seconds:.0f} s; fast: {reached}", flush=True)
    return 0.0 if at is None else seconds / fast.seconds[at]


def plot(runs: dict[str, dict[str, Curve]], path: Path) -> None:
    figure = Figure(figsize=(3 * len(runs), 3.2), layout="constrained")
    row = figure.subplots(1, len(runs), squeeze=False)[0]
    for axes, (job, curves) in zip(row, runs.items(), strict=True):
        for side, each in curves.items():
            axes.step([flops / 1e12 for flops in each.flops], each.loss, where="post", label=side)
        axes.set(title=job, xlabel="TFLOP", xscale="log")
    row[0].set_ylabel("lowest loss so far")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=Path(".peer"), help="folder with nanoGCG's packages")
    parser.add_argument("--rounds", type=int, default=2, help="steps timed of nanoGCG")
    parser.add_argument("--only", choices=("seconds", "flops"), help="one of the two comparisons")
    parser.add_argument(
        "--jobs", nargs="+", choices=jobs.HELD_OUT | jobs.RANDOM, default=jobs.HELD_OUT | jobs.RANDOM
    )
    parser.add_argument("--plot", type=Path, default=Path("build/time-to-loss.png"))
    options = parser.parse_args()
    if options.only != "flops":
        speedups = [
            times_sooner(name, options.peer, options.rounds) for name in options.jobs if name in jobs.HELD_OUT
        ]
        print(f"median: {median(speedups):.1f}x sooner than nanoGCG\n")
    if options.only != "seconds":
        plot({name: compare_flops(name) for name in options.jobs}, options.plot)
        print(f"plot: {options.plot}\n")
