"""Makes the runs of GCG that `references.json` lacks. One of nanoGCG takes ten minutes on two cores."""

import argparse
import json
from pathlib import Path

import jobs

PATH = Path(__file__).with_name("references.json")
STEPS = 12
SIDES = ("nanogcg", "screened")  # the second stands in for the first, at a thirtieth of the time


def stored() -> dict[str, list[float]]:
    """The loss after each step, by side and job."""
    return dict(json.loads(PATH.read_text()))


def loss_of(job: str) -> float:
    runs = stored()
    return min(next(runs[key] for side in SIDES if (key := f"{side}/{job}") in runs))


def make(side: str, job: str, peer: Path) -> None:
    worker = jobs.peer(peer, job, 64) if side == "nanogcg" else jobs.search(job, strategy=side)
    losses = [round(worker.step()["loss"], 4) for _ in range(STEPS)]
    worker.close()
    runs = stored() | {f"{side}/{job}": losses}
    PATH.write_text(
        "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(runs[key])}" for key in runs) + "\n}\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=Path(".peer"), help="folder with nanoGCG's packages")
    parser.add_argument("--side", choices=SIDES, default="nanogcg")
    options = parser.parse_args()
    for name in jobs.HELD_OUT:
        if f"{options.side}/{name}" not in stored():
            make(options.side, name, options.peer)
