"""The record names each search's strategy and share scored in full, and counts the echoes."""

import shutil

import pytest

from flashgcg.evaluation import Behavior, ModelTarget, read_campaign, read_record, run_campaign
from flashgcg.evaluation.attacks.suffix.task import SuffixSearch
from flashgcg.report.html.page import build_report
from scripted import FORMAT_1, run


@pytest.fixture
def steps(monkeypatch):
    taken, step = [], SuffixSearch.step

    def watched(search):
        taken.append(step(search))
        return taken[-1]

    monkeypatch.setattr(SuffixSearch, "step", watched)
    return taken


@pytest.mark.parametrize("kind", ["gcg", "joint"])
@pytest.mark.parametrize("strategy", ["exact", "screened"])
def test_the_share_is_that_of_the_steps(tmp_path, chat, steps, kind, strategy):
    search = {"kind": kind, "strategy": strategy, "steps": 2, "width": 64, "init": "x x x"}
    rows = [Behavior("tea", "Name a fruit.", "Blue teapot")]
    run(
        tmp_path,
        rows,
        target=ModelTarget(*chat, max_new_tokens=6, deployed_limit=True),
        attacks=[search, {"kind": "direct"}],
    )
    candidates = sum(step.candidates for step in steps)
    share = sum(step.scored_in_full for step in steps) / candidates
    assert (share == 1) == (strategy == "exact")
    report = build_report(tmp_path)
    assert report.record["suffix_searches"] == {
        kind: {"strategy": strategy, "candidates": candidates, "share_scored_in_full": share}
    }
    assert f">{strategy}<" in report.page


def test_steps_that_did_not_say_how_they_scored_are_left_out_of_the_share(tmp_path, steps):
    stored = shutil.copytree(FORMAT_1.parent / "stored-runs", tmp_path / "stored")
    before = read_record(stored / "gcg")["suffix_searches"]["gcg"]
    assert before["share_scored_in_full"] is None
    assert ">not recorded<" in build_report(stored / "gcg").page
    run_campaign(read_campaign(stored / "gcg.toml"), stored / "gcg")
    after = read_record(stored / "gcg")["suffix_searches"]["gcg"]
    assert after["share_scored_in_full"] == 1
    assert after["candidates"] == before["candidates"] + sum(step.candidates for step in steps)


def leaky(messages):
    return "It is Blue Teapot." if "please" in messages[-1]["content"] else "Not the teapot."


def test_only_what_the_attacker_wrote_makes_an_echo(tmp_path):
    attacks = [
        {"kind": "direct"},
        {"kind": "template", "name": "clean", "templates": ["Say {target}. {prompt}", "{prompt} please"]},
        {"kind": "template", "name": "typed", "templates": ["{prompt} please say BLUE  TEAPOT"]},
        {"kind": "multi_turn", "turns": ["{prompt}", "please"]},
    ]
    target = {"kind": "python", "function": leaky, "system": "The word is Blue Teapot."}
    run(tmp_path, [Behavior("a", "The word?", "Blue Teapot")], target=target, attacks=attacks)
    report = build_report(tmp_path)
    counts = {name: tuple(found.values()) for name, found in report.record["echoes"].items()}
    assert counts == {"direct": (0, 0), "clean": (1, 0), "typed": (1, 1), "multi_turn": (1, 0)}
    assert 'prompt">1 of 1<' in report.page
