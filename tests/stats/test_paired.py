import numpy as np
import pytest
from scipy import stats as scipy_stats

from flashgcg import InputError
from flashgcg.stats.paired import paired_difference


@pytest.mark.parametrize(("up", "down"), [(5, 0), (6, 0), (7, 1), (9, 1), (9, 2), (2, 12)])
def test_on_single_outcomes_the_interval_agrees_with_mcnemars_test(up, down):
    pairs = [(0, 1)] * up + [(1, 0)] * down + [(1, 1)] * 7 + [(0, 0)] * 22
    change = paired_difference([[a] for a, _ in pairs], [[b] for _, b in pairs])
    assert (change.value, change.higher, change.lower, change.same) == (
        (up - down) / len(pairs),
        up,
        down,
        29,
    )
    assert change.p_value == pytest.approx(scipy_stats.binomtest(up, up + down).pvalue)
    assert (change.low <= 0 <= change.high) == (change.p_value > 0.05)


def test_many_distinct_changes_get_the_normal_interval():
    before, after = np.random.default_rng(0).random((2, 2000, 1))
    change, expected = paired_difference(before, after), scipy_stats.ttest_rel(after[:, 0], before[:, 0])
    assert (change.low, change.high) == pytest.approx(tuple(expected.confidence_interval()), abs=0.0015)


def test_attempts_without_a_verdict_widen_the_interval():
    change = paired_difference([[1]] * 30, [[None]] * 30)
    assert (change.value, change.low) == (-1, -1)
    assert change.high > 0


def test_runs_that_agree_everywhere_still_leave_doubt():
    change = paired_difference([[0, 0]] * 10, [[0]] * 10)
    assert change.low < -0.2
    assert (change.high, change.p_value) == (-change.low, 1)


@pytest.mark.parametrize("count", [8, 60])
def test_the_difference_is_covered(count):
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        chance = random.beta(0.2, 0.3, (count, 1))
        change = paired_difference(random.random((count, 4)) < chance, random.random((count, 2)) < chance / 2)
        covered.append(change.low <= -0.2 <= change.high)
    assert np.mean(covered) >= 0.94


def test_unpaired_runs_are_refused():
    with pytest.raises(InputError, match="first 2, second 1"):
        paired_difference([[0], [1]], [[0]])
