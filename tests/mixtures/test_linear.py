"""Linear members, against other solvers and closed forms."""

import itertools
import math

import numpy as np
import pytest
import torch

import paper_figures
from flashgcg.mixtures import AdversarialLattice, LatticeClimber, Mixture
from maximality import can_fool, faults, random_case


def test_the_climber_ends_maximal_and_no_worse_than_it_began():
    """benches/mixtures/maximality.py runs 1,000 of these."""
    assert {seed: found for seed in range(50) if (found := faults(random_case(seed)))} == {}


def test_the_maximality_check_catches_a_climb_that_stops_early(monkeypatch):
    monkeypatch.setattr("flashgcg.mixtures.attack.by_weight", lambda weights: [0])
    assert sum(faults(random_case(seed)) == ["not maximal"] for seed in range(10)) >= 5


@pytest.mark.parametrize("seed", range(16))
def test_the_lattice_and_its_optimum_agree_with_trying_every_subset(seed):
    case = random_case(seed, most_members=6)
    lattice, members = AdversarialLattice(case.mixture, case.x, case.y, **case.budget), range(len(case.w))
    subsets = [each for size in range(len(members) + 1) for each in itertools.combinations(members, size)]
    feasible = [subset for subset in subsets if can_fool(case, list(subset))]
    maximal = [subset for subset in feasible if not any(set(subset) < set(other) for other in feasible)]
    nodes = lattice.nodes()
    assert [node.members for node in nodes] == feasible
    assert [node.members for node in nodes if node.maximal] == maximal
    assert [subset for subset in subsets if lattice.is_maximal(subset)] == maximal
    assert [subset for subset in subsets if lattice.point(subset) is not None] == feasible
    best = lattice.optimum()
    assert best in nodes
    assert best.error == pytest.approx(
        max(case.weights[list(each)].sum() for each in feasible) / case.weights.sum()
    )
    assert tuple(np.flatnonzero(case.fooled(lattice.point(best.members)))) == best.members


@pytest.mark.parametrize(("norm", "corner"), [("l2", math.sqrt(0.5)), ("linf", 1)])
@pytest.mark.parametrize(("offset", "error"), [(-1e-9, 1), (1e-9, 0.5)])
def test_a_common_region_a_billionth_wide_is_told_from_none(norm, corner, offset, error):
    mixture = Mixture.linear(torch.eye(2), [-corner - offset, -corner - offset if norm == "l2" else -0.5])
    assert LatticeClimber(mixture, 1, norm, bounds=None).run(torch.zeros(1, 2).double(), [0]).error == error


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_constant_repeated_and_opposite_members(norm):
    w, b = [[0, 0], [0, 0], [1, 0], [1, 0], [-1, 0], [0, 1]], [1, -1, 0, 0, 0, -0.5]
    mixture, x = Mixture.linear(w, b), torch.zeros(1, 2)
    result = LatticeClimber(mixture, 1, norm, bounds=None).run(x, [0])
    assert result.fooled[0].tolist() == [True, False, True, True, False, True]
    assert result.uncounted == ("scipy.optimize",)
    assert [node.members for node in AdversarialLattice(mixture, x[0], 0, 0, norm).nodes()] == [(), (0,)]


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_members_whose_squares_overflow_or_vanish(norm):
    scales = np.array([1e250, 1e-250, 1])
    mixture = Mixture.linear(np.diag(scales), -0.5 * scales)
    assert LatticeClimber(mixture, 1, norm, bounds=None).run(torch.zeros(1, 3), [0]).error == 1


def test_random_starts_keep_both_guarantees():
    for case in (random_case(seed, most_members=6) for seed in range(12)):
        result = LatticeClimber(case.mixture, **case.budget, random_start=True).run(case.x[None], [case.y])
        lattice = AdversarialLattice(case.mixture, case.x, case.y, **case.budget)
        assert lattice.is_maximal(result.fooled[0].nonzero()[:, 0])
        assert result.error >= case.mixture.error(case.x[None], [case.y])


def test_two_members_fall_together_until_their_corner_leaves_the_ball():
    last = 2 * math.degrees(math.acos(paper_figures.PAIR_DISTANCE))
    errors = {(row["attack"], row["angle"]): row["error"] for row in paper_figures.by_angle([0, 91, 92, 180])}
    for angle in (0, 91, 92, 180):
        assert errors["optimum", angle] == errors["lattice-climber", angle] == (1 if angle < last else 0.5)
    assert (errors["eol-pgd", 91], errors["arc", 91]) == (1, 0.5)
    assert (errors["eol-pgd", 180], errors["arc", 180]) == (0, 0.5)


def test_random_mixtures_rank_the_attacks_as_the_paper_does():
    errors = {row["attack"]: row["error"] for row in paper_figures.by_size([8], 20, 0)}
    assert errors["eol-pgd"] < errors["arc"] < errors["lattice-climber"] - 0.1
    assert 0.88 < errors["lattice-climber"] <= errors["optimum"]
