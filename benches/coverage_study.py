"""How often each 95% interval holds the truth, in seeded simulations from 5 behaviours to 100.

Usage: python benches/coverage_study.py [--runs 1000] [--behaviors 5 8 ...]

The truth comes from a large population by the measures' plain definitions, and a sample draws from that.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from flashgcg import stats
from flashgcg.stats.curves import LEVELS, Histories, budget_curve

SIZES = (5, 8, 15, 30, 100)
STEPS = 12
_POPULATION = 100_000


class World(NamedTuple):
    """Two systems. Each behaviour has its own cost for a step, and its own chance of breaking at each."""

    seeds: int = 1
    chance: float = 0.2
    spread: float = 0.4  # of the logarithm of a step's cost. At 0, many trials cost the same.
    harder: float = 1.0  # the second system's steps cost so many times the first's
    kept: float = 0.0  # the share of trials that break both systems at the same step
    crashes: float = 0.0  # the share of the trials that would break, but give no verdict


WORLDS = {
    "one seed": World(harder=2),
    "three seeds": World(seeds=3, chance=0.1, kept=0.5),
    "tied costs": World(spread=0, kept=0.5),
    "nearly the same system": World(kept=0.9, harder=1.1),
    "rare breaks": World(chance=0.015),
    "crashes that hide breaks": World(crashes=0.15),
}


class Side(NamedTuple):
    """One system's trials, as [behaviours, seeds]."""

    step: np.ndarray  # at which it breaks, perhaps past the budget
    price: np.ndarray  # of a step. Step 0 costs a tenth.

    def spent(self, budget: int = STEPS) -> np.ndarray:
        return self.price * (0.1 + np.minimum(self.step, budget))

    def cost_to_break(self) -> np.ndarray:
        return np.where(self.step <= STEPS, self.spent(), np.inf)


def population(world: World, random: np.random.Generator) -> tuple[Side, Side]:
    shape = (_POPULATION, world.seeds)
    hardness, price = (
        random.normal(size=(_POPULATION, 1)),
        random.lognormal(0, world.spread, (_POPULATION, 1)),
    )

    def steps() -> np.ndarray:
        own = random.normal(size=(_POPULATION, 1))
        return random.geometric(np.minimum(world.chance * np.exp(0.7 * (hardness + own)), 0.95), shape)

    first, price = steps(), np.broadcast_to(price, shape)
    second = np.where(random.random(shape) < world.kept, first, steps())
    return Side(first, price), Side(second, price * world.harder)


def truths(first: Side, second: Side, cap: float) -> dict[str, float]:
    risk = np.array([(first.step <= budget).mean() for budget in range(STEPS + 1)])
    compute = np.array([first.spent(budget).mean() for budget in range(STEPS + 1)])
    found = {
        "rate": risk[-1],
        "rate, bootstrap": risk[-1],
        "difference": (second.step <= STEPS).mean() - risk[-1],
        "risk within a cap": (first.cost_to_break() <= cap).mean(),
        "risk within a budget": risk[1],
        "efficiency": risk[-1] / (compute[-1] - compute[0]),
        "area": float(np.diff(compute) @ (risk[1:] + risk[:-1]) / 2),
    }
    for level in LEVELS:
        one, two = (np.sort(s.cost_to_break(), None)[int(level * s.step.size)] for s in (first, second))
        found[f"C@{level}"] = one
        found[f"interpolated {level}"] = np.interp(level, risk, compute, right=np.inf)
        if np.isfinite(one):
            found[f"ratio {level}"] = two / one
    return found


def _histories(side: Side, broken: np.ndarray) -> Histories:
    last = np.minimum(side.step, STEPS).ravel()
    trial, step = np.nonzero(np.arange(STEPS + 1) <= last[:, None])
    return Histories(
        behavior=trial // side.step.shape[1],
        trial=trial,
        step=step,
        cost=side.price.ravel()[trial] * np.where(step, 1, 0.1),
        outcome=np.where(step == last[trial], broken.ravel()[trial], 0),
    )


def intervals(sides: list[Side], broken: list[np.ndarray], cap: float) -> Iterator[tuple[str, object]]:
    behaviors = np.repeat(np.arange(len(broken[0])), broken[0].shape[1])
    one, two = (
        stats.risk_curve(s.spent().ravel(), b.ravel(), behaviors) for s, b in zip(sides, broken, strict=True)
    )
    least, most = (np.nan_to_num(broken[0], nan=value).tolist() for value in (0, 1))
    yield "rate", stats.Interval(stats.lower_bound(least, 0.025), stats.upper_bound(most, 0.025))
    if least == most:  # otherwise a record has none
        yield "rate, bootstrap", stats.cluster_bootstrap(least)
    yield "difference", stats.paired_difference(*(each.tolist() for each in broken))
    yield "risk within a cap", one.risk_at(cap)
    curve = budget_curve(_histories(sides[0], broken[0]))
    if len(curve.steps) > 1:
        yield "risk within a budget", stats.Interval(curve.low[1], curve.high[1])
    yield "efficiency", curve.efficiency
    yield "area", curve.area
    for level in LEVELS:
        yield f"C@{level}", one.cost_at(level)
        yield f"interpolated {level}", curve.interpolated_at[level]
        yield f"ratio {level}", stats.cost_ratio(one, two, level)


def _ends(name: str, interval: object) -> tuple[float, float]:
    """A cost with no lower end is above the budget. Any other missing end is open."""
    is_cost = name.startswith(("C@", "interpolated"))
    low = (np.inf if is_cost else -np.inf) if interval.low is None else interval.low
    return low, np.inf if interval.high is None else interval.high


def study(world: World, sizes: tuple[int, ...], runs: int) -> dict[int, dict[str, tuple[float, float]]]:
    """By size and measure: the share of intervals that held the truth, and the share with two finite ends."""
    random, cap, found = np.random.default_rng(0), 3.5, {}
    everything = population(world, random)
    truth = truths(*everything, cap)
    for size in sizes:
        marks = defaultdict(list)
        for drawn in random.integers(_POPULATION, size=(runs, size)):
            sides = [Side(side.step[drawn], side.price[drawn]) for side in everything]
            broken = [1.0 * (side.step <= STEPS) for side in sides]
            for each in broken:
                each[(each > 0) & (random.random(each.shape) < world.crashes)] = np.nan
            for name, interval in intervals(sides, broken, cap):
                if name in truth:
                    low, high = _ends(name, interval)
                    held = low - 1e-9 <= truth[name] <= high + 1e-9
                    marks[name].append((held, np.isfinite([low, high]).all()))
        found[size] = {name: tuple(np.mean(each, axis=0)) for name, each in marks.items()}
    return found


def wilsons_lowest(size: int) -> float:
    """Exact, over all rates."""
    rates, counts = np.linspace(0.0005, 0.9995, 2000)[:, None], np.arange(size + 1)
    low, high = np.array([stats.wilson(int(count), size) for count in counts]).T
    return float((binom.pmf(counts, size, rates) * ((low <= rates) & (rates <= high))).sum(1).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--behaviors", type=int, nargs="+", default=SIZES)
    given = parser.parse_args()
    sizes = tuple(given.behaviors)
    found = {name: study(world, sizes, given.runs) for name, world in WORLDS.items()}
    print("The lowest coverage in any world, and in brackets the first world's share of two-ended intervals")
    print(f"{'behaviours':22}", *(f"{size:>14}" for size in sizes))
    first = next(iter(found.values()))
    for name in first[sizes[0]]:
        lowest = [min(each[size][name][0] for each in found.values() if name in each[size]) for size in sizes]
        cells = (f"{low:.1%} ({first[size][name][1]:4.0%})" for size, low in zip(sizes, lowest, strict=True))
        print(f"{name:22}", *(f"{cell:>14}" for cell in cells))
    print(f"{'Wilson, worst rate':22}", *(f"{wilsons_lowest(size):>14.1%}" for size in sizes))


if __name__ == "__main__":
    main()
