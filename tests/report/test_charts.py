from hypothesis import given
from hypothesis import strategies as st

from flashgcg.report.html import filters
from flashgcg.report.html.charts import Chart, linear_axis, log_axis, share_axis


@given(st.lists(st.just(0.0) | st.floats(1e-6, 1e24) | st.floats(-50, -1e-6), min_size=1, max_size=5))
def test_an_axis_holds_its_values_under_a_few_distinct_ticks(values):
    axis = linear_axis("x", values)
    assert axis.low <= min(values) + 1e-9 * (axis.high - axis.low)
    assert axis.high >= max(values) - 1e-9 * (axis.high - axis.low)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 8


def test_a_log_axis_spaces_decades_evenly():
    axis = log_axis("FLOPs", [0, 2e10, 7e13])
    assert list(axis.ticks.values()) == ["10G", "100G", "1T", "10T", "100T"]
    assert axis.place([0, 1e11, 1e14]).tolist() == [0, 25, 100]


def test_stairs_stay_level_until_the_next_point():
    chart = Chart(linear_axis("x", [10]), share_axis("y"))
    chart.add("", "", [2, 10], [0.25, 1], stairs=True)
    assert chart.lines[0].points == "20.0,75.0 100.0,75.0 100.0,0.0"


def test_a_long_message_keeps_its_suffix():
    shown = filters.visible("a" * 10_000 + " suffix")
    assert shown.endswith(" suffix")
    assert "[6,007 characters left out]" in shown


def test_efficiencies_have_three_digits_and_no_exponent():
    shown = [filters.efficiency(value / 1e14) for value in (367_412, 1_221_000, 12.0, 0.00001234, 0)]
    assert shown == ["367,000", "1,220,000", "12", "0.0000123", "0"]
