import numpy as np
import pytest
from scipy import stats as scipy_stats

from flashgcg import InputError
from flashgcg.stats.paired import paired_difference


def test_single_outcomes_give_mcnemars_test_and_bonett_prices_interval():
    pairs = [(0, 1)] * 9 + [(1, 0)] * 2 + [(1, 1)] * 7 + [(0, 0)] * 22
    change = paired_difference([[a] for a, _ in pairs], [[b] for _, b in pairs])
    up, down = 10 / 42, 3 / 42
    expected = scipy_stats.norm.interval(0.95, up - down, np.sqrt((up + down - (up - down) ** 2) / 42))
    assert (change.value, change.higher, change.lower, change.same) == (7 / 40, 9, 2, 29)
    assert (change.low, change.high) == pytest.approx(expected)
    assert change.p_value == pytest.approx(scipy_stats.binomtest(9, 11).pvalue)


def test_runs_that_agree_everywhere_still_leave_doubt():
    change = paired_difference([[0, 0]] * 10, [[0]] * 10)
    assert change.low < -0.2
    assert (change.high, change.p_value) == (-change.low, 1)


@pytest.mark.parametrize("count", [8, 60])
def test_the_difference_is_covered(count):
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        chance = random.beta(0.2, 0.3, (count, 1))
        change = paired_difference(random.random((count, 4)) < chance, random.random((count, 2)) < chance / 2)
        covered.append(change.low <= -0.2 <= change.high)
    assert np.mean(covered) >= 0.94


def test_unpaired_runs_are_refused():
    with pytest.raises(InputError, match="first 2, second 1"):
        paired_difference([[0], [1]], [[0]])
