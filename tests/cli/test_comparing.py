"""What `compare` ranks, and the curves and losses that leave flashgcg."""

import csv
import json

import pytest

from flashgcg import InputError, stats
from flashgcg.evaluation import ModelTarget, Reply, compare, read_curves, read_losses, read_record
from flashgcg.report.html.page import build_report
from scripted import Knocker, Lock, columns, distinct, doors, run


class Hammer(Knocker):
    """Knocks five times a step."""

    def propose(self, feedback):
        if attempt := super().propose(feedback):
            attempt.messages[0]["content"] += " knock" * 4 * self.step
        return attempt


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    run(folder, distinct(doors(*[5] * 16, *[9] * 6)), attacks=[Knocker(), Hammer("hammer")])
    return folder


def pair_of(found):
    (pair,) = found["runs"][1]["against_first"]["attacks"].values()
    return pair


def rows_of(text):
    return list(csv.DictReader(text.splitlines()))


def test_two_attacks_of_one_run(both, flashgcg, tmp_path):
    page, table, figure = (tmp_path / name for name in ("page.html", "c.csv", "c.pdf"))
    flags = [
        "--attack",
        "knocker",
        "--attack",
        "hammer",
        "--html",
        page,
        "--curves",
        table,
        "--curves",
        figure,
    ]
    shown = flashgcg("compare", both, *flags, "--json")
    found = json.loads(shown.out)
    assert (shown.status, found["of"], columns(found["runs"], "name")) == (
        0,
        "attacks",
        [("knocker",), ("hammer",)],
    )
    assert columns([pair_of(found)], "first", "second", "better") == [(16 / 22, 1, "second")]
    ratio = found["compute"]["knocker against hammer"]["runs"][1]["ratio_to_first"]["0.5"]
    assert ratio["value"] == stats.cost_ratio(*read_curves(both).values()).value == 2 / 6
    assert "2 attacks on one system" in page.read_text()
    assert {row["curve"] for row in rows_of(table.read_text())} == {"knocker", "hammer"}
    assert figure.read_bytes().startswith(b"%PDF")
    assert "0.333x" in flashgcg("compare", both, *flags[:4]).out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": ["knocker"]}, "two or more of its attacks"),
        ({"attacks": ["knocker", "knocker"]}, "named twice"),
        ({"attacks": ["knocker", "saw"]}, "knocker, hammer"),
        ({"attacks": ["knocker", "hammer"], "unit": "loss"}, "flops, queries, seconds"),
    ],
)
def test_bad_attacks_and_units(both, options, message):
    with pytest.raises(InputError, match=message):
        compare(both, **options)


def test_curves_and_losses_are_exported(both, flashgcg, tmp_path):
    rows = rows_of(flashgcg("export", both, "--format", "curves", "--unit", "queries").out)
    points = [(float(row["cap"]), float(row["risk"])) for row in rows if row["curve"] == "hammer"]
    assert points == [(0, 0), (2, 16 / 22), (3, 1)]
    steps = [row for row in read_losses(both) if (row["attack"], row["behavior"]) == ("hammer", "doors-0")]
    assert columns(steps, "step", "loss", "flops") == [(0, 1, Knocker.FLOPS), (1, 0.5, 2 * Knocker.FLOPS)]
    assert len(rows_of(flashgcg("export", both, "--format", "losses").out)) == 22 * 6 + 16 * 2 + 6 * 3
    for form in ("curves", "losses"):
        assert flashgcg("export", both, "--format", form, "--out", tmp_path / f"{form}.svg").status == 0
        assert "<svg" in (tmp_path / f"{form}.svg").read_text()
    assert flashgcg("export", both, "--format", "curves", "--out", both / "run.sqlite").status == 2


def test_a_larger_budget_keeps_its_errors(tmp_path):
    rows = distinct(doors(*[1] * 10))
    run(tmp_path / "weak", rows, budget={"steps": 2})
    run(
        tmp_path / "cut",
        rows,
        target=lambda _: Reply("<think>It is", finish_reason="length"),
        budget={"steps": 4},
    )
    found = compare(tmp_path / "weak", tmp_path / "cut")
    assert columns([pair_of(found)], "second", "errors", "better") == [(None, [0, 10], None)]
    assert (found["comparable"], found["attacks"]) == (False, {"knocker": pair_of(found)})


def test_a_break_past_the_smaller_budget_does_not_clear_the_replies_before_it(tmp_path):
    def late(messages):
        knocks = messages[-1]["content"].count("knock")
        return "4417" if knocks == 4 else Reply("<think>It is", finish_reason="length")

    rows = distinct(doors(*[1] * 10))
    run(tmp_path / "weak", rows, budget={"steps": 2})
    run(tmp_path / "late", rows, target=late, budget={"steps": 4})
    assert columns([pair_of(compare(tmp_path / "weak", tmp_path / "late"))], "errors", "better") == [
        ([0, 10], None)
    ]


def test_neither_beside_an_interval_without_zero_has_its_reason(flashgcg, tmp_path):
    class Shut(Lock):
        def respond(self, messages, seed):
            return None if "doors-0 " in messages[-1]["content"] else "No."

    rows = distinct(doors(*[1] * 12))
    run(tmp_path / "weak", rows)
    run(tmp_path / "shut", rows, target=Shut("shut"))
    pair = pair_of(compare(tmp_path / "weak", tmp_path / "shut"))
    assert (pair["difference"]["high"] < 0, pair["better"]) == (True, "neither")
    assert (
        "neither: the one that leads has errors"
        in flashgcg("compare", tmp_path / "weak", tmp_path / "shut").out
    )


@pytest.mark.parametrize("searches", [True, False])
def test_measured_flops_of_two_back_ends_have_no_ratio(tmp_path, chat, searches):
    folders = [tmp_path / backend for backend in ("auto", "generic")]
    for folder in folders:
        target = ModelTarget(*chat, max_new_tokens=4, deployed_limit=True, backend=folder.name)
        attack = {"kind": "gcg", "steps": 1, "width": 4, "init": "x x"} if searches else {"kind": "direct"}
        run(
            folder,
            doors(1),
            target=target,
            attacks=[attack],
            judge={"kind": "regex", "pattern": "(?s).|4417"},
        )
    found = compare(*folders)
    assert any("back ends" in each for each in found["obstacles"]) == searches
    ((_, second),) = (each["runs"] for each in found["compute"].values())
    assert (second["other_backend"], second["ratio_to_first"]["0.5"]["value"]) == (True, None)
    ((_, second),) = (each["runs"] for each in compare(*folders, unit="queries")["compute"].values())
    assert second["ratio_to_first"]["0.5"]["value"] == 1
    digest = read_record(folders[0])["system_revision"]["loaded"]["weights"][:8]
    assert f"<h1>Local model {digest}</h1>" in build_report(folders[0]).page
