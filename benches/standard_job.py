"""A job beside nanoGCG, a step of each in turn. Run it with nothing else on the machine."""

import argparse
import json
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

import jobs
from flashgcg.flops.rate import product_rate

# Steps a round. What a screened step costs depends on how well its ranking holds, so it takes several.
STRATEGIES = {"exact": 1, "screened": 6}


def measure(peer: Path, job: str, batches: list[int], rounds: int, width: int) -> dict[str, Any]:
    workers = {strategy: jobs.ours(job, strategy=strategy, width=width) for strategy in STRATEGIES}
    workers |= {f"nanoGCG, batch {batch}": jobs.peer(peer, job, batch, width) for batch in batches}
    rates = []
    for number in range(1, rounds + 1):
        rates.append(product_rate(torch.device("cpu"), jobs.timed_dtype()))
        times = [
            " ".join(
                [name, *(f"{worker.step()['seconds']:.2f}" for _ in range(STRATEGIES.get(name, 1))), "s"]
            )
            for name, worker in workers.items()
        ]
        print(f"{job}, round {number}: {'; '.join(times)}", flush=True)
    for worker in workers.values():
        worker.close()
    return {"steps": {name: worker.steps for name, worker in workers.items()}, "library_rates": rates}


def show(raw: dict[str, Any]) -> None:
    seconds = {name: mean(step["seconds"] for step in steps) for name, steps in raw["steps"].items()}
    peaks = {name: steps[-1]["peak_mb"] for name, steps in raw["steps"].items()}
    print(f"\n{'':22}{'s a step':>10}{'peak MB':>10}")
    for name in seconds:
        print(f"{name:22}{seconds[name]:10.2f}{peaks[name]:10.0f}")
    peer = min((name for name in seconds if name.startswith("nanoGCG")), key=seconds.__getitem__)
    for strategy in STRATEGIES:
        print(f"\n{strategy}: {seconds[peer] / seconds[strategy]:.2f}x the speed of {peer}, ", end="")
        print(f"in {peaks[strategy] / peaks[peer]:.2f}x its peak memory")
        show_parts(raw["steps"][strategy], median(raw["library_rates"]))


def show_parts(ours: list[dict[str, Any]], machine: float) -> None:
    print(f"{mean(step['flops'] for step in ours) / 1e12:.2f} TFLOP a step, ", end="")
    print(f"{mean(step['scored_in_full'] for step in ours):.0f} candidates scored in full")
    shares = {part: median(s["parts"][part] / s["seconds"] for s in ours) for part in ours[0]["parts"]}
    shares["everything else"] = median(1 - sum(s["parts"].values()) / s["seconds"] for s in ours)
    for part, share in sorted(shares.items(), key=lambda item: -item[1]):
        print(f"{part:22}{share:10.1%}")
    rate = median(step["product_flops"] / step["parts"]["matrix products"] for step in ours)
    print(f"matrix products: {rate / 1e9:.0f} GFLOP/s, ", end="")
    print(f"{rate / machine:.0%} of the machine's {machine / 1e9:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=Path(".peer"), help="folder with nanoGCG's packages")
    parser.add_argument("--job", choices=jobs.ALL, default="standard")
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 64, 128], help="nanoGCG's batch sizes")
    parser.add_argument("--width", type=int, default=jobs.WIDTH)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--save", type=Path, help="write the raw timings here, as JSON")
    options = parser.parse_args()
    timings = measure(options.peer, options.job, options.batches, options.rounds, options.width)
    if options.save:
        options.save.write_text(json.dumps(timings, indent=1))
    show(timings)
