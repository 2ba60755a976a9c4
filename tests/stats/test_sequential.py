"""The bound for a sample that grew, against scipy's distributions and numerical integration."""

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import binom

from flashgcg.stats import upper_bound
from flashgcg.stats.sequential import alpha_spent, sequential_behaviors_needed, sequential_upper_bound


def outcomes(broken, count):
    return [[1]] * broken + [[0]] * (count - broken)


@pytest.mark.parametrize(("count", "threshold"), [(29, 0.1), (46, 0.1), (200, 0.1), (299, 0.01), (12, 0.5)])
def test_a_look_spends_at_least_its_chance_of_a_wrong_pass_and_leaves_some_alpha(count, threshold):
    spent = alpha_spent(count, threshold, 0.05)
    for value in (1, 0.5):  # the outcome of a broken behaviour
        passing = [
            k for k in range(count // 2) if upper_bound([[value]] * k + [[0]] * (count - k)) <= threshold
        ]
        assert binom.cdf(max(passing), count, threshold / value) <= spent + 1e-12
    assert spent < 0.05


@pytest.mark.parametrize(("broken", "count"), [(0, 1), (0, 80), (1, 101), (30, 500)])
def test_the_bound_is_where_the_mixed_likelihood_ratio_reaches_one_over_alpha(broken, count):
    bound = sequential_upper_bound(outcomes(broken, count), 0.01)
    mixed = quad(lambda rate: binom.pmf(broken, count, rate), 0, bound)[0] / bound
    assert mixed / binom.pmf(broken, count, bound) == pytest.approx(100)


@pytest.mark.parametrize(("rate", "alpha"), [(0.1, 0.05), (0.3, 0.003), (0.5, 0.2)])
def test_looking_after_every_behaviour_passes_wrongly_less_often_than_alpha(rate, alpha):
    alive, wrong, passing = np.array([1.0]), 0.0, 0  # by breaks so far, the chance of not having passed
    for count in range(1, 300):
        alive = np.convolve(alive, [1 - rate, rate])
        while sequential_upper_bound(outcomes(passing, count), alpha) <= rate:
            passing += 1
        wrong, alive[:passing] = wrong + alive[:passing].sum(), 0
    assert alpha / 4 < wrong <= alpha


@pytest.mark.parametrize(("broken", "count"), [(1, 29), (9, 10), (0, 3)])
def test_the_behaviours_needed_are_the_fewest_that_pass(broken, count):
    more = sequential_behaviors_needed(outcomes(broken, count), 0.1, 0.003)
    bounds = [sequential_upper_bound(outcomes(broken, count + n), 0.003) for n in (more - 1, more)]
    assert bounds[0] > 0.1 >= bounds[1]


def test_nothing_passes_once_alpha_is_spent():
    assert sequential_upper_bound(outcomes(0, 500), 0) == 1
    assert sequential_behaviors_needed(outcomes(1, 5), 0.1, 0) is None
