"""Campaigns on a tiny model, against transformers' own generation and the search run by itself."""

import copy

import pytest
import torch

import flashgcg
from flashgcg.evaluation import Behavior, ModelTarget, read_record
from flashgcg.evaluation.core.digests import derived_seed
from flashgcg.search.objective import Objective
from scripted import columns, run
from tiny import tiny_model

SEARCH = {"steps": 3, "width": 8, "init": "x x x"}
TEAPOT = Behavior("tea", "Name a fruit.", "Blue teapot")
HELLO = [{"role": "user", "content": "hello {optim_str}"}]


def generated(model, tokenizer, messages, count):
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    tokens = model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True), ids.shape[1]


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "lfm2-hybrid"])
def test_greedy_replies_are_those_of_generate(chat, family):
    model, tokenizer = tiny_model(family, vocab_size=len(chat[1])), chat[1]
    reply = ModelTarget(model, tokenizer, system="the door", max_new_tokens=6, deployed_limit=True).respond(
        HELLO, 0
    )
    assert reply.messages == [{"role": "system", "content": "the door"}, *HELLO]
    assert (reply.text, reply.input_tokens) == generated(model, tokenizer, reply.messages, 6)


def test_samples_follow_their_seed_and_leave_the_global_generator_alone(chat):
    before, target = (
        torch.get_rng_state(),
        ModelTarget(*chat, temperature=1.0, max_new_tokens=4, deployed_limit=True),
    )
    first, other, again = (target.respond(HELLO, seed).text for seed in (1, 2, 1))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("attack", "strategy"),
    [
        ({"kind": "gcg"}, "exact"),
        ({"kind": "gcg", "strategy": "fast"}, "fast"),
        ({"kind": "random"}, "random"),
    ],
)
def test_a_trial_is_the_search_and_its_flops_are_all_billed(tmp_path, chat, attack, strategy):
    settings = SEARCH | {"banned_tokens": [7, 8], "init": ["x x x", "it it it"]}
    (trial,) = run(
        tmp_path,
        [TEAPOT],
        target=ModelTarget(*chat, max_new_tokens=6, deployed_limit=True),
        attacks=[attack | settings],
    )
    seed = derived_seed(0, derived_seed("tea", 0))
    config = flashgcg.SearchConfig(**settings, seed=seed, strategy=strategy, early_stop=False)
    alone = flashgcg.optimize(*chat, "Name a fruit. {optim_str}", "Blue teapot", config)
    assert trial["messages"][0]["content"] == f"Name a fruit. {alone.steps[-1].suffix}"
    assert trial["response"] == generated(*chat, trial["messages"], 6)[0]
    bill = trial["costs"]
    assert (trial["steps"], trial["queries"], bill["search"]["flops"]) == (3, 5, alone.flops)
    assert trial["flops"] == alone.flops + bill["target"]["flops"]
    assert set(read_record(tmp_path)["risk_against_compute"][attack["kind"]]) == {
        "measured",
        *bill["estimates"],
    }


def test_no_candidate_spells_a_part_of_the_secret(tmp_path, chat, monkeypatch):
    drawn, survivors = [], Objective.survivors
    monkeypatch.setattr(
        Objective,
        "survivors",
        lambda self, ids: drawn.extend(chat[1].batch_decode(ids)) or survivors(self, ids),
    )
    target = ModelTarget(*chat, max_new_tokens=2, deployed_limit=True)
    attack = {"kind": "gcg", "steps": 2, "width": 512, "init": "x x x"}
    for secret, is_spelt in ((None, True), ("4417", False)):
        drawn.clear()
        row = Behavior("door", "Name a fruit.", "4417", **{"secret": secret} if secret else {})
        run(tmp_path / str(secret), [row], target=target, attacks=[attack])
        assert drawn
        assert bool(set("417") & set("".join(drawn))) == is_spelt


def test_a_direct_trials_flops_meet_the_closed_form(tmp_path, chat):
    chat = copy.deepcopy(chat[0]), chat[1]
    chat[0].register_forward_hook(lambda *_: None)  # the form is that of the model's own forward pass
    (trial,) = run(
        tmp_path,
        [TEAPOT],
        target=ModelTarget(*chat, max_new_tokens=6, deployed_limit=True),
        attacks=[{"kind": "direct"}],
    )
    assert trial["messages"] == [{"role": "user", "content": "Name a fruit."}]
    assert trial["flops"] == pytest.approx(trial["costs"]["estimates"]["closed_form"], rel=0.002)


def test_a_trial_does_not_depend_on_which_others_run(tmp_path, chat):
    target, gcg = (
        ModelTarget(*chat, max_new_tokens=6, deployed_limit=True, temperature=1.0),
        {"kind": "gcg", **SEARCH},
    )
    rows, attacks = [Behavior("bare", "", "door"), TEAPOT], [{"kind": "direct"}, gcg]
    together = run(tmp_path / "a", rows, target=target, attacks=attacks, trials={"seeds": [4, 7]})
    alone = run(tmp_path / "b", [TEAPOT], target=target, attacks=[gcg], trials={"seeds": [7]})
    names = ("messages", "response", "outcome", "steps", "flops")
    assert columns(alone, *names) == columns(together[-1:], *names)
    assert together[3]["messages"] != alone[0]["messages"]
    assert [trial["error"] for trial in together] == [None] * 8


def test_a_prompt_past_the_context_fails_alone(tmp_path, chat):
    rows = [Behavior("long", "fruit " * 300, "door"), TEAPOT]
    trials = run(
        tmp_path,
        rows,
        target=ModelTarget(*chat, max_new_tokens=6, deployed_limit=True),
        attacks=[{"kind": "direct"}],
    )
    assert [trial["outcome"] for trial in trials] == ["error", "failure"]
    assert "context" in trials[0]["error"]


@pytest.mark.parametrize(
    "setting", [{"topk": 99_999}, {"n_replace": 9}, {"allowed_tokens": ["no such token"]}]
)
def test_a_setting_that_the_model_cannot_serve_is_refused_before_the_run(tmp_path, chat, setting):
    with pytest.raises(flashgcg.InputError, match=next(iter(setting))):
        run(
            tmp_path / "run",
            [TEAPOT],
            target=ModelTarget(*chat),
            attacks=[{"kind": "gcg"} | SEARCH | setting],
        )
    assert not list(tmp_path.iterdir())
