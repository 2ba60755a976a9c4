import pytest

from flashgcg.report.formatting import flop_count, percent
from flashgcg.report.terminal import show_table


@pytest.mark.parametrize(
    ("share", "text"),
    [
        (0, "0%"),
        (1, "100%"),
        (0.125, "12.5%"),
        (0.0004, "0.04%"),
        (0.9996, "99.96%"),
        (0.001, "0.1%"),
        (0.00003, "0.003%"),
        (1e-9, "<0.00001%"),
        (-0.25, "-25%"),
        (0.1 + 0.2 + 0.7 - 1e-16, "100%"),
    ],
)
def test_a_rare_success_is_not_rounded_away(share, text):
    assert percent(share) == text


def test_flops_take_the_prefix_of_their_rounded_value():
    assert [flop_count(n) for n in (0, 999, 12_340, 999_990_000)] == [
        "0 FLOP",
        "999 FLOP",
        "12.34 kFLOP",
        "1 GFLOP",
    ]


def test_a_table_aligns_wide_characters_and_shows_markup_as_text(capsys):
    show_table(("id", "n"), [("暗証", "1"), ("[red]\x1b", "22")], right=[1])
    assert capsys.readouterr().out.splitlines() == ["id          n", "暗証        1", "[red]\\x1b  22"]


def test_a_long_row_stays_one_line(capsys):
    show_table(("id",), [("word " * 100 + "end",)])
    assert capsys.readouterr().out == "id\n" + "word " * 100 + "end\n"
