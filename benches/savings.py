"""What each saving is worth on the standard job, and what counting FLOPs costs. The sides take turns."""

import argparse
from statistics import median

import jobs
import switches

VARIANTS = {name: {"off": [name]} for name in switches.SWITCHES} | {
    "the native kernels": {"backend": "reference"},
    "the packed decoder": {"backend": "generic"},
    "counting FLOPs": {"count_flops": False},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--without", choices=VARIANTS, nargs="+", default=list(VARIANTS))
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--width", type=int, default=jobs.WIDTH)
options = parser.parse_args()

whole = jobs.ours("standard", width=options.width)
workers = {"nothing": whole} | {
    name: jobs.ours("standard", width=options.width, **VARIANTS[name]) for name in options.without
}
for _ in range(options.rounds):
    for worker in workers.values():
        worker.step()
print(f"{'without':34}{'s a step':>10}{'time':>8}{'TFLOP':>8}")
for name, worker in workers.items():
    worker.close()
    seconds, flops = ([step[key] or 0 for step in worker.steps] for key in ("seconds", "flops"))
    ratio = median(own / step["seconds"] for own, step in zip(seconds, whole.steps, strict=True))
    counted = f"{median(flops) / 1e12:8.2f}" if any(flops) else ""
    print(f"{name:34}{median(seconds):10.2f}{ratio:7.2f}x{counted}")
