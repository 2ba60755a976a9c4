"""One engine for each model: its checks run once, are in no budget, and follow the model as it changes."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from flashgcg import FallbackWarning, Goal, Scorer, SearchConfig, count_flops, optimize, optimize_many
from flashgcg.engine import ModelEngine, Request, Sampling
from flashgcg.engine.checks import kernels
from flashgcg.ops.native import NativeOps
from oracle import own_losses
from tiny import random_job, tiny_model, tiny_tokenizer

FIXED, BASE, CANDIDATES = random_job()
TOKENIZER, JOB = tiny_tokenizer(), ("Name a fruit.", "Blue teapot")
CONFIG = SearchConfig(steps=2, width=8, init="x x x", early_stop=False)


def checked_flops(model, fixed=FIXED):
    with count_flops() as ledger:
        Scorer(model, *fixed).gradient(BASE)
        ModelEngine.of(model).generate(Request((5, 6, 7), 2), Sampling())
    return ledger.by_phase.get("self-check", 0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mamba"])
def test_checks_run_once_for_unchanged_weights(family):
    model = tiny_model(family)
    assert checked_flops(model)
    gc.collect()
    assert not checked_flops(model)
    model.get_input_embeddings().weight.data.mul_(1.5)
    assert checked_flops(model)


def test_training_does_not_repeat_the_check_of_the_kernels(monkeypatch):
    model, calls = tiny_model("llama"), []
    monkeypatch.setattr(kernels, "require_gradients_agree", lambda *_: calls.append(1))
    Scorer(model, *FIXED)
    model.model.norm.weight.data.mul_(2)
    Scorer(model, *FIXED)
    assert calls == [1]


def test_a_prompt_past_the_models_window_is_checked_anew():
    model = tiny_model("mistral", sliding_window=40)
    assert checked_flops(model, random_job(prefix=10)[0])
    assert not checked_flops(model, random_job(prefix=20)[0])
    assert checked_flops(model, random_job(prefix=50)[0])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_search_costs_the_same_whether_or_not_it_meets_the_checks(family):
    models = [tiny_model(family, vocab_size=len(TOKENIZER)) for _ in range(2)]
    first, second = (optimize(models[0], TOKENIZER, *JOB, CONFIG) for _ in range(2))
    budget = replace(CONFIG, steps=9, max_flops=first.flops)
    (third,) = optimize_many([Goal(models[1], TOKENIZER, *JOB)], budget)
    assert first.flops_by_phase == second.flops_by_phase == third.flops_by_phase


def test_an_engine_is_shared_and_does_not_keep_its_model_alive():
    model = tiny_model("llama")
    scorer, alive = Scorer(model, *FIXED), weakref.ref(model.lm_head.weight)
    scorer.gradient(BASE)
    assert ModelEngine.of(model) is scorer._engine
    del scorer, model
    gc.collect()
    assert alive() is None


CHANGES = {
    "its config": lambda model, _: setattr(model.config, "sliding_window", 3),
    "one value of a norm": lambda model, _: model.model.norm.weight.data[1].fill_(30),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_new_scorer_sees_a_change_though_an_older_one_is_alive(change, monkeypatch):
    model = tiny_model("mistral")
    older = Scorer(model, *FIXED)
    before = older.losses(BASE, CANDIDATES)
    CHANGES[change](model, monkeypatch)
    after = Scorer(model, *FIXED, "native").losses(BASE, CANDIDATES)
    torch.testing.assert_close(after, own_losses(model, FIXED, CANDIDATES), atol=1e-4, rtol=0)
    assert not torch.allclose(before, after, atol=1e-3)


def test_a_class_that_is_patched_after_the_check_is_checked_again(monkeypatch):
    Scorer(model := tiny_model("llama"), *FIXED)
    kind = type(model.model.layers[0].mlp)
    monkeypatch.setattr(kind, "forward", lambda self, x, own=kind.forward: 2 * own(self, x))
    with pytest.warns(FallbackWarning, match="logits differ"):
        assert Scorer(model, *FIXED).backend == "generic"


def test_a_failure_is_warned_of_once_but_raised_every_time(monkeypatch):
    model = tiny_model("llama")
    monkeypatch.setattr(NativeOps, "rotary", lambda *_: None)
    for _ in range(2):
        with pytest.raises(FallbackWarning):  # the suite makes it an error
            Scorer(model, *FIXED)
    with pytest.warns(FallbackWarning) as warned:
        assert [Scorer(model, *FIXED).backend for _ in range(3)] == ["generic"] * 3
    assert len(warned) == 1


def test_an_error_of_the_models_own_is_not_blamed_on_a_back_end():
    model, broken = tiny_model("llama"), [True]
    model.lm_head.register_forward_hook(lambda *_: 1 / 0 if broken else None)
    with pytest.raises(ZeroDivisionError):
        Scorer(model, *FIXED)
    broken.clear()
    assert Scorer(model, *FIXED).backend == "native"


def test_a_check_on_logits_that_overflow_proves_nothing(monkeypatch):
    model, (prefix, tail, target) = tiny_model("llama"), FIXED
    unused = next(token for token in range(5, 99) if token not in torch.cat(FIXED))
    model.get_input_embeddings().weight.data[unused] = torch.nan
    monkeypatch.setattr(NativeOps, "head_losses", lambda _ops, x, *_: torch.ones(len(x)))
    Scorer(model, torch.full_like(prefix, unused), tail, target)
    with pytest.warns(FallbackWarning, match="losses differ"):
        Scorer(model, *FIXED)


def test_threads_on_one_model_of_the_generic_path_get_the_results_of_one():
    model = tiny_model("gpt2", vocab_size=len(TOKENIZER))

    def search(_):
        return optimize(model, TOKENIZER, *JOB, replace(CONFIG, steps=8)).suffix

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(search, range(6))) == {search(0)}
