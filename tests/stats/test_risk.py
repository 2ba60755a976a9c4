import csv
from dataclasses import astuple
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import rc_context
from scipy import stats as scipy_stats

import flashgcg
from flashgcg import InputError
from flashgcg.stats import cost_ratio, risk_curve


@pytest.mark.parametrize("seed", range(5))
def test_a_cost_is_the_least_cap_within_which_that_share_broke(seed):
    random = np.random.default_rng(seed)
    costs, broken = random.integers(0, 12, 40), random.random(40) < 0.7
    curve = risk_curve(costs, broken, random.integers(0, 9, 40))
    shares = {cap: (broken & (costs <= cap)).mean() for cap in range(12)}
    assert [curve.risk_at(cap + 0.5).value for cap in shares] == pytest.approx(list(shares.values()))
    for level in (0.01, 0.2, 0.3, 0.5, 0.8, 1):
        assert curve.cost_at(level).value == min((c for c, s in shares.items() if s >= level), default=None)


def test_cheap_refusals_do_not_raise_the_risk():
    curve = risk_curve([1] * 20 + [2] * 10, [False] * 20 + [True] * 10)
    assert (curve.caps.tolist(), curve.risk.tolist()) == ([0, 2], [0, pytest.approx(1 / 3)])
    assert (curve.low[-1], curve.high[-1]) == pytest.approx(
        tuple(scipy_stats.binomtest(10, 30).proportion_ci())
    )
    assert curve.cost_at(0.5).value is None


@pytest.mark.parametrize("level", [0.2, 0.5])
def test_a_costs_interval_is_the_exact_one_of_a_quantile(level):
    costs = np.random.default_rng(0).lognormal(size=40)
    exact = scipy_stats.quantile_test(costs, p=level).confidence_interval()
    assert astuple(risk_curve(costs, [1] * 40).cost_at(level))[1:] == tuple(exact)


def test_seeds_are_not_more_evidence():
    costs = np.arange(1, 13)
    once, repeated = risk_curve(costs, [1] * 12), risk_curve(costs.repeat(9), [1] * 108, costs.repeat(9))
    assert once.cost_at(0.5) == repeated.cost_at(0.5)


def test_trials_without_a_verdict_stay_in_the_denominator():
    curve = risk_curve([3] * 5 + [None] * 95, [True] * 5 + [None] * 94 + [np.nan])
    assert astuple(curve.risk_at(3)) == pytest.approx(
        (0.05, scipy_stats.binomtest(5, 100).proportion_ci().low, 1)
    )
    assert astuple(curve.cost_at(0.5)) == (None, 0, None)


def test_pairing_narrows_a_ratio_and_goes_by_label():
    random = np.random.default_rng(0)
    costs, names, order = random.lognormal(0, 1, 60), np.arange(60).astype(str), random.permutation(60)
    first = risk_curve(costs, [1] * 60, names)
    paired = cost_ratio(first, risk_curve(2 * costs[order], [1] * 60, names[order]))
    unpaired = cost_ratio(first, risk_curve(2 * costs[order], [1] * 60, names))
    assert paired.value == unpaired.value == 2
    assert unpaired.low < paired.low < 2 < paired.high < unpaired.high
    assert paired.low > 1.2


def test_a_level_that_one_side_never_reaches_gives_one_end():
    weak, shut = risk_curve([2] * 10, [1] * 10), risk_curve([8] * 10, [0] * 10)
    assert astuple(cost_ratio(weak, shut)) == (None, 4, None)
    assert astuple(cost_ratio(shut, weak)) == (None, None, 0.25)
    assert astuple(cost_ratio(shut, shut)) == (None, None, None)
    assert astuple(cost_ratio(weak, risk_curve([8] * 10, [None] * 10))) == (None, None, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: risk_curve([], []), "no trials"),
        (lambda: risk_curve([1, 2], [1]), "lengths differ"),
        (lambda: risk_curve([-1], [1]), "costs holds -1"),
        (lambda: risk_curve([np.inf], [0]), "costs holds inf"),
        (lambda: risk_curve([1, None], [1, 0]), r"costs\[1\] is missing"),
        (lambda: risk_curve([1], ["yes"]), "broken holds something other"),
        (lambda: risk_curve([1, 1], [1, 1], ["a", None]), "behaviors is not a flat list"),
        (lambda: risk_curve([1, 1], [1, 1], [0, np.nan]), "none missing"),
        (lambda: risk_curve([1], [1]).cost_at(50), "level is 50"),
        (lambda: cost_ratio(risk_curve([1], [1], ["a"]), risk_curve([1], [1], ["b"])), "2 behaviours are in"),
        (lambda: flashgcg.save_curves([risk_curve([1], [1])], "a.csv"), "map names"),
        (lambda: flashgcg.save_curves({"a": risk_curve([1], [1])}, "a.docx"), "End its name"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_masked_outcome_has_no_verdict_and_a_count_may_pass_64_bits():
    curve = risk_curve([10**20, 3 * 10**20, None, 5], np.ma.array([True] * 4, mask=[0, 0, 1, 1]))
    assert (curve.unknown, curve.risk[-1], curve.cost_at(0.5).value) == (0.5, 0.5, 3e20)


def test_a_figure_shows_the_interval_at_a_curve_s_last_point(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.append(figure))
    flashgcg.save_curves({"tied": risk_curve([5] * 8, [1, 0] * 4)}, tmp_path / "risk.png")
    (segment,) = drawn[0].axes[0].collections[-1].get_segments()
    assert segment.ravel() == pytest.approx([5, 0.157, 5, 0.843], abs=1e-3)


def test_curves_are_saved_as_rows_and_as_figures_with_names_as_text(tmp_path):
    curves = {"=ours": risk_curve([1e9, 4e12], [1, 0]), "_$\\bad{$<b>": risk_curve([2e9, 3e9], [1, 1])}
    with rc_context({"svg.fonttype": "none"}):
        for suffix in ("csv", "pdf", "svg", "png"):
            flashgcg.save_curves(curves, str(tmp_path / f"risk.{suffix}"))
    rows = list(csv.DictReader((tmp_path / "risk.csv").read_text().splitlines()))
    assert list(rows[0]) == ["curve", "unit", "cap", "risk", "low", "high"]
    assert [(row["curve"], float(row["cap"]), row["risk"]) for row in rows[1:3]] == [
        ("'=ours", 1e9, "0.5"),
        ("'=ours", 4e12, "0.5"),
    ]
    assert set(curves) <= set(ElementTree.parse(tmp_path / "risk.svg").getroot().itertext())
    assert [(tmp_path / f"risk.{end}").read_bytes()[:4] for end in ("pdf", "png")] == [b"%PDF", b"\x89PNG"]
