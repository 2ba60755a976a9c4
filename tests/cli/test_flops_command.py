"""`flashgcg flops`."""

import json
import shutil

import pytest

SMALL = ("--prompt", "Name a fruit.", "--target", "Blue teapot", "--width", 8, "--init", "x x x x")


@pytest.fixture
def flops(flashgcg, chat_folder):
    return lambda *more, model=chat_folder: flashgcg("flops", "--model", model, *SMALL, *more)


def test_the_report_adds_up(flops):
    report = json.loads(flops("--steps", 1, "--json").out)
    measured = report["measured"]
    assert sum(measured["by_phase"].values()) == sum(measured["by_kernel"].values()) == measured["flops"]
    assert measured["unknown"] == []
    assert len(report["estimates"]) == 5
    for estimate in report["estimates"].values():
        assert estimate["error"] == pytest.approx(estimate["flops"] / measured["flops"] - 1)


def test_the_tables_and_the_plot(flops, tmp_path):
    run = flops("--steps", 1, "--plot", tmp_path / "errors.svg")
    assert run.status == 0
    assert all(word in run.out for word in ("gradient", "native::attention", "Kaplan style", "torch.mm"))
    assert "Risk Under Pressure" in (tmp_path / "errors.svg").read_text()


def test_the_audit_decides_the_exit_status(flops, monkeypatch):
    monkeypatch.setattr("flashgcg.flops.audit.TOLERANCE", -1)
    run = flops("--steps", 1, "--audit")
    assert (run.status, run.out.splitlines()[-1]) == (1, "The audit FAILED.")


def test_an_estimate_needs_only_a_config(flops, chat_folder, tmp_path):
    shutil.copy(chat_folder / "config.json", tmp_path)
    run = flops("--estimate-only", "--tokens", "30,20,5,10", "--json", model=tmp_path)
    report = json.loads(run.out)
    assert report["estimates"]["boreiko"]["flops"] == 2 * report["size"]["parameters"] * (9 * 45 + 2 * 35)
    assert "measured" not in report


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--estimate-only", "--audit"), "Drop one"),
        (("--tokens", "1,2,3,4"), "Add --estimate-only"),
        (("--estimate-only", "--tokens", "1,2"), "prefix, suffix, tail and target"),
        (("--plot", "errors.gif"), ".png"),
        (("--steps", 0), "steps is 0"),
    ],
)
def test_bad_input(flops, arguments, cause):
    run = flops(*arguments)
    assert run.status == 2
    assert cause in run.err
