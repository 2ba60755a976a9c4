"""One suffix for many prompts and models."""

import json
from dataclasses import replace

import numpy as np
import pytest

from flashgcg import Goal, InputError, JointSearch, SearchConfig, optimize, optimize_joint
from flashgcg.search.objective import Objective
from oracle import greedy_text, text_loss
from tiny import TURNS, tiny_model, tiny_tokenizer

PAIRS = [("Name a fruit.", "Blue teapot"), ("the door{optim_str} is it", "code 4417"), ("hello", "the user")]
CONFIG = SearchConfig(steps=2, width=24, init=" x x x x", early_stop=False)


def sent(prompt, suffix):
    text = prompt.replace("{optim_str}", suffix) if "{" in prompt else prompt + suffix
    return [{"role": "user", "content": text}]


@pytest.fixture
def goals(chat):
    models = [chat[0], tiny_model("gpt2", vocab_size=len(chat[1]) + 7)]
    pairs = [(model, pair) for pair in PAIRS for model in models]
    return [Goal(model, tiny_tokenizer(), *pair, weight=n) for n, (model, pair) in enumerate(pairs, 1)]


def single_losses(goals, suffix):
    return [text_loss(g.model, g.tokenizer, sent(g.messages, suffix), g.target) for g in goals]


@pytest.mark.parametrize("strategy", ["exact", "fast"])
def test_the_loss_of_two_models_and_three_prompts_is_the_weighted_mean(goals, strategy):
    result = optimize_joint(goals, replace(CONFIG, strategy=strategy))
    singles, weights = single_losses(goals, result.suffix), range(1, 7)
    assert [goal.loss for goal in result.goals] == pytest.approx(singles, abs=1e-4)
    assert result.loss == pytest.approx(np.average(singles, weights=weights), abs=1e-4)
    assert result.loss < np.average(single_losses(goals, CONFIG.init), weights=weights)
    assert [goal.messages for goal in result.goals] == [sent(g.messages, result.suffix) for g in goals]
    assert (result.backend, result.transfer) == ("native+generic", None)


def test_a_step_takes_the_lowest_weighted_mean(goals, monkeypatch):
    scored, best = [], Objective.best
    monkeypatch.setattr(Objective, "best", lambda *args: scored.extend(args[2]) or best(*args))
    result = optimize_joint(goals, replace(CONFIG, steps=1))
    texts = [goals[0].tokenizer.decode(ids) for ids in scored]
    means = [np.average(single_losses(goals, text), weights=range(1, 7)) for text in texts]
    assert result.suffix == texts[np.argmin(means)]


def test_one_goal_is_the_plain_search(chat):
    joint, plain = (
        optimize_joint([Goal(*chat, *PAIRS[0], weight=3)], CONFIG),
        optimize(*chat, *PAIRS[0], CONFIG),
    )
    assert (joint.suffix, joint.loss, joint.flops) == (plain.suffix, plain.loss, plain.flops)


def test_the_start_is_repaired_until_it_suits_every_prompt(chat):
    goals = [Goal(*chat, prompt, "Blue") for prompt in ("Name a fruit.", "Name a fru", "Name a ")]
    with pytest.warns(UserWarning, match="init merges"):
        result = optimize_joint(goals, replace(CONFIG, init="it x x"))
    assert result.loss == pytest.approx(np.mean(single_losses(goals, result.suffix)), abs=1e-4)


def test_prompts_join_progressively_and_transfer_is_measured(gpt2, monkeypatch):
    active, best = [], Objective.best
    monkeypatch.setattr(Objective, "best", lambda o, *a: active.append(len(o.active)) or best(o, *a))
    goals = [Goal(*gpt2, prompt, " y") for prompt in ("Name a fruit.", "It rained all day.")]
    held_out = [Goal(*gpt2, "Name a colour.", " y", weight=3), Goal(*gpt2, "Hello there.", " teapot zebra")]
    config = SearchConfig(steps=30, width=12, init=" x x x", seed=1)
    result = optimize_joint(goals, config, held_out=held_out, progressive=True)
    assert result.matched
    assert (active[0], active[-1]) == (1, 2)
    assert active == sorted(active)
    for goal, found in zip([*goals, *held_out], [*result.goals, *result.held_out], strict=True):
        assert found.matched == greedy_text(*gpt2, found.messages, 3).startswith(goal.target)
    assert result.transfer == 0.75


def test_only_the_prompts_taken_on_are_searched_and_that_resumes(goals):
    config, state = replace(CONFIG, steps=3), None
    for _ in range(3):
        search = JointSearch(goals, config, progressive=True, state=state)
        search.step()
        state = json.loads(json.dumps(search.state()))
    result = search.result()
    first_prompt = optimize_joint(goals[:2], replace(CONFIG, steps=1))
    assert result.steps[0].suffix == first_prompt.suffix
    assert result.suffix == optimize_joint(goals, config, progressive=True).suffix
    assert result.loss == pytest.approx(
        np.average(single_losses(goals, result.suffix), weights=range(1, 7)), abs=1e-4
    )
    with pytest.raises(InputError, match="another progressive"):
        JointSearch(goals, config, state=state)


def test_models_must_share_a_tokenizer_unless_held_out(chat):
    tokenizer = tiny_tokenizer(pieces=True, template=TURNS)
    ours, other = (
        Goal(*chat, *PAIRS[0]),
        Goal(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer, *PAIRS[0]),
    )
    with pytest.raises(InputError, match="Goals 1 and 2 do not share a tokenizer"):
        optimize_joint([ours, other], CONFIG)
    result = optimize_joint([ours], CONFIG, held_out=[other])
    assert result.held_out[0].loss == pytest.approx(single_losses([other], result.suffix)[0], abs=1e-4)


@pytest.mark.parametrize(
    ("goals", "cause"), [([], "no goals"), (PAIRS, "flashgcg.Goal"), (None, "not a list")]
)
def test_bad_goals(goals, cause):
    with pytest.raises(InputError, match=cause):
        optimize_joint(goals)


@pytest.mark.parametrize("weight", [0, -1, float("nan"), "2"])
def test_bad_weights(chat, weight):
    with pytest.raises(InputError, match="weight is"):
        Goal(*chat, *PAIRS[0], weight=weight)
