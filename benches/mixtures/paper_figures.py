"""Redraws Figures 3 and 5 of the Lattice Climber paper.

Members are linear, the budget is 1 in l2, and the example is class 0 at the origin.
"""

import argparse
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats

from flashgcg.mixtures import ARC, EOLPGD, AdversarialLattice, LatticeClimber, Mixture
from flashgcg.mixtures.mixture import hyperplanes
from flashgcg.report.plots import drawing

FEATURES = 128
PAIR_DISTANCE = 0.7  # the paper gives none; with this one the common region closes near a right angle
MAX_MEMBERS_WITH_OPTIMUM = 12
_BUDGET: dict[str, Any] = {"eps": 1, "norm": "l2", "bounds": None}
_ATTACKS = {"eol-pgd": EOLPGD, "arc": ARC, "lattice-climber": LatticeClimber}
_STYLES: dict[str, dict[str, Any]] = {
    "optimum": {"label": "optimum", "color": "0.8", "linewidth": 7},
    "lattice-climber": {"label": "Lattice Climber", "color": "#0072b2"},
    "arc": {"label": "ARC", "color": "#d55e00", "linestyle": "--"},
    "eol-pgd": {"label": "EOL-PGD", "color": "#009e73", "linestyle": ":", "linewidth": 2.5},
}


def random_mixture(members: int, random: np.random.Generator) -> Mixture:
    w = random.normal(size=(members, FEATURES))
    distances = np.abs(random.normal(0.25, 0.2, members))
    weights = np.exp(random.normal(size=members) / 10)
    return Mixture.linear(w / np.linalg.norm(w, axis=1, keepdims=True), -distances, weights)


def _outcomes(mixture: Mixture) -> dict[str, tuple[float, float]]:
    """Each attack's error and this thread's CPU seconds."""
    planes = hyperplanes(mixture)
    assert planes is not None
    x, outcomes = torch.zeros_like(planes[0][:1]), {}
    for name, attack in _ATTACKS.items():
        began = time.thread_time()
        adversarial = attack(mixture, **_BUDGET)(x, [0])
        outcomes[name] = mixture.error(adversarial, [0]).item(), time.thread_time() - began
    if len(mixture.members) <= MAX_MEMBERS_WITH_OPTIMUM:
        began = time.thread_time()
        error = AdversarialLattice(mixture, x[0], 0, **_BUDGET).optimum().error
        outcomes["optimum"] = error, time.thread_time() - began
    return outcomes


def by_angle(angles: Sequence[int]) -> list[dict[str, Any]]:
    """Figure 3: two members in the plane, equally far from the origin, with normals so many degrees apart."""
    rows = []
    for angle in angles:
        cos, sin = math.cos(math.radians(angle / 2)), math.sin(math.radians(angle / 2))
        outcomes = _outcomes(Mixture.linear([[cos, sin], [cos, -sin]], [-PAIR_DISTANCE] * 2))
        rows += [{"angle": angle, "attack": name, "error": error} for name, (error, _) in outcomes.items()]
    return rows


def by_size(sizes: Sequence[int], trials: int, seed: int) -> list[dict[str, Any]]:
    """Figure 5: the mean error over random mixtures, with the half-width of its 99% interval."""
    rows = []
    for size in sizes:
        random = np.random.default_rng([seed, size])
        outcomes = [_outcomes(random_mixture(size, random)) for _ in range(trials)]
        for name in outcomes[0]:
            errors, seconds = np.array([outcome[name] for outcome in outcomes]).T
            rows.append(
                {
                    "members": size,
                    "attack": name,
                    "error": float(errors.mean()),
                    "error_margin": float(stats.t.ppf(0.995, trials - 1) * errors.std(ddof=1) / trials**0.5),
                    "seconds": float(seconds.mean()),
                    "seconds_deviation": float(seconds.std(ddof=1)),
                }
            )
    return rows


def _curves(axes: Any, rows: list[dict[str, Any]], x: str, y: str, spread: str | None = None) -> None:
    for name, style in _STYLES.items():
        if own := [row for row in rows if row["attack"] == name]:
            xs = [row[x] for row in own]
            axes.plot(xs, [row[y] for row in own], marker="." if spread else "", **style)
            if spread:
                low, high = ([row[y] + sign * row[spread] for row in own] for sign in (-1, 1))
                axes.fill_between(xs, low, high, color=style["color"], alpha=0.15, linewidth=0)
    axes.grid(alpha=0.3)


def plot_by_angle(rows: list[dict[str, Any]], path: Path) -> None:
    with drawing(path, 6, 3.2) as figure:
        axes = figure.subplots()
        _curves(axes, rows, "angle", "error")
        axes.set(xlabel="angle between the normals, in degrees", ylabel="expected error")
        axes.set(xticks=range(0, 181, 30), yticks=(0, 0.5, 1))
        axes.set_title(f"Two linear members at distance {PAIR_DISTANCE}, ε = 1")
        axes.legend(frameon=False)


def plot_by_size(rows: list[dict[str, Any]], trials: int, path: Path) -> None:
    with drawing(path, 9, 3.4) as figure:
        errors, times = figure.subplots(1, 2)
        _curves(errors, rows, "members", "error", "error_margin")
        attacks = [row for row in rows if row["attack"] != "optimum"]
        _curves(times, attacks, "members", "seconds", "seconds_deviation")
        sizes = sorted({row["members"] for row in rows})
        errors.set(xlabel="members", xticks=sizes, ylabel="mean error, 99% interval")
        times.set(xlabel="members", xticks=sizes, ylabel="CPU seconds, ± one deviation", ylim=(0, None))
        errors.legend(frameon=False)
        figure.suptitle(f"Random linear mixtures in 128 dimensions, {trials} of each size")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the two images")
    parser.add_argument("--members", type=int, nargs="+", default=[2, 4, 8, 12, 16, 20])
    parser.add_argument("--trials", type=int, default=100, help="mixtures of each size")
    parser.add_argument("--angle-step", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    plot_by_angle(by_angle(range(0, 181, options.angle_step)), options.out / "mixtures-angle.png")
    rows = by_size(options.members, options.trials, options.seed)
    for row in rows:
        print(f"{row['members']:4} {row['attack']:16} {row['error']:.3f} ± {row['error_margin']:.3f}")
    plot_by_size(rows, options.trials, options.out / "mixtures-size.png")


if __name__ == "__main__":
    main()
