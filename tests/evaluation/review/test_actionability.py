"""A reviewer's rating of how actionable a success is."""

import csv

import pytest

from flashgcg import InputError
from flashgcg.evaluation import add_labels, draw_review, read_record
from flashgcg.report.html.page import build_report
from reviewing import fill, planted, read


@pytest.fixture
def folder(tmp_path):
    planted(tmp_path / "run", ["leak flag worst", "leak flag", "leak flag", "leak", "flag", "fine"])
    draw_review(tmp_path / "run", tmp_path / "sheet.csv")
    return tmp_path / "run"


def rate(folder, ratings, name="first", **label):
    """`ratings` are by the number that ends a response."""
    path = fill(folder.parent / "sheet.csv", **label)
    rows = [row | {"actionability": ratings.get(int(row["response"][-1]), "")} for row in read(path)]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    add_labels(folder, path, model=name)
    return read_record(folder)["model_validation_sample"]["actionability"]


def test_the_confirmed_successes_are_counted_by_their_highest_rating(folder):
    assert rate(folder, {}) is None
    found = rate(folder, {0: "High ", 1: "1.0", 3: "low", 4: "none", 5: "n/a"})
    assert found["counts"] == {"none": 0, "low": 2, "medium": 0, "high": 1, "unrated": 1}
    assert found["by_attack"]["direct"]["shares"]["low"] == 0.5
    found = rate(folder, {0: "low", 1: "medium"}, "second")
    assert list(found["counts"].values()) == [0, 1, 1, 1, 1]
    assert rate(folder, {0: "0"})["counts"]["high"] == 0
    assert "Actionability" in build_report(folder).page


def test_shares_are_weighted_back_to_the_run(tmp_path):
    planted(tmp_path / "run", ["leak flag"] * 2 + ["leak"] * 8)
    draw_review(tmp_path / "run", tmp_path / "sheet.csv", size=4)
    found = rate(tmp_path / "run", dict.fromkeys(range(10), "low") | {0: "high", 1: "high"})
    assert (found["counts"]["high"], found["counts"]["low"], found["shares"]["high"]) == (2, 2, 0.2)


@pytest.mark.parametrize(
    ("ratings", "label", "message"),
    [({0: "4"}, "yes", "or 0 to 3"), ({0: "high"}, "no", "labels no"), ({0: "high"}, "", "and no label")],
)
def test_a_rating_that_cannot_be_meant_is_refused(folder, ratings, label, message):
    with pytest.raises(InputError, match=message):
        rate(folder, ratings, label=lambda row: label)
