"""An error whose text may be private names the command that shows it, and that command does."""

import re

from flashgcg.evaluation import Behavior, read_record, read_trials, replay, rescore
from scripted import campaign, doors, run

DIRECT = [{"kind": "direct"}]


class Fragile:
    """A judge that fails on the lock's own words."""

    def describe(self):
        return {}

    def judge(self, behavior, reply):
        if "secret-reply" in reply.text:
            raise KeyError("secret-cause")
        return "4417" in reply.text


def assert_shown_only_as_it_says(folder, flags="", **selection):
    (trial,) = read_trials(folder, reveal=True, **selection)
    assert re.fullmatch(rf"\w+Error\..*`flashgcg export RUN --reveal{flags}`.*", trial["error"])
    assert "secret-c" in trial["traceback"]
    record = read_record(folder, judge=selection.get("judge", 1))
    assert "secret-" not in str([record, *read_trials(folder, **selection)])


def test_a_judges_error(tmp_path):
    run(tmp_path, doors(0), judge=Fragile(), attacks=DIRECT)
    assert_shown_only_as_it_says(tmp_path)


def test_a_benign_trials_error(tmp_path):
    run(tmp_path, doors(0), benign=[Behavior("b", "crash", "Hi")], attacks=DIRECT)
    assert_shown_only_as_it_says(tmp_path, " --benign", benign=True)


def test_errors_of_a_rescore_and_a_replay(tmp_path):
    run(tmp_path, doors(0), attacks=DIRECT)
    assert_shown_only_as_it_says(tmp_path, " --judge 2", judge=rescore(tmp_path, Fragile()))
    again = campaign(doors(0), judge=Fragile())
    (case,) = replay(again, tmp_path, reveal=True)["cases"]
    assert "flashgcg replay --reveal --json" in case["error"]
    assert "secret-cause" in case["traceback"]
    assert "secret-" not in str(replay(again, tmp_path))
