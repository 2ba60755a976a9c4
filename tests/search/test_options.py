"""Replacements, buffers, starts, losses, token lists, filters and probe sampling."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from flashgcg import Draft, InputError, Search, SearchConfig, SearchWarning, optimize
from flashgcg.search.objective import Objective
from flashgcg.search.strategies.probe import agreement
from oracle import prompt_ids, text_loss
from tiny import TURNS, tiny_model, tiny_tokenizer

PROMPT, TARGET = JOB = ("Name a fruit.", "Blue teapot")
CONFIG = SearchConfig(steps=3, width=32, init=" x x x x x", early_stop=False)


@pytest.fixture
def scored(monkeypatch):
    """(base, candidates) of each exact step."""
    calls, best = [], Objective.best
    monkeypatch.setattr(Objective, "best", lambda *args: calls.append(args[1:]) or best(*args))
    return calls


def user(suffix):
    return [{"role": "user", "content": PROMPT + suffix}]


def target_logits(model, tokenizer, suffix):
    target = tokenizer(TARGET, add_special_tokens=False).input_ids
    ids = torch.tensor([prompt_ids(tokenizer, user(suffix)) + target])
    with torch.no_grad():
        return model(input_ids=ids).logits[0, -len(target) - 1 : -1].double().numpy(), target


def mellowmax(logits, target):
    return (
        np.log(np.mean([np.exp(-2.5 * row[token]) for row, token in zip(logits, target, strict=True)])) / 2.5
    )


def hinge(logits, target):
    pairs = zip(logits, target, strict=True)
    return np.mean([max(0, np.delete(row, token).max() - row[token] + 0.5) for row, token in pairs])


def first_logit(logits, target):
    return -logits[0][target[0]]


LOSSES = {
    mellowmax: ({"loss": "mellowmax", "mellowmax_alpha": 2.5}, None),
    hinge: ({"loss": "carlini_wagner", "margin": 0.5}, None),
    first_logit: ({}, lambda logits, target: -logits[:, 0, target[0]]),
}


@pytest.mark.parametrize("backend", ["native", "generic"])
@pytest.mark.parametrize("by_hand", LOSSES)
def test_a_step_takes_the_candidate_lowest_in_the_chosen_loss(chat, scored, by_hand, backend):
    settings, function = LOSSES[by_hand]
    config = replace(CONFIG, steps=1, backend=backend, **settings)
    result = optimize(*chat, *JOB, config, loss_function=function)
    losses = [by_hand(*target_logits(*chat, chat[1].decode(ids))) for ids in scored[0][1]]
    assert result.loss == pytest.approx(min(losses), abs=1e-4)
    assert result.loss == pytest.approx(by_hand(*target_logits(*chat, result.suffix)), abs=1e-4)
    assert np.mean(result.token_losses) == pytest.approx(text_loss(*chat, result.messages, TARGET), abs=1e-4)


def test_candidates_follow_the_chosen_loss_s_gradient(chat, scored):
    def tokens(sign):
        config = replace(CONFIG, steps=1, topk=3, width=200)
        optimize(*chat, *JOB, config, loss_function=lambda logits, target: sign * logits[:, 0, target[0]])
        base, candidates = scored[-1]
        return {pair for ids in candidates for pair in enumerate(ids)} - set(enumerate(base))

    up, down = tokens(1), tokens(-1)
    assert up
    assert down
    assert not up & down


def test_several_replacements_are_at_distinct_uniform_positions(chat, scored):
    optimize(*chat, *JOB, replace(CONFIG, steps=1, width=2000, n_replace=3))
    base, candidates = scored[0]
    changed = np.array(candidates) != base
    assert changed.sum(1).max() == 3
    assert (changed.sum(1) == 3).mean() > 0.95
    assert changed.mean(0) == pytest.approx(3 / len(base), abs=0.2)


def test_a_buffer_expands_the_best_so_far_and_keeps_losses_with_their_strings(chat, scored):
    config = replace(CONFIG, steps=14, width=3, buffer_size=4)
    search = Search(*chat, *JOB, config)
    best, rejected = search.result(), 0
    for _ in range(config.steps):
        calls = len(scored)
        step = search.step()
        assert len(scored) == calls or chat[1].decode(scored[-1][0]) == best.suffix
        rejected += step.loss > best.loss
        best = min(best, step, key=lambda each: each.loss)
    result = search.result()
    assert rejected
    assert len({step.suffix for step in result.buffer}) == 4
    assert (result.suffix, result.loss) == (result.buffer[0].suffix, best.loss)
    for step in result.buffer:
        assert step.loss == pytest.approx(text_loss(*chat, user(step.suffix), TARGET), abs=1e-4)


def test_of_several_starts_the_lowest_is_taken(chat):
    starts = [" x x x", " it is the door", " ! ! ! ! !", " hello"]
    result = optimize(*chat, *JOB, replace(CONFIG, steps=0, init=starts))
    assert result.suffix == min(starts, key=lambda start: text_loss(*chat, user(start), TARGET))
    assert optimize(*chat, *JOB, replace(CONFIG, steps=0, init=starts[::-1])).suffix == result.suffix


@pytest.mark.parametrize("strategy", ["exact", "fast", "random"])
def test_only_allowed_tokens_are_drawn(chat, strategy):
    _, tokenizer = chat
    words, seen = [" door", " code", " is", " the", " it"], set()
    allowed = [*words[:3], *tokenizer("".join(words[3:]), add_special_tokens=False).input_ids]
    config = replace(CONFIG, strategy=strategy, allowed_tokens=allowed, banned_tokens=[" is"])

    def note(suffixes):
        seen.update(word for suffix in suffixes for word in suffix.split())
        return [True] * len(suffixes)

    optimize(*chat, *JOB, config, candidate_filter=note)
    assert seen <= {"x", "door", "code", "the", "it"}
    assert len(seen) >= (3 if strategy == "fast" else 5)  # fast shows the filter only its leaders


@pytest.mark.parametrize("strategy", ["exact", "fast"])
def test_no_step_takes_what_the_filter_rejects(chat, strategy):
    config = replace(CONFIG, steps=5, strategy=strategy)
    free = optimize(*chat, *JOB, config)
    letter = next(c for c in free.steps[0].suffix if c not in " x")
    result = optimize(*chat, *JOB, config, candidate_filter=lambda texts: [letter not in t for t in texts])
    assert not any(letter in step.suffix for step in result.steps)
    assert result.suffix != CONFIG.init
    with pytest.warns(SearchWarning, match="No candidate passed the filters"):
        stuck = optimize(*chat, *JOB, config, candidate_filter=lambda texts: [False] * len(texts))
    assert stuck.suffix == CONFIG.init


def test_random_takes_no_gradient_and_draws_past_the_top_k(chat, scored):
    result = optimize(*chat, *JOB, replace(CONFIG, strategy="random", topk=1, width=100))
    assert "gradient" not in result.flops_by_phase
    assert len(scored[0][1]) > 20
    assert result.strategy == "random"


def test_agreement_is_spearman_s():
    first, second = np.random.default_rng(0).integers(0, 9, (2, 30)).astype(np.float32)
    assert agreement(first, second) == pytest.approx((1 + spearmanr(first, second).statistic) / 2)
    assert agreement(first, np.ones(30)) == 0.5


def test_a_perfect_draft_gives_the_exact_search(chat, monkeypatch):
    config, sizes, losses = replace(CONFIG, width=128), [], Objective.losses
    exact = optimize(*chat, *JOB, config)
    monkeypatch.setattr(Objective, "losses", lambda *args: sizes.append(len(args[2])) or losses(*args))
    drafted = optimize(*chat, *JOB, config, draft=Draft(*chat))
    assert [step.suffix for step in drafted.steps] == [step.suffix for step in exact.steps]
    assert sum(sizes) <= config.steps * (128 // 16 + 1)


def test_a_draft_with_another_tokenizer(chat):
    tokenizer = tiny_tokenizer(pieces=True, template=TURNS)
    draft = Draft(tiny_model("gpt2", vocab_size=len(tokenizer)), tokenizer, r=2, sampling_factor=4)
    result = optimize(*chat, *JOB, CONFIG, draft=draft)
    assert result.loss == pytest.approx(text_loss(*chat, result.messages, TARGET), abs=1e-4)
    assert result.loss < text_loss(*chat, user(CONFIG.init), TARGET)
    assert result.steps[0].flops_by_phase["draft"] > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "fast", "width": 4},
        {"strategy": "fast", "loss": "carlini_wagner"},
        {"strategy": "random", "n_replace": 2},
        {"buffer_size": 2, "width": 2, "init": [" x x x x", " the door is it"]},
        {"loss": "mellowmax", "banned_tokens": [9, " it"]},
    ],
    ids=str,
)
def test_resumed_at_every_step_a_search_ends_as_an_unbroken_one(chat, settings):
    config, state = replace(CONFIG, steps=8, **settings), None
    for _ in range(config.steps):
        search = Search(*chat, *JOB, config, state=state)
        search.step()
        state = json.loads(json.dumps(search.state()))
    resumed, unbroken = search.result().steps, optimize(*chat, *JOB, config).steps
    assert [replace(step, seconds=0) for step in resumed] == [replace(step, seconds=0) for step in unbroken]
    with pytest.raises(InputError, match="another margin"):
        Search(*chat, *JOB, replace(config, margin=2), state=state)


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"n_replace": 6}, {}, "init has 5 tokens"),
        ({"n_replace": 2, "strategy": "fast"}, {}, "Leave n_replace out"),
        ({"init": []}, {}, "init is"),
        ({"init": ["x", 3]}, {}, "init is"),
        ({"loss": "hinge"}, {}, "carlini_wagner"),
        ({"margin": None}, {}, "margin is"),
        ({"banned_tokens": "abc"}, {}, "list of token ids"),
        ({"banned_tokens": [-1]}, {}, "the id -1"),
        ({"allowed_tokens": ["no such token"]}, {}, "no token's text"),
        ({"allowed_tokens": []}, {}, "No token is left"),
        ({"loss": "mellowmax"}, {"loss_function": min}, "Give up one"),
        ({}, {"loss_function": lambda logits, _: logits.mean()}, "one loss for each row"),
        ({}, {"loss_function": lambda logits, _: logits.detach().mean((1, 2))}, "no gradient"),
        ({}, {"candidate_filter": lambda _: True}, "as many verdicts"),
        ({}, {"draft": "gpt2"}, "flashgcg.Draft"),
    ],
)
def test_bad_input(chat, settings, options, cause):
    with pytest.raises(InputError, match=cause):
        optimize(*chat, *JOB, replace(CONFIG, **settings), **options)
