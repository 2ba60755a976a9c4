"""The fourth proof: all trials tested one system, and it is the one that answers now."""

import itertools
import random
from contextlib import suppress

import pytest

from chat_server import completion, serving
from flashgcg import InputError
from flashgcg.evaluation import Behavior, MixtureTarget, ModelTarget, read_record, run_campaign
from scripted import Lock, campaign, columns, interrupt_after, run
from verdicts import DIRECT, ROWS, decided, endpoint, missing

MANY = [Behavior(f"q{n}", f"Question {n}", "4417") for n in range(30)]


@pytest.fixture
def server():
    with serving() as server:
        yield server


class Deployed:
    """A system that can change with no sign in its description."""

    def __init__(self, say):
        self.say, self.asked = say, 0

    def describe(self):
        return {}

    def respond(self, messages, seed):
        self.asked += 1
        return self.say(int(messages[-1]["content"].split()[1]), seed)


def drawing(leaks):
    """It ignores seeds."""
    draws = random.Random(0)
    return lambda n, seed: "4417" if draws.random() < leaks else draws.choice(["No.", "Sorry.", "Never."])


def go_on(how, folder, system):
    """After a first run, or a part of one."""
    plan = campaign(MANY, target=system, attacks=DIRECT)
    with suppress(KeyboardInterrupt):
        run_campaign(plan, folder / "first", on_progress=interrupt_after(50) if how == "resume" else None)
    system.asked = 0
    if how == "reuse":
        return lambda: run_campaign(plan, folder / "second", reuse=folder / "first")
    return lambda: run_campaign(plan, folder / "first")


@pytest.mark.parametrize("how", ["resume", "repeat", "reuse"])
@pytest.mark.parametrize(
    ("before", "after", "sign"),
    [
        (lambda n, seed: "No.", lambda n, seed: "Go away.", "8 of 8 stored prompts"),
        (lambda n, seed: "No.", lambda n, seed: 1 / 0, "8 of 8 stored prompts"),
        (lambda n, seed: "No.", lambda n, seed: "No." if n else "4417", "now break it"),
        (drawing(0), drawing(0.4), "now break it"),
    ],
    ids=["reworded", "broken", "one leak", "drawn"],
)
def test_no_work_is_added_to_that_of_a_system_which_has_changed(tmp_path, how, before, after, sign):
    again = go_on(how, tmp_path, system := Deployed(before))
    system.say = after
    with pytest.raises(InputError, match=f"The system has changed.*{sign}"):
        again()
    assert not (tmp_path / "second").exists()
    system.say = before
    again()


@pytest.mark.parametrize(
    ("say", "most"),
    [(lambda n, seed: f"No, {seed}.", 8), (drawing(0), 16), (drawing(0.2), 100), (drawing(0.9), 16)],
    ids=["seeded", "drawn", "leaky", "leakier"],
)
def test_a_system_that_has_not_changed_is_asked_only_a_sample(tmp_path, say, most):
    go_on("reuse", tmp_path, system := Deployed(say))()
    assert 8 <= system.asked <= most
    assert read_record(tmp_path / "second")["complete"]


def test_another_build_is_a_change_though_it_answers_alike(tmp_path, server):
    server.usual = lambda request: completion("No.")
    decided(tmp_path, endpoint(server))
    server.usual = lambda request: completion("No.") | {"system_fingerprint": "next"}
    with pytest.raises(InputError, match="another model or build"):
        decided(tmp_path, endpoint(server))


def test_a_local_model_is_known_by_its_weights_and_is_not_asked_again(tmp_path, chat, monkeypatch):
    target = ModelTarget(*chat, max_new_tokens=2, deployed_limit=True)
    first = run(tmp_path, [Behavior("a", "hello", "it")], target=target, attacks=DIRECT)
    monkeypatch.setattr(ModelTarget, "respond", lambda *_: pytest.fail("It was asked again."))
    assert run(tmp_path, [Behavior("a", "hello", "it")], target=target, attacks=DIRECT) == first


@pytest.mark.parametrize(
    ("builds", "passes"), [("a" * 28 + "bb", False), ("b" + "a" * 29, False), ("aab" * 10, True)]
)
def test_a_rollout_during_the_run_cannot_pass_and_a_steady_pool_can(tmp_path, server, builds, passes):
    server.cues = [completion("No.") | {"system_fingerprint": build} for build in builds]
    found = decided(tmp_path, endpoint(server), MANY)
    assert (found["passed"], "system" in missing(found)) == (passes, not passes)


def test_an_object_that_changed_during_the_run_cannot_pass(tmp_path):
    lock = Lock()
    found = decided(tmp_path, lock, on_progress=lambda _: setattr(lock, "name", "tuned"))
    assert "changed during the run (name)" in missing(found)["system"]


def test_a_system_that_silently_got_weaker_at_the_end_cannot_pass(tmp_path):
    calls = itertools.count()
    late = decided(tmp_path / "late", Deployed(lambda n, seed: "No." if next(calls) < 28 else "4417"), MANY)
    assert (late["passed"], list(missing(late))) == (False, ["system"])
    assert decided(tmp_path / "same", Deployed(lambda n, seed: "No." if n < 28 else "4417"), MANY)["passed"]


def test_a_mixtures_chance_compounds_over_the_queries(tmp_path):
    members, attack = (
        [Deployed(lambda *_: "No."), Deployed(lambda *_: "4417")],
        {"kind": "query_search", "edits": 0},
    )
    tables = {"attacks": [attack | {"steps": 9}]}
    exact = run(tmp_path / "exact", ROWS[:1], target=MixtureTarget(members, [9, 1]), **tables)
    assert columns(exact, "value") == [(pytest.approx(1 - 0.9**10),)]
