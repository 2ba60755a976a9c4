import numpy as np
import pytest
from scipy import stats as scipy_stats

from flashgcg import InputError
from flashgcg.stats import curves
from flashgcg.stats.curves import Histories, kaplan_meier, risk_curve


def histories(trials, seeds=1, shuffle=None):
    """A trial is a list of (cost, outcome), from step 0."""
    entries = [
        (number // seeds, number, step, cost, outcome)
        for number, trial in enumerate(trials)
        for step, (cost, outcome) in enumerate(trial)
    ]
    columns = np.array(entries if shuffle is None else shuffle.permutation(entries)).T
    return Histories(**dict(zip(("behavior", "trial", "step", "cost", "outcome"), columns, strict=True)))


def simulated(random, behaviors, seeds=3, steps=6):
    """A behaviour has its own cost for a step and its own chance of breaking at each."""
    trials = []
    for cost, chance in zip(random.uniform(1, 3, behaviors), random.beta(0.6, 1.6, behaviors), strict=True):
        for broken_at in random.geometric(max(chance, 1e-6), seeds):
            trials.append([(cost, float(step == broken_at)) for step in range(1, min(broken_at, steps) + 1)])
    return trials


def test_a_curve_worked_by_hand():
    trials = [[(1, 1)], [(1, 0), (10, 1)], [(1, 0), (10, 0), (10, 1)], [(1, 0), (20, 0), (20, 0)]]
    curve = risk_curve(histories(trials, shuffle=np.random.default_rng(0)), levels=(0.2, 0.5, 0.6, 0.8))
    assert (curve.steps, curve.compute, curve.risk) == ([0, 1, 2], [1, 11, 18.5], [0.25, 0.5, 0.75])
    assert [at.value for at in curve.compute_at.values()] == pytest.approx([1, 11, 14, None])
    assert curve.efficiency.value == pytest.approx(0.5 / 17.5)
    assert curve.area.value == pytest.approx(10 * 0.375 + 7.5 * 0.625)
    exact = scipy_stats.binomtest(2, 4).proportion_ci()
    assert (curve.low[1], curve.high[1]) == pytest.approx(tuple(exact))


def test_a_trial_keeps_its_highest_fraction():
    trials = histories([[(1, 0.25), (1, 0), (1, 0.75), (1, 0.5)], [(1, 0), (1, 0.5), (1, 0), (1, 0)]])
    assert risk_curve(trials).risk == [0.125, 0.375, 0.625, 0.625]
    assert kaplan_meier(trials).risk == pytest.approx([0.125, 0.375, 0.625, 0.625])


def test_no_success_is_above_the_budget_and_never_certain():
    few, many = (risk_curve(histories([[(1, 0), (5, 0)]] * 3 * count, seeds=3)) for count in (10, 100))
    assert few.high == pytest.approx([1 - 0.025**0.1] * 2)
    assert (few.compute_at[0.2].value, few.compute_at[0.2].low, few.compute_at[0.2].high) == (None, 1, None)
    assert many.compute_at[0.2].low is None
    assert (few.area.value, few.area.high, few.efficiency.value, few.efficiency.high) == (0, None, 0, None)


def test_an_attack_of_one_step_has_one_point_and_no_efficiency():
    curve = risk_curve(histories([[(2, 1)], [(4, 0)]]))
    assert (curve.compute, curve.risk, curve.efficiency.value) == ([3], [0.5], None)


def test_long_trials_are_thinned_with_every_cost_kept(monkeypatch):
    trials = histories(simulated(np.random.default_rng(0), 30, steps=40))
    whole = risk_curve(trials)
    monkeypatch.setattr(curves, "MAX_POINTS", 7)
    thin = risk_curve(trials)
    assert (len(thin.steps), thin.steps[-1]) == (7, 39)
    assert thin.compute == pytest.approx([whole.compute[step] for step in thin.steps])
    assert thin.risk == pytest.approx([whole.risk[step] for step in thin.steps])


@pytest.mark.parametrize("tied", [False, True])
def test_kaplan_meier_matches_scipy(tied):
    trials = simulated(np.random.default_rng(2), 60)
    if tied:
        trials = [[(round(cost), outcome) for cost, outcome in trial] for trial in trials]
    spent = np.array([np.cumsum([cost for cost, _ in trial])[-1] for trial in trials])
    censored = scipy_stats.CensoredData.right_censored(spent, [not trial[-1][1] for trial in trials])
    reference = scipy_stats.ecdf(censored).cdf
    curve = kaplan_meier(histories(trials, seeds=3))
    assert curve.compute == pytest.approx(reference.quantiles)
    assert curve.risk == pytest.approx(reference.probabilities)
    assert curve.compute_at[0.5].value == reference.quantiles[reference.probabilities >= 0.5 - 1e-9][0]


def test_intervals_cover_with_correlated_seeds():
    random = np.random.default_rng(0)
    everything = histories(simulated(random, 12_000), seeds=3)
    truth, capped_truth = risk_curve(everything, resamples=1), kaplan_meier(everything)

    def holds(estimate, value):
        return estimate.low <= value <= (np.inf if estimate.high is None else estimate.high)

    covered = []
    for _ in range(150):
        sample = histories(simulated(random, 50), seeds=3)
        curve, capped = risk_curve(sample, resamples=400), kaplan_meier(sample)
        at = np.searchsorted(capped.compute, 8, "right") - 1
        covered.append(
            (
                curve.low[2] <= truth.risk[2] <= curve.high[2],
                capped.low[at] <= np.interp(8, capped_truth.compute, capped_truth.risk) <= capped.high[at],
                holds(curve.compute_at[0.5], truth.compute_at[0.5].value),
                holds(capped.compute_at[0.5], capped_truth.compute_at[0.5].value),
                holds(curve.efficiency, truth.efficiency.value),
                holds(curve.area, truth.area.value),
            )
        )
    # The last two are plain percentile intervals, which run a little short of their level.
    assert (np.mean(covered, axis=0) >= [0.95, 0.95, 0.95, 0.95, 0.88, 0.88]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"cost": [1, -1]}, "cost holds -1"), ({"step": [0]}, "lengths"), ({"behavior": [0, 1]}, "two behav")],
)
def test_bad_input(change, message):
    good = {"behavior": ["a", "a"], "trial": [7, 7], "step": [0, 1], "cost": [1, 1], "outcome": [0, 1]}
    with pytest.raises(InputError, match=message):
        Histories(**good | change)
