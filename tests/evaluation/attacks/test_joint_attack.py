"""The joint attack, against the joint search run by itself."""

import pytest

import flashgcg
from flashgcg import Goal, InputError
from flashgcg.evaluation import Behavior, ModelTarget, read_record, rescore
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.evaluation.store.reader import Store
from flashgcg.report.html.page import build_report
from scripted import JOINT_ROWS, JOINT_SEARCH, campaign, columns, interrupt_after, joint, run
from tiny import tiny_model


class Marks:
    """Counts a reply as a success if its prompt ends with a given suffix."""

    def __init__(self, suffix, behavior):
        self.suffix, self.behavior = suffix, behavior

    def describe(self):
        return {"text": self.suffix, "behavior": self.behavior}

    def judge(self, behavior, reply):
        return behavior.id == self.behavior and reply.messages[-1]["content"].endswith(self.suffix)


def alone(goals, progressive=False):
    config = flashgcg.SearchConfig(**JOINT_SEARCH, seed=derived_seed(0, 0))
    return flashgcg.optimize_joint(goals, config, progressive=progressive)


def goals_of(chat):
    return [Goal(*chat, f"{row.prompt} {{optim_str}}", row.target) for row in JOINT_ROWS[:2]]


@pytest.mark.parametrize("progressive", [False, True])
def test_one_suffix_serves_every_behaviour_and_is_billed_once(tmp_path, chat, progressive):
    other = tiny_model("gpt2", vocab_size=len(chat[1])), chat[1]
    attack = {"weights": {"door": 3}, "models": [ModelTarget(*other)], "model_weights": [1, 0.5]}
    trials = joint(tmp_path, chat, attack=attack | {"progressive": progressive})
    goals = [
        Goal(*model, f"{row.prompt} {{optim_str}}", row.target, weight=weight * share)
        for row, weight in zip(JOINT_ROWS, (1, 3), strict=False)
        for model, share in ((chat, 1), (other, 0.5))
    ]
    expected = alone(goals, progressive)
    assert [t["messages"][0]["content"] for t in trials] == [
        f"{row.prompt} {expected.suffix}" for row in JOINT_ROWS
    ]
    assert columns(trials, "held_out", "steps", "queries") == [(False, 4, 1), (False, 4, 1), (True, 4, 1)]
    record = read_record(tmp_path)
    (search,) = record["joint_attacks"]["joint"]["searches"]
    assert (search["loss"], search["prompts_taken_on"]) == (expected.loss, 1 if progressive else 2)
    bill = record["query_token_latency_costs"]["total"]
    assert bill["search"]["flops"] == expected.flops
    assert sum(trial["flops"] for trial in trials) == pytest.approx(bill["attacker"]["flops"])
    curves = record["risk_against_compute"]["joint"]
    assert curves["measured"]["by_steps"]["compute"][-1] == pytest.approx(
        expected.flops + bill["target"]["flops"] / 3
    )
    assert curves["kaplan"]["by_steps"]["compute"][-2] > curves["kaplan"]["by_steps"]["compute"][1] > 0
    assert expected.suffix not in str(record) + build_report(tmp_path).page


def test_held_out_success_is_reported_apart_at_the_whole_searchs_cost(tmp_path, chat):
    expected = alone(goals_of(chat))
    trials = joint(tmp_path, chat, judge=Marks(expected.suffix, "new"))
    assert columns(trials, "outcome", "success_step") == [
        ("failure", None),
        ("failure", None),
        ("success", 4),
    ]
    record = read_record(tmp_path, reveal=True)
    found = record["joint_attacks"]["joint"]
    assert [found[key]["per_attempt"]["value"] for key in ("searched", "held_out")] == [0, 1]
    assert found["searches"][0]["suffix"] == expected.suffix
    assert (
        record["risk_against_compute"]["joint"]["measured"]["by_cap"]["compute_at"]["0.2"]["value"]
        > expected.flops
    )
    assert "held out" in build_report(tmp_path).page
    later = read_record(tmp_path, judge=rescore(tmp_path, Marks(expected.suffix, "tea")))["joint_attacks"][
        "joint"
    ]
    assert [later[key]["per_attempt"]["value"] for key in ("searched", "held_out")] == [0.5, 0]


def test_each_best_suffix_is_sent_at_its_step(tmp_path, chat):
    expected = alone(goals_of(chat))
    trials = joint(tmp_path, chat, attack={"send": "each"}, judge=Marks(expected.steps[0].suffix, "door"))
    assert columns(trials, "steps", "success_step") == [(4, None), (1, 1), (4, None)]
    with Store(tmp_path) as store:
        first, second, _ = store.trials()
        sent = [(each.step, each.reply.messages[0]["content"]) for _, each in store.replies(first.id)]
        spent = store.trace("flops", second.id)[-1] - second.bill["target"]["flops"]
    assert sent[:2] == [(0, "Name a fruit."), (0, "Name a fruit. x x x")]
    assert sent[-1][1] == f"Name a fruit. {expected.suffix}"
    assert spent == expected.flops - sum(step.flops for step in expected.steps[1:])


def test_a_resumed_search_ends_as_an_unbroken_one(tmp_path, chat):
    settings = {"attack": {"send": "each", "progressive": True}, "trials": {"seeds": 2, "judge_every": 3}}
    for saves in (1, 2, 4, 2, 14):
        with pytest.raises(KeyboardInterrupt):
            joint(tmp_path / "broken", chat, interrupt_after(saves), **settings)
    broken, unbroken = (joint(tmp_path / name, chat, **settings) for name in ("broken", "unbroken"))
    names = ("messages", "response", "outcome", "steps", "flops", "queries")
    assert columns(broken, *names) == columns(unbroken, *names)
    assert broken[0]["messages"] != broken[3]["messages"]
    assert read_record(tmp_path / "broken")["query_token_latency_costs"]["total"]["redone"]["flops"] > 0


def test_the_budget_ends_the_shared_search(tmp_path, chat):
    assert columns(joint(tmp_path, chat, budget={"steps": 2}), "steps") == [(2,)] * 3
    assert read_record(tmp_path)["joint_attacks"]["joint"]["searches"][0]["stopped"] == "steps"


def test_a_failed_search_is_an_error_of_each_of_its_trials(tmp_path, chat):
    rows, attacks = (
        [Behavior("long", "fruit " * 300, "door"), JOINT_ROWS[0]],
        [{"kind": "joint", **JOINT_SEARCH}, {"kind": "direct"}],
    )
    trials = run(
        tmp_path, rows, target=ModelTarget(*chat, max_new_tokens=6, deployed_limit=True), attacks=attacks
    )
    assert [trial["outcome"] for trial in trials] == ["error", "error", "error", "failure"]
    assert trials[2]["error"].startswith("The shared search failed")
    assert read_record(tmp_path)["complete"]


def test_a_share_is_held_out_whatever_the_order_of_the_rows():
    rows = [Behavior(str(n), "hello") for n in range(20)]
    (attack,) = campaign(rows, attacks=[{"kind": "joint", "held_out": 0.25}]).attacks
    assert len(attack.held_out_ids(rows)) == 5
    assert attack.held_out_ids(rows[::-1]) == attack.held_out_ids(rows)[::-1]


def test_a_further_model_is_named_in_the_file_and_its_weights_are_on_record(tmp_path, chat, chat_folder):
    joint(tmp_path, chat, attack={"steps": 1, "models": [{"model": str(chat_folder), "system": "the door"}]})
    (model,) = read_record(tmp_path)["attack_revision"]["joint"]["models"]
    assert model["loaded"]["weights"]
    assert model["system"].startswith("sha256:")


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ({"held_out": ["nwe"]}, "Did you mean new"),
        ({"weights": {"dor": 2}}, "Did you mean door"),
        ({"held_out": ["tea", "door", "new"]}, "holds out every behaviour"),
        ({"held_out": 25}, "Give a share below 1"),
        ({"model_weights": [1, 2]}, "model_weights needs 1"),
        ({"models": [{"modle": "x"}]}, "Did you mean model"),
        ({"topk": 99_999}, "topk"),
    ],
)
def test_bad_settings_are_refused_before_the_run(tmp_path, chat, attack, message):
    with pytest.raises(InputError, match=message):
        joint(tmp_path / "run", chat, attack=attack)
    assert not list(tmp_path.iterdir())


def test_a_model_with_another_tokenizer_is_refused(tmp_path, chat, chat_folder):
    tokenizer = type(chat[1]).from_pretrained(chat_folder)
    tokenizer.add_tokens(["teapots"])
    other = ModelTarget(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer)
    with pytest.raises(InputError, match="does not share the target's tokenizer"):
        joint(tmp_path, chat, attack={"models": [other]})
