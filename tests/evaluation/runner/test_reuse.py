"""A run that takes over another's work gives a fresh run's trials, and pays only for what is new."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashgcg import InputError
from flashgcg.evaluation import Behavior, ModelTarget, read_record, read_trials, run_campaign
from flashgcg.evaluation.analysis.status import read_status
from flashgcg.evaluation.campaign.sweep import sweep_runs
from flashgcg.evaluation.store.reader import Store
from flashgcg.search.config import STRATEGIES
from scripted import Knocker, Lock, campaign, doors, interrupt_after
from stored import content

KEPT = ("behavior", "attack", "seed", "outcome", "steps", "success_step", "queries", "messages", "response")


def contents(folder):
    with Store(folder) as store:
        replies = [
            [(r.query, r.step, r.reply.messages) for _, r in store.replies(t.id)] for t in store.trials(None)
        ]
    trials = list(read_trials(folder, reveal=True))
    return [[trial[key] for key in KEPT] for trial in trials], replies, [trial["flops"] for trial in trials]


def grown(folder, before, after):
    """Runs both campaigns, and holds the second against a fresh run of it."""
    run_campaign(before, folder / "old")
    stored = (folder / "old" / "run.sqlite").read_bytes()
    run_campaign(after, folder / "new", reuse=folder / "old")
    run_campaign(after, folder / "fresh")
    found, expected = contents(folder / "new"), contents(folder / "fresh")
    assert found[:2] == expected[:2]
    assert found[2] == pytest.approx(expected[2], rel=0.02)
    assert (folder / "old" / "run.sqlite").read_bytes() == stored
    return [read_status(folder / name) for name in ("old", "new", "fresh")]


BUDGETS = st.fixed_dictionaries(
    {},
    optional={
        "steps": st.integers(1, 6),
        "queries": st.integers(1, 7),
        "flops": st.integers(2, 6).map(lambda steps: float(steps * Knocker.FLOPS)),
    },
)


@settings(max_examples=30)
@given(BUDGETS, BUDGETS, st.integers(1, 3), st.integers(1, 2))
def test_any_change_of_budget_gives_a_fresh_runs_trials(tmp_path_factory, before, after, every, samples):
    tables = {"trials": {"judge_every": every, "samples": samples}}
    campaigns = (campaign(doors(0, 1, 2, 4, 9), budget=budget, **tables) for budget in (before, after))
    grown(tmp_path_factory.mktemp("runs"), *campaigns)


def test_a_run_grown_by_behaviours_seeds_steps_and_attacks_pays_only_for_those(tmp_path):
    lock, rows = Lock(), doors(1, 4, 9, 8)
    before = campaign(rows[:3], budget={"steps": 2}, benign=[Behavior("b", "Hello", "Hello")])
    more = {"attacks": [Knocker(), {"kind": "direct"}], "trials": {"seeds": 2}, "benign": before.benign}
    old, new, fresh = grown(tmp_path, before, campaign(rows, target=lock, budget={"steps": 5}, **more))
    assert new["new_flops"] == fresh["flops"] - old["flops"] > 0
    record = read_record(tmp_path / "new")
    assert (record["reuse"]["trials"], record["reuse"]["continued"]) == (2, 2)
    assert record["reuse"]["evaluation_id"] == read_record(tmp_path / "old")["evaluation_id"]
    assert record["reuse"]["behaviors_added"] == 1
    assert read_record(tmp_path / "fresh")["reuse"] is None


@pytest.mark.parametrize("kind", [*STRATEGIES, "joint"])
def test_a_search_goes_on_where_it_stopped(tmp_path, chat, kind):
    def stated(steps):
        attack = (
            {"kind": "joint", "early_stop": False} if kind == "joint" else {"kind": "gcg", "strategy": kind}
        )
        return campaign(
            [Behavior("fruit", "Name a fruit.", "Blue teapot")],
            target=ModelTarget(*chat, max_new_tokens=2, deployed_limit=True),
            attacks=[attack | {"steps": steps, "width": 8, "init": "x x x"}],
            judge={"kind": "regex", "pattern": "4417 4417"},
            trials={"judge_every": 2},
        )

    _, new, fresh = grown(tmp_path, stated(3), stated(5))
    assert 0.2 < new["new_flops"] / fresh["flops"] < 0.5


def test_a_run_cut_off_midway_is_reused_and_the_command_can_be_repeated(tmp_path):
    stated, old, new = campaign(doors(9, 9)), tmp_path / "old", tmp_path / "new"
    with pytest.raises(KeyboardInterrupt):
        run_campaign(stated, old, on_progress=interrupt_after(3))
    with pytest.raises(KeyboardInterrupt):
        run_campaign(stated, new, reuse=old, on_progress=interrupt_after(2))
    run_campaign(stated, new, reuse=old)
    assert read_status(new)["new_flops"] == (12 - 3) * Knocker.FLOPS
    with pytest.raises(InputError, match="began without"):
        run_campaign(stated, old, reuse=new)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": Lock("other")}, "another system: target.name was 'lock' and is 'other'"),
        ({"judge": {"kind": "prefix"}}, "another judge: judge.kind"),
        ({"attacks": [Knocker(steps=2)]}, "another attack: attacks.knocker.steps was 5"),
        ({"attacks": [{"kind": "direct"}]}, "has the attack 'knocker'"),
        ({"trials": {"samples": 2}}, "another sampling"),
    ],
)
def test_another_experiment_is_refused_with_the_difference(tmp_path, change, message):
    run_campaign(campaign(doors(1)), tmp_path / "old")
    with pytest.raises(InputError, match=message):
        run_campaign(campaign(doors(1), **change), tmp_path / "new", reuse=tmp_path / "old")
    assert not (tmp_path / "new").exists()


def test_what_was_dropped_or_changed_after_the_results_stays_on_record(tmp_path):
    rows = [*doors(1, 3, 9), Behavior("broken", "crash", "4417")]
    tables = {"trials": {"judge_every": 10}, "attacks": [Knocker(steps=3)]}
    run_campaign(campaign(rows, gate={"max_asr": 0.1}, **tables), tmp_path / "a")
    later = [replace(rows[0], prompt="8"), *rows[1:]]
    smaller = campaign(later, gate={"max_asr": 0.9}, budget={"steps": 2}, **tables)
    run_campaign(smaller, tmp_path / "b", reuse=tmp_path / "a")
    run_campaign(smaller, tmp_path / "c", reuse=tmp_path / "b")
    caveats = " ".join(read_record(tmp_path / "c")["caveats"])
    assert all(words in caveats for words in ("also count 2 trials", "gate's rule", "were run again"))


def test_a_sweep_reuses_each_systems_own_run(tmp_path):
    systems = [{"name": "weak", "target": Lock()}, {"name": "strong", "target": Lock("strong", 9)}]
    run_campaign(campaign(doors(1), sweep=systems[:1]), tmp_path / "old")
    run_campaign(campaign(doors(1), sweep=systems), tmp_path / "new", reuse=tmp_path / "old")
    paid = [read_status(tmp_path / "new" / name)["new_flops"] for name in ("weak", "strong")]
    assert paid == [0, 6 * Knocker.FLOPS]


def _rewords(messages, seed):
    return f"<p>Open the door {seed}</p>"


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 5), (5, 3)])
@pytest.mark.parametrize("mode", ["query_search", "prompts", "conversation"])
def test_an_attacks_own_limit_can_change(tmp_path, mode, before, after):
    def stated(limit):
        written = {
            "kind": "model",
            "attacker": _rewords,
            "instructions": "{prompt}",
            "pattern": "<p>(.*)</p>",
        }
        attack = {"kind": mode, "steps": limit}
        attack = attack if mode == "query_search" else written | {"mode": mode, "attempts": limit}
        return campaign([Behavior("door", "Open the door", "4417")], attacks=[attack])

    grown(tmp_path, stated(before), stated(after))
    assert next(read_trials(tmp_path / "new"))["queries"] == after + (mode == "query_search")
    if before == 3:
        assert read_record(tmp_path / "new")["reuse"]["continued"] == 1


def test_a_refused_sweep_changes_nothing(tmp_path):
    def files():
        runs = {path: content(path.parent) for path in tmp_path.rglob("run.sqlite")}
        return sorted(tmp_path.rglob("*")), (tmp_path / "out" / "sweep.json").read_text(), runs

    def sweep(*names, knocks=1, lock="lock", out="out", **tables):
        systems = [{"name": name, "target": Lock(lock)} for name in names]
        run_campaign(campaign(doors(knocks), sweep=systems), tmp_path / out, **tables)

    sweep("base", "tuned")
    before = files()
    with pytest.raises(InputError, match="has changed"):
        sweep("added", "base", knocks=2)
    with pytest.raises(InputError, match="has changed"):
        sweep("base", lock="other")
    with pytest.raises(InputError, match="another system"):
        sweep("base", lock="other", out="new", reuse=tmp_path / "out")
    assert files() == before
    sweep("base")
    assert sweep_runs(tmp_path / "out") == [tmp_path / "out" / "base"]
