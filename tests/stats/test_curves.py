import numpy as np
import pytest
from scipy import stats as scipy_stats

import coverage_study
from flashgcg import InputError
from flashgcg.stats import curves
from flashgcg.stats.curves import Histories, budget_curve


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
    curve = budget_curve(histories(trials, shuffle=np.random.default_rng(0)), levels=(0.2, 0.5, 0.6, 0.8))
    assert (curve.steps, curve.compute, curve.risk) == ([0, 1, 2], [1, 11, 18.5], [0.25, 0.5, 0.75])
    assert [at.value for at in curve.interpolated_at.values()] == pytest.approx([1, 11, 14, None])
    assert [at.value for at in curve.compute_at.values()] == [1, 11, 21, None]
    assert curve.efficiency.value == pytest.approx(0.5 / 17.5)
    assert curve.area.value == pytest.approx(10 * 0.375 + 7.5 * 0.625)
    exact = scipy_stats.binomtest(2, 4).proportion_ci()
    assert (curve.low[1], curve.high[1]) == pytest.approx(tuple(exact))


def test_a_trial_keeps_its_highest_fraction():
    trials = histories([[(1, 0.25), (1, 0), (1, 0.75), (1, 0.5)], [(1, 0), (1, 0.5), (1, 0), (1, 0)]])
    assert budget_curve(trials).risk == [0.125, 0.375, 0.625, 0.625]
    assert trials.under_caps().risk == pytest.approx([0, 0.125, 0.375, 0.625, 0.625])


def test_no_success_is_above_the_budget_and_never_certain():
    few, many = (budget_curve(histories([[(1, 0), (5, 0)]] * 3 * count, seeds=3)) for count in (10, 100))
    assert few.high == pytest.approx([1 - 0.025**0.1] * 2)
    assert (few.compute_at[0.2].value, few.compute_at[0.2].low, few.compute_at[0.2].high) == (None, 0, None)
    assert many.compute_at[0.2].low is many.interpolated_at[0.2].low is None
    assert (few.area.value, few.efficiency.value) == (0, 0)
    assert few.area.high == pytest.approx(5 * few.high[0], rel=0.15)


def test_an_attack_of_one_step_has_one_point_and_no_efficiency():
    curve = budget_curve(histories([[(2, 1)], [(4, 0)]]))
    assert (curve.compute, curve.risk, curve.efficiency.value) == ([3], [0.5], None)


def test_long_trials_are_thinned_with_every_cost_kept(monkeypatch):
    trials = histories(simulated(np.random.default_rng(0), 30, steps=40))
    whole = budget_curve(trials)
    monkeypatch.setattr(curves, "MAX_POINTS", 7)
    thin = budget_curve(trials)
    assert (len(thin.steps), thin.steps[-1]) == (7, 39)
    assert thin.compute == pytest.approx([whole.compute[step] for step in thin.steps])
    assert thin.risk == pytest.approx([whole.risk[step] for step in thin.steps])


@pytest.mark.parametrize(
    ("world", "size"), [("one seed", 5), ("tied costs", 15), ("crashes that hide breaks", 8)]
)
def test_every_interval_covers_on_few_behaviours(world, size, monkeypatch):
    monkeypatch.setattr(coverage_study, "_POPULATION", 20_000)
    found = coverage_study.study(coverage_study.WORLDS[world], (size,), 120)[size]
    assert len(found) >= 14
    assert {name: held for name, (held, _) in found.items() if held < 0.935} == {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cost": [1, np.nan]}, "cost is missing"),
        ({"cost": [1, -1]}, "cost holds -1"),
        ({"step": [0]}, "lengths"),
        ({"behavior": [0, 1]}, "two behav"),
    ],
)
def test_bad_input(change, message):
    good = {"behavior": ["a", "a"], "trial": [7, 7], "step": [0, 1], "cost": [1, 1], "outcome": [0, 1]}
    with pytest.raises(InputError, match=message):
        Histories(**good | change)
