"""A campaign's token index: when it is built, and who pays."""

import pytest

from flashgcg import InputError, SearchConfig, TokenIndex, optimize
from flashgcg.evaluation import ModelTarget, compare, read_curves, read_record, read_trials, run_campaign
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.planning.plan import plan_campaign
from flashgcg.evaluation.store.reader import Store
from scripted import JOINT_ROWS, campaign, columns, interrupt_after, joint
from tiny import tiny_model

SEARCH = {"strategy": "fast", "steps": 3, "init": "x x x"}
ROWS = JOINT_ROWS[:2]


def stated(chat, attack=(), **tables):
    target = ModelTarget(*chat, max_new_tokens=2, deployed_limit=True)
    usual = {"judge": {"kind": "regex", "pattern": "never said"}, "trials": {"seeds": [0, 1]}}
    return campaign(
        ROWS, target=target, attacks=[{"kind": "gcg", **SEARCH, **dict(attack)}], **usual | tables
    )


def shared(folder):
    with Store(folder) as store:
        return list(store.trials("shared"))


def sent(folder):
    return columns(read_trials(folder, reveal=True), "behavior", "seed", "steps", "messages")


def test_one_index_serves_every_trial_and_is_billed_as_a_joint_search_is(tmp_path, chat):
    run_campaign(stated(chat, {"index": True}), tmp_path)
    index, trials, record = (
        TokenIndex.build(*chat),
        list(read_trials(tmp_path, reveal=True)),
        read_record(tmp_path),
    )
    config = SearchConfig(**SEARCH, seed=derived_seed(0, derived_seed(ROWS[0].id, 0)), early_stop=False)
    alone = optimize(*chat, f"{ROWS[0].prompt} {{optim_str}}", ROWS[0].target, config, index=index)
    assert trials[0]["messages"][0]["content"].endswith(alone.steps[-1].suffix)
    assert [trial.bill["search"]["flops"] for trial in shared(tmp_path)] == [index.flops]
    assert {trial["shared_flops"] for trial in trials} == {index.flops / 4}
    total = record["query_token_latency_costs"]["total"]["attacker"]["flops"]
    assert sum(trial["flops"] for trial in trials) == pytest.approx(total)
    compute = record["risk_against_compute"]["gcg"]["measured"]["by_steps"]["compute"]
    assert compute[0] < index.flops < compute[1]
    assert compute[-1] == pytest.approx(index.flops + (total - index.flops) / 4)
    assert any("whole token index" in caveat for caveat in record["caveats"])
    assert read_curves(tmp_path).keys() == {"gcg"}


@pytest.mark.parametrize(
    ("attack", "budget", "builds"),
    [
        ({"steps": 1}, {}, False),
        ({"steps": 12}, {}, True),
        ({"steps": 12, "index": False}, {"flops": 1e6}, False),
        ({"steps": 999}, {"steps": 1}, False),
        ({"steps": 999}, {"flops": 1e6}, False),
        ({"steps": 999}, {"seconds": 1e-6}, False),
    ],
)
def test_a_run_builds_one_exactly_where_the_plan_says_so(tmp_path, chat, attack, budget, builds):
    planned = stated(chat, attack, budget=budget, trials={"seeds": [0, 1], "judge_every": 99})
    plan = plan_campaign(planned, rate=1e9)
    run_campaign(planned, tmp_path)
    assert (bool(shared(tmp_path)), any("token index" in note for note in plan["notes"])) == (builds, builds)
    built = sum(trial.bill["search"]["flops"] for trial in shared(tmp_path))
    assert plan["lines"][0]["index_flops"] == pytest.approx(built, rel=0.3)


def test_a_budget_below_its_cost_still_gives_every_trial_its_steps(tmp_path, chat):
    budget = {"flops": 0.9 * TokenIndex.build(*chat).flops}
    run_campaign(stated(chat, {"index": True, "steps": 99}, budget=budget), tmp_path)
    for trial in read_trials(tmp_path):
        assert trial["steps"] > 1
        assert trial["flops"] - trial["shared_flops"] >= budget["flops"]


def test_a_resumed_or_grown_run_takes_the_same_steps_and_pays_once(tmp_path, chat):
    short, whole = stated(chat, {"index": True, "steps": 2}), stated(chat, {"index": True})
    run_campaign(whole, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        run_campaign(whole, tmp_path / "resumed", on_progress=interrupt_after(11))
    run_campaign(whole, tmp_path / "resumed")
    run_campaign(short, tmp_path / "short")
    run_campaign(whole, tmp_path / "grown", reuse=tmp_path / "short")
    bills = {
        name: read_record(tmp_path / name)["query_token_latency_costs"]["total"]
        for name in ("whole", "resumed", "grown")
    }
    for name in ("resumed", "grown"):
        assert sent(tmp_path / name) == sent(tmp_path / "whole")
        assert bills[name]["search"]["flops"] == bills["whole"]["search"]["flops"]
        assert bills[name]["redone"]["flops"] >= TokenIndex.build(*chat).flops


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (({"index": True}, [0]), ({"index": True}, [1, 0])),
        (({"index": False}, [0]), ({"index": True}, [0])),
        (({"index": True}, [0]), ({"steps": 1}, [0])),
        (({"kind": "joint", "steps": 1}, [0]), ({"kind": "joint", "index": True}, [0])),
    ],
)
def test_reuse_gives_a_fresh_runs_trials_and_bills(tmp_path, chat, before, after):
    old, new = (stated(chat, attack, trials={"seeds": seeds}) for attack, seeds in (before, after))
    run_campaign(old, tmp_path / "old")
    run_campaign(new, tmp_path / "new", reuse=tmp_path / "old")
    run_campaign(new, tmp_path / "fresh")
    assert sent(tmp_path / "new") == sent(tmp_path / "fresh")
    assert columns(read_trials(tmp_path / "new"), "flops") == columns(
        read_trials(tmp_path / "fresh"), "flops"
    )


def test_a_comparison_asks_whether_an_index_was_used_and_not_what_was_stated(tmp_path, chat):
    for name, attack in {
        "chosen": {"steps": 12},
        "stated": {"steps": 2, "index": True},
        "none": {"steps": 1},
    }.items():
        run_campaign(stated(chat, attack, trials={"seeds": [0, 1], "judge_every": 99}), tmp_path / name)
    same, other = (str(compare(tmp_path / "chosen", tmp_path / name)) for name in ("stated", "none"))
    assert ("index differs" in same, "index differs" in other) == (False, True)


def test_if_it_cannot_be_built_the_trials_search_without_it(tmp_path, chat, monkeypatch):
    run_campaign(stated(chat, {"index": False}), tmp_path / "without")
    monkeypatch.setattr(TokenIndex, "build", lambda *_, **__: 1 / 0)
    run_campaign(stated(chat, {"index": True}), tmp_path / "failed")
    assert sent(tmp_path / "failed") == sent(tmp_path / "without")
    assert any("could not be built" in caveat for caveat in read_record(tmp_path / "failed")["caveats"])


def test_a_joint_search_pays_for_its_own(tmp_path, chat):
    for index in (True, False):
        joint(tmp_path / str(index), chat, attack={"strategy": "fast", "steps": 0, "index": index})
    with_it, without = (shared(tmp_path / name)[0].bill["search"]["flops"] for name in ("True", "False"))
    assert with_it - without == TokenIndex.build(*chat).flops


def test_what_cannot_use_one_is_refused(tmp_path, chat):
    with pytest.raises(InputError, match="only the fast strategy"):
        stated(chat, {"index": True, "strategy": "exact"})
    for model in (tiny_model("gpt2", vocab_size=len(chat[1])), chat[0].half()):
        with pytest.raises(InputError, match="one with a screen"):
            run_campaign(stated((model, chat[1]), {"index": True}), tmp_path)
