"""Time and peak memory against width on the standard job, each width in a process of its own."""

import argparse
from statistics import median

import jobs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--widths", type=int, nargs="+", default=[512, 1280, 5120])
parser.add_argument("--rounds", type=int, default=2)
options = parser.parse_args()

workers = {width: jobs.ours("standard", width=width) for width in options.widths}
for _ in range(options.rounds):
    for worker in workers.values():
        worker.step()
print(f"{'width':>8}{'distinct':>10}{'s a step':>10}{'ms a candidate':>16}{'peak MB':>10}")
for width, worker in workers.items():
    worker.close()
    seconds, scored = (median(step[key] for step in worker.steps) for key in ("seconds", "candidates"))
    peak = worker.steps[-1]["peak_mb"]
    print(f"{width:8}{scored:10.0f}{seconds:10.2f}{1000 * seconds / scored:16.1f}{peak:10.0f}")
