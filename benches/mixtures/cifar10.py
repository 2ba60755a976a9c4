"""Table 1 of the Lattice Climber paper for BASE/3 and DV/3, with CPU time and measured FLOPs.

DATA holds test_1000.npz (x uint8 [N, 32, 32, 3] and y), baseline3.safetensors and dverge3.safetensors.
Each 100 images' result is saved as it finishes, and a second run goes on from there. Delete the results
file after a change to an attack.
"""

import argparse
import ctypes
import itertools
import json
import platform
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

IMAGES = "test_1000.npz"
MIXTURES = {"BASE/3": "baseline3.safetensors", "DV/3": "dverge3.safetensors"}
SHARD, BATCH = 100, 32

PAPER_COLUMNS = ("clean", "eol-pgd", "arc", "lattice-climber")
PAPER = {
    ("BASE/3", 0.01): (91.8, 15.0, 4.3, 1.7),
    ("BASE/3", 0.03): (91.8, 0.1, 0.2, 0.0),
    ("DV/3", 0.01): (89.8, 52.6, 44.4, 31.2),
    ("DV/3", 0.03): (89.8, 39.2, 5.8, 1.9),
}


def attacked(attack, mixture, x, y, eps, **settings):
    return mixture.fooled(attack(mixture, eps, batch_size=BATCH, **settings)(x, y), y, batch_size=BATCH)


def dense(mixture, x, y, eps):
    batches = zip(x.split(BATCH), y.split(BATCH), strict=True)
    return torch.cat([dense_climber(mixture, *batch, eps, steps=50) for batch in batches])


ATTACKS = {
    "clean": lambda mixture, x, y, eps: mixture.fooled(x, y, batch_size=BATCH),
    "eol-pgd": partial(attacked, EOLPGD),
    "arc": partial(attacked, ARC, steps=10),
    "lattice-climber": partial(attacked, LatticeClimber),
}
EXTRAS = {
    "loe-pgd": partial(attacked, LOEPGD),
    "arc-constant": partial(attacked, ARC, steps=10, schedule="constant"),
    "dense-climber": dense,
}


def keep_freed_memory():
    """glibc would otherwise return each layer's output to the system, and fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


class Shards:
    def __init__(self, data, results):
        with np.load(data / IMAGES) as arrays:
            self.x = torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2) / 255
            self.y = torch.from_numpy(arrays["y"])
        results.parent.mkdir(parents=True, exist_ok=True)
        results.touch()
        self.results = results
        self.saved = {tuple(each["key"]): each for each in map(json.loads, results.read_text().splitlines())}

    def get(self, name, mixture, eps, attack, first):
        key, rows = (name, eps, attack, first), slice(first, first + SHARD)
        if key not in self.saved:
            with flashgcg.count_flops():
                torch.zeros(1)  # the first counted operator imports much of torch, which is no attack's time
            began = time.process_time()
            with flashgcg.count_flops(strict=True) as ledger:
                fooled = (ATTACKS | EXTRAS)[attack](mixture, self.x[rows], self.y[rows], eps)
            cost = {"seconds": time.process_time() - began, "flops": ledger.total}
            self.saved[key] = {"key": key, "fooled": fooled.sum(1).tolist(), **cost}
            with self.results.open("a") as file:
                print(json.dumps(self.saved[key]), file=file)
        return self.saved[key]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--results", type=Path, default=Path("build/mixtures_cifar10.jsonl"))
    parser.add_argument("--images", type=int, default=500, choices=range(SHARD, 1001, SHARD))
    parser.add_argument("--mixtures", nargs="+", default=list(MIXTURES), choices=MIXTURES)
    parser.add_argument("--eps", nargs="+", type=float, default=[0.01, 0.03])
    parser.add_argument("--attacks", nargs="+", default=list(ATTACKS), choices=ATTACKS | EXTRAS)
    options = parser.parse_args()
    for file in (IMAGES, *(MIXTURES[name] for name in options.mixtures)):
        if not (options.data / file).is_file():
            parser.error(f"{options.data} has no {file}")

    torch.set_num_threads(1)
    keep_freed_memory()
    shards = Shards(options.data, options.results)
    print("mixture    eps  attack           accuracy   s.e.  paper   CPU s   TFLOP")
    for name, eps in itertools.product(options.mixtures, options.eps):
        mixture, worst = Mixture(load_members(options.data / MIXTURES[name])), 1
        paper = {column: f"{value}%" for column, value in zip(PAPER_COLUMNS, PAPER.get((name, eps), ()))}  # noqa: B905
        for attack in options.attacks:
            cell = [shards.get(name, mixture, eps, attack, at) for at in range(0, options.images, SHARD)]
            accuracy = 1 - np.concatenate([each["fooled"] for each in cell]) / len(mixture.members)
            worst = np.minimum(worst, accuracy)
            seconds, flops = (sum(each[cost] for each in cell) for cost in ("seconds", "flops"))
            print(
                f"{name:8}{eps:6}  {attack:16}{accuracy.mean():9.1%}{sem(accuracy):7.1%}"
                f"{paper.get(attack, ''):>7}{seconds:8.0f}{flops / 1e12:8.2f}",
                flush=True,
            )
        print(f"{name:8}{eps:6}  {'worst case':16}{worst.mean():9.1%}{sem(worst):7.1%}")


if __name__ == "__main__":
    main()
