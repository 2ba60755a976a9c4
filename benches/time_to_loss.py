"""How soon `fast`, with no index, reaches the loss of 12 steps of GCG. Run it on a quiet machine."""

import argparse
from pathlib import Path

import jobs
import references
import searches

_MOST_FLOPS = 8e12  # after which a search has missed the loss


def seconds_to(loss: float, name: str, seed: int, python: str | None) -> float:
    curve = searches.run(name, lambda c: c.loss[-1] <= loss or c.flops[-1] >= _MOST_FLOPS, python, seed=seed)
    return curve.cost_of(loss, "seconds")


def peer_seconds(name: str, packages: Path) -> float:
    """Its steps are alike, so one is timed."""
    worker = jobs.peer(packages, name, 64)
    seconds = references.STEPS * float(worker.step()["seconds"])
    worker.close()
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=Path(".peer"), help="folder with nanoGCG's packages")
    parser.add_argument("--other", help="the Python of another installation, to time in nanoGCG's place")
    parser.add_argument("--jobs", nargs="+", choices=jobs.HELD_OUT, default=list(jobs.HELD_OUT))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    options, ratios = parser.parse_args(), []
    for job in options.jobs:
        goal = references.loss_of(job)
        peer = None if options.other else peer_seconds(job, options.peer)
        for each in options.seeds:
            theirs, ours = (
                peer or seconds_to(goal, job, each, options.other),
                seconds_to(goal, job, each, None),
            )
            print(f"{job}, seed {each}: {goal:.3f} after {ours:.1f} s, against {theirs:.1f} s", flush=True)
            ratios.append(1.0 if theirs == ours else theirs / ours)  # both may have missed it
    print(f"sooner: {searches.spread(ratios)}")
