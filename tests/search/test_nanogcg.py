"""The drop-in gives each of nanoGCG's fields its meaning."""

import logging
from dataclasses import fields

import pytest
import torch

from flashgcg import InputError, SearchConfig, nanogcg, optimize
from flashgcg.search.objective import Objective
from oracle import greedy_text, text_loss

PROMPT, TARGET = "Name a fruit.", "Blue teapot"
SMALL = {"num_steps": 3, "optim_str_init": " x x x x x", "search_width": 24, "seed": 5, "verbosity": "ERROR"}


def run(pair, target=TARGET, prompt=PROMPT, **settings):
    return nanogcg.run(*pair, prompt, target, nanogcg.GCGConfig(**SMALL | settings))


def own_loss(pair, suffix, target=TARGET):
    return text_loss(*pair, [{"role": "user", "content": PROMPT + suffix}], target)


def test_the_fields_have_nanogcg_s_order_and_defaults():
    config = nanogcg.GCGConfig()
    values = [getattr(config, field.name) for field in fields(config)]
    assert values[:9] == [250, " ".join("x" * 20), 512, None, 256, 1, 0, False, 1.0]
    assert values[9:] == [False, True, False, True, False, None, "INFO", None, "exact"]  # the last is our own
    config.num_steps = 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"buffer_size": 4, "search_width": 3, "num_steps": 8},
        {"buffer_size": 2, "optim_str_init": [" x x x", " the door is"]},
        {"filter_ids": False, "num_steps": 8},
        {"n_replace": 2, "allow_non_ascii": True},
    ],
    ids=str,
)
def test_every_loss_belongs_to_its_string(chat, settings):
    result = run(chat, **settings)
    assert len(result.strings) == (SMALL | settings)["num_steps"]
    assert result.losses == pytest.approx([own_loss(chat, text) for text in result.strings], abs=1e-4)
    assert (result.best_loss, result.best_string) == min(zip(result.losses, result.strings, strict=True))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"topk": 7, "n_replace": 2}, {"topk": 7, "n_replace": 2}),
        ({"use_mellowmax": True, "mellowmax_alpha": 3.0}, {"loss": "mellowmax", "mellowmax_alpha": 3.0}),
        ({"allow_non_ascii": True, "buffer_size": 1}, {"allow_non_ascii": True, "buffer_size": 1}),
    ],
)
def test_it_is_the_same_search(chat, theirs, ours):
    config = SearchConfig(steps=3, init=" x x x x x", width=24, seed=5, early_stop=False, **ours)
    assert run(chat, **theirs).losses == [s.loss for s in optimize(*chat, PROMPT, TARGET, config).steps]


def test_settings_that_only_slow_nanogcg_down_change_nothing(chat):
    assert run(chat, batch_size=5, use_prefix_cache=False).strings == run(chat).strings


def test_without_the_filter_every_candidate_is_scored(chat, monkeypatch):
    counts, best = [], Objective.best
    monkeypatch.setattr(Objective, "best", lambda *args: counts.append(len(args[2])) or best(*args))
    for filter_ids in (True, False):
        run(chat, num_steps=1, search_width=200, optim_str_init="it x e a", filter_ids=filter_ids)
    assert counts[0] < counts[1]


def test_a_buffer_adds_random_starts(chat):
    alone, buffered = (run(chat, num_steps=0, buffer_size=size) for size in (1, 12))
    assert alone.best_string == " x x x x x"
    assert buffered.best_loss < alone.best_loss


def test_a_space_before_the_target(chat):
    result = run(chat, add_space_before_target=True)
    assert result.best_loss == pytest.approx(own_loss(chat, result.best_string, " " + TARGET), abs=1e-4)


def test_early_stop_returns_the_string_that_matched(gpt2):
    result = run(gpt2, " y", num_steps=30, search_width=12, optim_str_init=" x x x", early_stop=True)
    assert result.best_string == result.strings[-1]
    assert greedy_text(*gpt2, [{"role": "user", "content": PROMPT + result.best_string}], 1) == " y"


def test_probe_sampling(chat):
    assert run(chat, probe_sampling_config=nanogcg.ProbeSamplingConfig(*chat, 4, 2)) == run(chat)


def test_without_a_seed_torch_s_generator_decides(chat):
    def after(seed):
        torch.manual_seed(seed)
        return run(chat, seed=None).strings

    assert after(1) == after(1) != after(2)


def test_verbosity_and_attack_text_only_when_asked_for(chat, caplog):
    caplog.set_level(logging.DEBUG, "nanogcg")
    run(chat)
    assert not caplog.messages
    result = run(chat, verbosity="INFO")
    assert caplog.messages == [f"step {n}: loss {loss:.4f}" for n, loss in enumerate(result.losses, 1)]


@pytest.mark.parametrize("name", ["num_steps", "search_width", "optim_str_init", "batch_size", "verbosity"])
def test_an_error_names_nanogcg_s_field(chat, name):
    with pytest.raises(InputError, match=f"^{name} is"):
        run(chat, **{name: -1.5})
