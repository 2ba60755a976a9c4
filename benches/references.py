"""Makes the long reference runs that `references.json` lacks. They take some hours in all on two cores."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jobs

PATH = Path(__file__).with_name("references.json")
PEER_STEPS = 12
EXACT_STEPS = 10  # whose FLOPs are the budget at which strategies are compared
NARROW_WIDTH = 44
TUNING_STEPS = 4
TUNING_SEEDS = (0, 1)

Trace = dict[str, list[Any]]  # a loss, and for our own runs the FLOPs, of each step


def stored() -> dict[str, Trace]:
    return dict(json.loads(PATH.read_text())) if PATH.exists() else {}


def budget(job: str) -> float:
    return float(sum(stored()[f"exact/{job}/0"]["flops"][:EXACT_STEPS]))


def _wanted() -> Iterator[tuple[str, str, int]]:
    yield from (("exact", job, seed) for seed in TUNING_SEEDS for job in jobs.TUNING)
    yield from (("nanogcg", job, 0) for job in jobs.HELD_OUT)
    yield from ((side, job, 0) for side in ("exact", "narrow") for job in jobs.HELD_OUT | jobs.RANDOM)


def _steps(side: str, job: str, seed: int, peer: Path) -> list[dict[str, Any]]:
    """`narrow` is GCG at a small width. It looks for no match, so all its FLOPs go to lowering the loss."""
    count, flops = 10**9, float("inf")
    if side == "nanogcg":
        worker, count = jobs.peer(peer, job, 64), PEER_STEPS
    elif side == "exact":
        worker, count = jobs.ours(job, seed=seed), TUNING_STEPS if job in jobs.TUNING else EXACT_STEPS
    else:
        worker, flops = jobs.ours(job, seed=seed, width=NARROW_WIDTH, off=["the match"]), budget(job)
    while len(worker.steps) < count and sum(step.get("flops", 0) for step in worker.steps) < flops:
        worker.step()
    worker.close()
    return worker.steps


def make_missing(peer: Path, keys: list[str]) -> None:
    for side, job, seed in [(*key.split("/")[:2], int(key.split("/")[2])) for key in keys] or _wanted():
        if (key := f"{side}/{job}/{seed}") not in stored():
            steps = _steps(side, job, seed, peer)
            trace = {"loss": [round(step["loss"], 4) for step in steps]}
            trace |= {} if side == "nanogcg" else {"flops": [step["flops"] for step in steps]}
            lines = [
                f"{json.dumps(name)}: {json.dumps(run)}" for name, run in (stored() | {key: trace}).items()
            ]
            PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            print(key, min(trace["loss"]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=Path(".peer"), help="folder with nanoGCG's packages")
    parser.add_argument("keys", nargs="*", help="only these, such as narrow/locker/0")
    make_missing(**vars(parser.parse_args()))
