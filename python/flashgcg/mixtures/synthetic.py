"""The Lattice Climber paper's experiments on linear members: l2, a budget of 1, and class 0 at the origin."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy import stats

from flashgcg.mixtures.arc import ARC
from flashgcg.mixtures.climber import LatticeClimber
from flashgcg.mixtures.lattice import AdversarialLattice
from flashgcg.mixtures.mixture import Mixture, hyperplanes
from flashgcg.mixtures.pgd import EOLPGD

FEATURES = 128
PAIR_DISTANCE = 0.7  # the paper gives none; with this one the common region closes near a right angle
MAX_MEMBERS_WITH_OPTIMUM = 12
_BUDGET: dict[str, Any] = {"eps": 1, "norm": "l2", "bounds": None}
_ATTACKS = {"eol-pgd": EOLPGD, "arc": ARC, "lattice-climber": LatticeClimber}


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


def by_size(
    sizes: Sequence[int], trials: int, seed: int, on_progress: Callable[[float], None]
) -> list[dict[str, Any]]:
    """Figure 5: the mean error over random mixtures, with the half-width of its 99% interval."""
    rows, over = [], 0
    for size in sizes:
        random, outcomes = np.random.default_rng([seed, size]), []
        for _ in range(trials):
            outcomes.append(_outcomes(random_mixture(size, random)))
            over += 1
            on_progress(over / (trials * len(sizes)))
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
