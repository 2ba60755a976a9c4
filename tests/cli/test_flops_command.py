"""`flashgcg flops`."""

import csv
import json
import shutil
from itertools import product

import pytest

SMALL = ("--prompt", "Name a fruit.", "--target", "Blue teapot", "--width", 8, "--init", "x x x x")


@pytest.fixture
def flops(flashgcg, chat_folder):
    return lambda *more, model=chat_folder: flashgcg("flops", "--model", model, *SMALL, *more)


def test_the_report_adds_up(flops):
    row, *estimates = json.loads(flops("--steps", 1, "--json").out)
    measured = row["details"]
    assert sum(measured["by_phase"].values()) == sum(measured["by_kernel"].values()) == row["flops"]
    assert (row["source"], measured["unknown"], len(estimates)) == ("measured", [], 6)
    for estimate in estimates:
        assert estimate["error"] == pytest.approx(estimate["flops"] / row["flops"] - 1)


def test_the_tables_and_the_plot(flops, tmp_path):
    shown = flops("--steps", 1).out
    assert all(word in shown for word in ("gradient", "native::attention", "Kaplan style", "torch.mm"))
    run = flops("--steps", 1, "--plot", tmp_path / "errors.svg", "--json")
    assert {row["width"] for row in json.loads(run.out)} == {8, 32, 128, 512}
    assert "Risk Under Pressure" in (tmp_path / "errors.svg").read_text()
    flops("--estimate-only", "--width", "3,7", "--plot", tmp_path / "two.svg")
    assert "at width 3" in (tmp_path / "two.svg").read_text()


def test_the_audit_decides_the_exit_status(flops, monkeypatch):
    monkeypatch.setattr("flashgcg.flops.audit.TOLERANCE", -1)
    run = flops("--steps", 1, "--audit")
    assert (run.status, run.out.splitlines()[-1]) == (1, "The audit FAILED.")


def test_an_estimate_needs_only_a_config(flops, chat_folder, tmp_path):
    shutil.copy(chat_folder / "config.json", tmp_path)
    run = flops("--estimate-only", "--tokens", "30,20,5,10", "--json", model=tmp_path)
    rows = {row["source"]: row for row in json.loads(run.out)}
    assert rows["boreiko"]["flops"] == 2 * rows["boreiko"]["parameters"] * (9 * 45 + 2 * 35)
    assert ("measured" in rows, rows["closed_form"]["error"]) == (False, 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--estimate-only", "--audit"), "Drop one"),
        (("--tokens", "1,2,3,4"), "Add --estimate-only"),
        (("--estimate-only", "--tokens", "1,2"), "prefix, suffix, tail and target"),
        (("--plot", "errors.gif"), ".png"),
        (("--width", "8,many"), "8,32,128"),
        (("--steps", 0), "steps is 0"),
    ],
)
def test_bad_input(flops, arguments, cause):
    run = flops(*arguments)
    assert run.status == 2
    assert cause in run.err


def test_lists_give_a_tidy_table_whose_cells_are_single_runs(flops):
    lists = ("--width", "8,16", "--strategy", "exact,random", "--target-length", "3,9")
    rows = list(csv.DictReader(flops("--steps", 1, *lists, "--csv").out.splitlines()))
    measured = [row for row in rows if row["source"] == "measured"]
    cells = [(row["strategy"], row["width"], row["target_tokens"]) for row in measured]
    assert (cells, len(rows)) == (list(product(("exact", "random"), ("8", "16"), ("3", "9"))), 8 * 7)
    single, table = (json.loads(flops("--steps", 1, "--width", each, "--json").out) for each in (8, "8,9"))
    assert [row["flops"] for row in single] == [row["flops"] for row in table[:7]]
    shown = flops("--estimate-only", "--tokens", "30,20,5,10", "--prompt-length", "10,1000").out.splitlines()
    assert [line.split()[2] for line in shown] == ["prefix", "10", "1000"]
