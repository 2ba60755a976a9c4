"""Table 1 of the Lattice Climber paper for BASE/3 and DV/3, with CPU time and measured FLOPs.

DATA holds test_1000.npz (x uint8 [N, 32, 32, 3] and y), baseline3.safetensors and dverge3.safetensors.
Each 100 images' result is saved as it finishes, and a second run goes on from there.
"""

import argparse
import itertools
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.stats import sem

import flashgcg
from dense_climber import dense_climber
from flashgcg.mixtures import ARC, EOLPGD, LOEPGD, LatticeClimber, Mixture
from resnet20 import load_members

MIXTURES = {"BASE/3": "baseline3.safetensors", "DV/3": "dverge3.safetensors"}
SHARD, BATCH = 100, 32


def attacked(attack, mixture, x, y, eps, **settings):
    return mixture.fooled(attack(mixture, eps, batch_size=BATCH, **settings)(x, y), y, batch_size=BATCH)


def dense(mixture, x, y, eps):
    batches = zip(x.split(BATCH), y.split(BATCH), strict=True)
    return torch.cat([dense_climber(mixture, *batch, eps, steps=50) for batch in batches])


ATTACKS = {
    "clean": lambda mixture, x, y, eps: mixture.fooled(x, y, batch_size=BATCH),
    "eol-pgd": partial(attacked, EOLPGD),
    "loe-pgd": partial(attacked, LOEPGD),
    # The paper's bound of 4 gradients for each member and round means 3 rivals.
    "arc": partial(attacked, ARC, steps=10, rivals=3),
    "lattice-climber": partial(attacked, LatticeClimber),
}
CONTROLS = {"arc-all-rivals": partial(attacked, ARC, steps=10), "dense-climber": dense}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, metavar="DATA")
parser.add_argument("--results", type=Path, default=Path("build/mixtures_cifar10.jsonl"))
parser.add_argument("--images", type=int, default=500, choices=range(SHARD, 1001, SHARD))
parser.add_argument("--mixtures", nargs="+", default=list(MIXTURES), choices=MIXTURES)
parser.add_argument("--eps", nargs="+", type=float, default=[0.01, 0.03])
parser.add_argument("--attacks", nargs="+", default=list(ATTACKS), choices=ATTACKS | CONTROLS)
options = parser.parse_args()

torch.set_num_threads(1)
with np.load(options.data / "test_1000.npz") as data:
    images, labels = torch.from_numpy(data["x"]).permute(0, 3, 1, 2) / 255, torch.from_numpy(data["y"])
options.results.parent.mkdir(parents=True, exist_ok=True)
options.results.touch()
saved = {tuple(record["key"]): record for record in map(json.loads, options.results.read_text().splitlines())}
with flashgcg.count_flops():
    torch.zeros(1)  # the first counted operator imports much of torch, which is no attack's time


def shard(name, mixture, eps, attack, first):
    key, rows = (name, eps, attack, first), slice(first, first + SHARD)
    if key not in saved:
        began = time.process_time()
        with flashgcg.count_flops() as ledger:
            fooled = (ATTACKS | CONTROLS)[attack](mixture, images[rows], labels[rows], eps)
        cost = {"seconds": time.process_time() - began, "flops": ledger.total, "unknown": ledger.unknown}
        saved[key] = {"key": key, "fooled": fooled.sum(1).tolist(), **cost}
        with options.results.open("a") as file:
            print(json.dumps(saved[key]), file=file)
    return saved[key]


print(
    f"{'mixture':8}{'eps':>6}  {'attack':16}{'accuracy':>9}{'± s.e.':>8}{'CPU s':>8}{'TFLOP':>8}  uncounted"
)
for name, eps in itertools.product(options.mixtures, options.eps):
    mixture, worst = Mixture(load_members(options.data / MIXTURES[name])), 1
    for attack in options.attacks:
        shards = [shard(name, mixture, eps, attack, first) for first in range(0, options.images, SHARD)]
        accuracy = 1 - np.concatenate([each["fooled"] for each in shards]) / len(mixture.members)
        worst = np.minimum(worst, accuracy)
        seconds, flops = (sum(each[cost] for each in shards) for cost in ("seconds", "flops"))
        unknown = ", ".join(sorted({operator for each in shards for operator in each["unknown"]})) or "none"
        print(
            f"{name:8}{eps:6}  {attack:16}{accuracy.mean():9.1%}{sem(accuracy):8.1%}"
            f"{seconds:8.0f}{flops / 1e12:8.2f}  {unknown}",
            flush=True,
        )
    print(f"{name:8}{eps:6}  {'worst case':16}{worst.mean():9.1%}")
