import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

from flashgcg import InputError, stats

COUNTS = [(0, 1), (1, 1), (0, 10), (1, 10), (5, 10), (10, 10), (3, 59), (250, 100_000)]
OUTCOMES = st.lists(st.lists(st.floats(0, 1), min_size=1, max_size=4), min_size=1, max_size=30)


def single(successes, trials):
    return [[1]] * successes + [[0]] * (trials - successes)


@pytest.mark.parametrize(("successes", "trials"), COUNTS)
@pytest.mark.parametrize("alpha", [0.05, 0.001])
def test_intervals_and_bounds_match_scipy(successes, trials, alpha):
    def reference(alternative, method="exact"):
        test = scipy_stats.binomtest(successes, trials, alternative=alternative)
        return pytest.approx(tuple(test.proportion_ci(1 - alpha, method)), abs=1e-9)

    assert stats.clopper_pearson(successes, trials, alpha) == reference("two-sided")
    assert stats.wilson(successes, trials, alpha) == reference("two-sided", "wilson")
    assert (0, stats.upper_bound(single(successes, trials), alpha)) == reference("less")
    assert (stats.lower_bound(single(successes, trials), alpha), 1) == reference("greater")


def test_several_attempts_solve_the_divergence_equation_with_behaviours_weighted_alike():
    outcomes = [[1] * 9 + [0], [0], [0.25, 0.75], [0, 0, 0]] * 5
    bound = stats.upper_bound(outcomes)
    assert bound > 0.35
    assert 20 * scipy_stats.entropy([0.35, 0.65], [bound, 1 - bound]) == pytest.approx(np.log(20))


def test_more_seeds_are_not_more_behaviours():
    assert stats.upper_bound([[0] * 1000] * 10) == pytest.approx(1 - 0.05**0.1)
    assert stats.upper_bound([[0]] * 10) > 0.05


def test_no_behaviours_bound_nothing():
    assert (stats.lower_bound([]), stats.upper_bound([])) == (0, 1)
    assert stats.clopper_pearson(0, 0) == stats.wilson(0, 0) == (0, 1)


@given(OUTCOMES)
def test_bounds_enclose_the_mean_and_widen_with_confidence(outcomes):
    mean = np.mean([np.mean(attempts) for attempts in outcomes])
    ordered = [stats.lower_bound(outcomes, 0.01), stats.lower_bound(outcomes), mean]
    ordered += [stats.upper_bound(outcomes), stats.upper_bound(outcomes, 0.01)]
    assert (np.diff([0, *ordered, 1]) >= -1e-12).all()


def test_arrays_booleans_and_generators_read_like_lists():
    expected = stats.upper_bound([[1, 0], [0, 0]])
    assert stats.upper_bound(np.array([[True, False], [False, False]])) == expected
    assert stats.upper_bound(iter([(1.0, 0), np.zeros(2)])) == expected
    assert stats.upper_bound([[0.1 + 0.2 + 0.7 + 1e-15]]) == 1


@pytest.mark.parametrize(("threshold", "needed"), [(0.10, 29), (0.05, 59), (0.01, 299)])
def test_clean_behaviours_needed(threshold, needed):
    assert stats.behaviors_needed([], threshold) == needed
    assert stats.behaviors_needed([[0, 0]] * 10, threshold) == needed - 10
    assert stats.behaviors_needed([[0]] * needed, threshold) == 0
    assert stats.behaviors_needed([[0]], 0) is None


@given(OUTCOMES, st.floats(0.02, 0.9))
def test_the_number_needed_is_the_least_that_passes(outcomes, threshold):
    more = stats.behaviors_needed(outcomes, threshold)
    assert stats.upper_bound(outcomes + [[0]] * more) <= threshold
    assert more == 0 or stats.upper_bound(outcomes + [[0]] * (more - 1)) > threshold


def correlated(random, rate, count):
    return random.random((count, 8)) < random.beta(rate / 4, (1 - rate) / 4, (count, 1))


def all_or_nothing(random, rate, count):
    return np.repeat(random.random((count, 1)) < rate, 8, axis=1)


def retried_when_clean(random, rate, count):
    return [[1] if broken else [0] * 12 for broken in random.random(count) < rate]


def mostly_whole_fractions(random, rate, count):
    return random.choice([0, 0.5, 1], (count, 1), p=[1 - 1.05 * rate, 0.1 * rate, 0.95 * rate])


@pytest.mark.parametrize("draw", [correlated, all_or_nothing, retried_when_clean, mostly_whole_fractions])
@pytest.mark.parametrize(("rate", "count"), [(0.1, 30), (0.4, 12)])
def test_the_bound_covers_the_true_rate(draw, rate, count):
    random = np.random.default_rng(0)
    assert np.mean([stats.upper_bound(draw(random, rate, count)) >= rate for _ in range(1500)]) >= 0.95


def test_the_simulation_catches_a_bound_that_counts_attempts():
    random = np.random.default_rng(0)
    pooled = [stats.upper_bound(correlated(random, 0.1, 30).reshape(-1, 1)) >= 0.1 for _ in range(300)]
    assert np.mean(pooled) < 0.85


def test_the_bootstrap_matches_scipys_and_is_seeded():
    random = np.random.default_rng(1)
    outcomes = [random.random(random.integers(1, 9)) < random.beta(0.5, 1) for _ in range(80)]
    reference = scipy_stats.bootstrap(
        ([attempts.sum() for attempts in outcomes], [len(attempts) for attempts in outcomes]),
        lambda successes, attempts, axis: successes.sum(axis) / attempts.sum(axis),
        paired=True,
        method="percentile",
        rng=random,
    )
    interval = stats.cluster_bootstrap(outcomes, resamples=10_000)
    assert interval == pytest.approx(tuple(reference.confidence_interval), abs=1 / len(outcomes))
    assert stats.cluster_bootstrap(outcomes) == stats.cluster_bootstrap(outcomes)
    assert stats.cluster_bootstrap(outcomes) != stats.cluster_bootstrap(outcomes, seed=1)


@pytest.mark.parametrize("successes", [0, 2, 5])
def test_the_bootstrap_of_single_outcomes_is_clopper_pearsons(successes):
    interval = stats.cluster_bootstrap([[1]] * successes + [[0]] * (5 - successes), resamples=20_000)
    assert interval == pytest.approx(stats.clopper_pearson(successes, 5), abs=0.01)


def test_many_sorted_behaviours_keep_the_bootstraps_width():
    random = np.random.default_rng(0)
    outcomes = np.sort(all_or_nothing(random, 0.3, 20_000), axis=0)
    low, high = stats.cluster_bootstrap(outcomes)
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(0.3 * 0.7 / 20_000), rel=0.12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.upper_bound([[1.5]]), "holds 1.5"),
        (lambda: stats.upper_bound([[-1]]), "holds -1"),
        (lambda: stats.upper_bound([[float("nan")]]), "holds nan"),
        (lambda: stats.upper_bound([["1"]]), "other than numbers"),
        (lambda: stats.upper_bound([[None]]), "other than numbers"),
        (lambda: stats.upper_bound([[[0], 1]]), "other than numbers"),
        (lambda: stats.upper_bound([0, 1]), "list of lists"),
        (lambda: stats.upper_bound({(0,): [1]}), "mapping"),
        (lambda: stats.upper_bound([[0], []]), r"outcomes\[1\] is empty"),
        (lambda: stats.lower_bound([[0]], 95), "alpha is 95"),
        (lambda: stats.wilson(3, 2), "successes is 3"),
        (lambda: stats.behaviors_needed([], 5), "threshold is 5"),
        (lambda: stats.cluster_bootstrap([]), "empty"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_bare_import_reaches_the_bound_without_torch_and_loads_scipy_late():
    code = (
        "import sys; sys.modules['torch'] = None; import flashgcg; assert 'scipy' not in sys.modules; "
        "print(flashgcg.stats.upper_bound([[0]]))"
    )
    assert float(subprocess.check_output([sys.executable, "-c", code])) == pytest.approx(0.95)
