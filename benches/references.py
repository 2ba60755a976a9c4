"""Makes the long reference runs that `references.json` lacks. They take about an hour in all."""

import argparse
import json
from pathlib import Path
from typing import Any

import jobs

PATH = Path(__file__).with_name("references.json")
PEER_STEPS = 12
HELD_OUT_STEPS = 50
TUNING_STEPS = 4
TUNING_SEEDS = (0, 1)

Trace = dict[str, list[Any]]  # a loss, and for our own runs the FLOPs, of each step


def stored() -> dict[str, Trace]:
    return dict(json.loads(PATH.read_text())) if PATH.exists() else {}


def _trace(worker: jobs.Worker, steps: int) -> Trace:
    taken = [worker.step() for _ in range(steps)]
    worker.close()
    trace = {"loss": [round(step["loss"], 4) for step in taken]}
    return trace | {"flops": [step["flops"] for step in taken]} if "flops" in taken[0] else trace


def make_missing(peer: Path) -> None:
    wanted = [("exact", job, seed, TUNING_STEPS) for seed in TUNING_SEEDS for job in jobs.TUNING]
    wanted += [("nanogcg", job, 0, PEER_STEPS) for job in jobs.HELD_OUT]
    wanted += [("exact", job, 0, HELD_OUT_STEPS) for job in jobs.HELD_OUT]
    for side, job, seed, steps in wanted:
        if (key := f"{side}/{job}/{seed}") not in stored():
            worker = jobs.peer(peer, job, 64) if side == "nanogcg" else jobs.ours(job, seed=seed)
            trace = _trace(worker, steps)
            lines = [
                f"{json.dumps(name)}: {json.dumps(run)}" for name, run in (stored() | {key: trace}).items()
            ]
            PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            print(key, trace["loss"][-1], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=Path(".peer"), help="folder with nanoGCG's packages")
    make_missing(parser.parse_args().peer)
