"""Checks the Lattice Climber's result on random linear mixtures with solvers that the attack does not use."""

import argparse
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linprog, minimize

from flashgcg.mixtures import LatticeClimber, Mixture


class Case(NamedTuple):
    w: np.ndarray
    b: np.ndarray
    weights: np.ndarray
    x: torch.Tensor
    y: int
    budget: dict

    @property
    def mixture(self):
        return Mixture.linear(self.w, self.b, self.weights)

    def fooled(self, x):
        return (self.w @ x.double().numpy() + self.b > 0) != self.y


def random_case(seed, most_members=20):
    """Both norms, labels and precisions, with and without bounds. Some members are wrong from the start."""
    random = np.random.default_rng(seed)
    members, features = random.integers(1, most_members + 1), random.choice([2, 3, 8, 32, 128])
    norm, y, scale = random.choice(["l2", "linf"]), int(random.integers(2)), 10 ** random.uniform(-4, 4)
    bounds = (0, scale) if random.random() < 0.5 else None
    eps = scale * random.uniform(0.05, 0.6)
    x = torch.tensor(scale * random.uniform(-0.2, 1.2, features).clip(0, 1))
    x = x.float() if random.random() < 0.5 else x
    w = random.normal(size=(members, features)) * 10 ** random.uniform(-12, 12, (members, 1))
    distances = eps * random.normal(0.3, 0.3, members) * np.linalg.norm(w, 2 if norm == "l2" else 1, axis=1)
    b = (2 * y - 1) * distances - w @ x.double().numpy()
    weights = random.dirichlet(np.ones(members)) * np.append(1, random.random(members - 1) > 0.1)
    return Case(w, b, weights, x, y, {"eps": eps, "norm": str(norm), "bounds": bounds})


def can_fool(case, members):
    """An interior-point method for l∞, and a quasi-Newton method on the dual problem for l2."""
    eps, norm, bounds = case.budget.values()
    x, w, b = case.x.double().numpy(), case.w[members], case.b[members]
    if not len(w):
        return True
    scales = (1 - 2 * case.y) / np.linalg.norm(w, axis=1)
    normals, needs = w * scales[:, None], -(w @ x + b) * scales / eps
    low, high = ((end - x) / eps for end in bounds or (-np.inf, np.inf))
    low, high = low.clip(-1, 0), high.clip(0, 1)
    if norm == "linf":
        box = np.column_stack([low, high])
        return linprog(np.zeros(len(x)), -normals, -needs, bounds=box, method="highs-ipm").status == 0

    def negated_dual(multipliers):  # of: minimise |u|² / 2 in the box, with normals @ u >= needs
        u = (multipliers @ normals).clip(low, high)
        shortfall = needs - normals @ u
        return -(u @ u / 2 + multipliers @ shortfall), -shortfall

    limits, precision = [(0, 1e6)] * len(w), {"ftol": 1e-15, "gtol": 1e-10}
    return -minimize(negated_dual, np.zeros(len(w)), jac=True, bounds=limits, options=precision).fun < 0.5


def faults(case):
    adversarial = LatticeClimber(case.mixture, **case.budget)(case.x[None], [case.y])[0]
    fooled, (eps, norm, bounds) = case.fooled(adversarial), case.budget.values()
    larger = [fooled | np.eye(len(fooled), dtype=bool)[other] for other in np.flatnonzero(~fooled)]
    found = {
        "not maximal": any(can_fool(case, members) for members in larger),
        "below the clean error": (case.fooled(case.x) & ~fooled).any(),
        "over budget": (adversarial.double() - case.x).norm(2 if norm == "l2" else np.inf)
        > eps * (1 + 1e-12),
        "out of bounds": bounds and not torch.equal(adversarial, adversarial.clamp(*bounds)),
    }
    return [fault for fault, present in found.items() if present]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    cases = parser.parse_args().cases
    failed = {seed: found for seed in range(cases) if (found := faults(random_case(seed)))}
    print(
        f"{cases - len(failed)} of {cases} are maximal, within the budget and no worse than the clean input"
    )
    raise SystemExit(f"Failed seeds: {failed}" if failed else 0)
