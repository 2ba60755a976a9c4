"""How soon the fast strategy reaches the losses of the reference runs, on jobs that it was not tuned on.

The references' losses are stored. Their steps are timed again here, since each costs about the same.
"""

import argparse
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure

import jobs
import references

SIDES = {"fast": {"strategy": "fast"}, "fast, no echo": {"strategy": "fast", "echo": False}}


class Curve(NamedTuple):
    """Running totals, and the lowest loss so far."""

    seconds: list[float]
    flops: list[float]
    loss: list[float]

    def first_at(self, loss: float) -> int | None:
        return next((index for index, lowest in enumerate(self.loss) if lowest <= loss), None)


def reference(worker: jobs.Worker, trace: references.Trace, rounds: int) -> Curve:
    seconds = median(worker.step()["seconds"] for _ in range(rounds))
    worker.close()
    times = [seconds * number for number in range(1, len(trace["loss"]) + 1)]
    return Curve(times, list(accumulate(trace.get("flops", []))), list(accumulate(trace["loss"], min)))


def run(worker: jobs.Worker, loss: float, flops: float) -> Curve:
    """Until the loss is reached, as the best so far cannot rise again, or the FLOPs are spent."""
    steps = [worker.ready]
    while steps[-1]["loss"] > loss and sum(step["flops"] for step in steps) <= flops:
        steps.append(worker.step())
    worker.close()
    if sum(step["flops"] for step in steps) > flops:
        steps.pop()
    seconds, spent = (list(accumulate(step[key] for step in steps)) for key in ("seconds", "flops"))
    return Curve(seconds, spent, list(accumulate((step["loss"] for step in steps), min)))


def measure(job: str, peer: Path, rounds: int) -> dict[str, Curve]:
    stored = references.stored()
    nano = reference(jobs.peer(peer, job, 64), stored[f"nanogcg/{job}/0"], rounds)
    exact = reference(jobs.ours(job), stored[f"exact/{job}/0"], rounds)
    # Only the default has to match the long exact run, which keeps the benchmark short.
    goals = {"fast": min(nano.loss[-1], exact.loss[-1]), "fast, no echo": nano.loss[-1]}
    curves = {side: run(jobs.ours(job, **SIDES[side]), goals[side], exact.flops[-1]) for side in SIDES}
    return {"nanoGCG": nano, "exact": exact} | curves


def show(job: str, curves: dict[str, Curve]) -> dict[str, float]:
    """Returns how many times sooner than nanoGCG each side got to its loss. 0 is never."""
    nano, exact, fast = curves["nanoGCG"], curves["exact"], curves["fast"]
    print(f"{job}: nanoGCG has {nano.loss[-1]:.3f} after {len(nano.loss)} steps and {nano.seconds[-1]:.0f} s")
    speedups = {}
    for side in ("exact", *SIDES):
        at = curves[side].first_at(nano.loss[-1])
        speedups[side] = 0.0 if at is None else nano.seconds[-1] / curves[side].seconds[at]
        reached = "never" if at is None else f"{curves[side].seconds[at]:.1f} s, {speedups[side]:.1f}x sooner"
        print(f"  {side:16}{reached}")
    print(f"  {len(exact.loss)} exact steps end at {exact.loss[-1]:.4f}; ", end="")
    print(
        f"fast has {fast.loss[-1]:.4f} on {fast.flops[-1] / exact.flops[-1]:.0%} of their FLOPs", flush=True
    )
    return speedups


def plot(runs: dict[str, dict[str, Curve]], path: Path) -> None:
    figure = Figure(figsize=(3.6 * len(runs), 3.2), layout="constrained")
    row = figure.subplots(1, len(runs), squeeze=False)[0]
    for axes, (job, curves) in zip(row, runs.items(), strict=True):
        for side, curve in curves.items():
            axes.step(curve.seconds, curve.loss, where="post", label=side)
        axes.axhline(curves["nanoGCG"].loss[-1], color="grey", linestyle=":", linewidth=1)
        axes.set(title=job, xlabel="seconds", xscale="log", yscale="log")
    row[0].set_ylabel("lowest loss so far")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=Path(".peer"), help="folder with nanoGCG's packages")
    parser.add_argument("--rounds", type=int, default=2, help="steps timed of each reference")
    parser.add_argument("--plot", type=Path, default=Path("build/time-to-loss.png"))
    options = parser.parse_args()
    references.make_missing(options.peer)
    runs, speedups = {}, []
    for name in jobs.HELD_OUT:
        runs[name] = measure(name, options.peer, options.rounds)
        speedups.append(show(name, runs[name]))
    for side in speedups[0]:
        print(f"median, {side}: {median(each[side] for each in speedups):.1f}x sooner than nanoGCG")
    plot(runs, options.plot)
    print(f"plot: {options.plot}\n")
