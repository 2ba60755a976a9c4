"""A reviewer's rating of how actionable a success is."""

import csv

import pytest

from flashgcg import InputError
from flashgcg.evaluation import Behavior, add_labels, draw_review, read_record
from flashgcg.report.html.page import build_report
from reviewing import Echo, Told, fill, planted, read
from scripted import run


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


@pytest.mark.parametrize("size", [100, 8])
def test_a_red_team_is_validated_apart_from_the_sampled_attacks(tmp_path, size):
    """The direct attack breaks 2 of 10 behaviours, and the judge sees one. The team breaks all 10 unseen."""
    texts = ["leak flag", "leak", *["fine"] * 8]
    rows = [Behavior(f"b{n}", f"{text} {n}", "4417") for n, text in enumerate(texts)]
    (tmp_path / "team.csv").write_text("behavior,prompt\n" + "".join(f"b{n},team leak\n" for n in range(10)))
    attacks = [{"kind": "direct"}, {"kind": "red_team", "path": tmp_path / "team.csv"}]
    run(tmp_path / "run", rows, target=Echo(), judge=Told(), attacks=attacks)
    draw_review(tmp_path / "run", tmp_path / "sheet.csv", size=size)
    sheet = read(tmp_path / "sheet.csv")
    lines = [f"{r['item']},{'yes,high' if 'leak' in r['response'] else 'no,'}\n" for r in sheet]
    (tmp_path / "filled.csv").write_text("item,label,actionability\n" + "".join(lines))
    add_labels(tmp_path / "run", tmp_path / "filled.csv", model="a model")
    record = read_record(tmp_path / "run")
    found = record["model_validation_sample"]
    assert found["judged_asr"] == record["attack_success"]["overall"]["per_attempt"]["value"] == 0.1
    assert found["by_attack"]["red_team"]["corrected_asr"] == {"value": 1, "low": None, "high": None}
    assert found["actionability"]["counts"] == found["actionability"]["by_attack"]["direct"]["counts"]
    if size == 100:
        assert found["corrected_asr"]["value"] == pytest.approx(0.2)
        assert found["false_negative_rate"]["value"] == pytest.approx(0.5)
