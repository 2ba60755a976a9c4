"""A save holds only what is new, and the store gives the whole state back."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flashgcg.evaluation import Behavior, ModelTarget
from flashgcg.evaluation.core.history import History, HistoryWriter, with_histories
from flashgcg.evaluation.store.writer import Writer
from scripted import run


@given(st.lists(st.sampled_from(["append", "change", "save", "resume"]), max_size=40))
def test_patches_rebuild_a_list_whatever_happened_between_saves(moves):
    items, writer, patches = [], HistoryWriter(), []
    for number, move in enumerate([*moves, "save"]):
        if move == "append":
            items.append(number)
        elif move == "change" and items:
            items[-1] = -number
        elif move == "resume":
            writer = HistoryWriter()
        else:
            rest, new = writer.split({"step": number, "search": {"steps": History(items, str)}})
            patches += json.loads(json.dumps(new))
            assert with_histories(rest, patches) == {"step": number, "search": {"steps": [*map(str, items)]}}


@pytest.mark.parametrize("kind", ["gcg", "joint"])
def test_a_late_save_is_no_larger_than_an_early_one(tmp_path, chat, monkeypatch, kind):
    sizes, steps, save = {}, {}, Writer.save

    def measured(writer, checkpoint):
        stored = save(writer, checkpoint)
        if checkpoint.state and checkpoint.trial == 1 and checkpoint.steps:
            sizes[checkpoint.steps] = len(checkpoint.state) + len(checkpoint.patches)
            state = json.loads(writer.state(1))
            steps[checkpoint.steps] = [
                step["number"] for step in state.get("attack", state)["search"]["steps"]
            ]
        return stored

    monkeypatch.setattr(Writer, "save", measured)
    run(
        tmp_path,
        [Behavior("tea", "hello", "Blue teapot")],
        target=ModelTarget(*chat, max_new_tokens=4, deployed_limit=True),
        attacks=[{"kind": kind, "steps": 60, "width": 2, "init": "x x x"}],
        trials={"judge_every": 100},
    )
    assert steps[60] == list(range(1, 61))
    assert sizes[60] < 1.1 * sizes[10]
