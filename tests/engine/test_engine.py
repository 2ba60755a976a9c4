"""One engine for each model: its checks run once, are in no budget, and follow the model as it changes."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from flashgcg import (
    FallbackWarning,
    Goal,
    InputError,
    Scorer,
    SearchConfig,
    count_flops,
    optimize,
    optimize_many,
)
from flashgcg.engine import ModelEngine, Request, Sampling
from flashgcg.engine.checks import kernels
from flashgcg.ops.native import NativeOps
from oracle import own_losses
from tiny import PACKED, random_job, tiny_model, tiny_tokenizer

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
    "its config": lambda model: setattr(model.config, "sliding_window", 3),
    "one value of a norm": lambda model: model.model.norm.weight.data[1].fill_(30),
    "a layer's number": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.div_(4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_old_scorer_and_a_new_one_see_a_change(change):
    model = tiny_model("mistral")
    older = Scorer(model, *FIXED)
    before = older.losses(BASE, CANDIDATES)
    CHANGES[change](model)
    expected = own_losses(model, FIXED, CANDIDATES)
    assert not torch.allclose(before, expected, atol=1e-3)
    for scorer in (Scorer(model, *FIXED, "native"), older):
        torch.testing.assert_close(scorer.losses(BASE, CANDIDATES), expected, atol=1e-4, rtol=0)


def steer_by_global_hook(model, strength):
    layer = model.model.layers[1]
    return register_module_forward_hook(lambda each, _, out: out + strength[0] if each is layer else None)


def steer_by_patched_norm(model, strength):
    model.model.norm.forward = lambda x, own=model.model.norm.forward: own(x + strength[0])


def steer_by_subclass(model, strength):
    mlp = model.model.layers[0].mlp

    class Steered(type(mlp)):
        def forward(self, x):
            return super().forward(x) + strength[0]

    mlp.__class__ = Steered


@pytest.mark.filterwarnings("ignore::flashgcg.FallbackWarning")
@pytest.mark.parametrize("steer", [steer_by_global_hook, steer_by_patched_norm, steer_by_subclass])
def test_a_users_code_that_did_nothing_at_the_first_check_is_not_skipped_later(steer):
    model, strength, request = tiny_model("llama"), [0.0], Request((5, 6, 7, 8), 6)
    Scorer(model, *FIXED)
    with steer(model, strength) or nullcontext():
        held, plain = Scorer(model, *FIXED), ModelEngine.of(model).generate(request, Sampling())
        strength[0] = 3 * torch.randn(model.config.hidden_size)
        expected = own_losses(model, FIXED, CANDIDATES)
        torch.testing.assert_close(
            Scorer(model, *FIXED).losses(BASE, CANDIDATES), expected, atol=1e-4, rtol=0
        )
        own = model.generate(
            torch.tensor([request.prompt]), max_new_tokens=6, do_sample=False, eos_token_id=None
        )
        assert plain != ModelEngine.of(model).generate(request, Sampling()) == own[0, 4:].tolist()
        strength[0] = 0.0
    assert Scorer(model, *FIXED).backend == "native"
    del held


def test_a_function_of_transformers_that_is_replaced_after_the_check_is_checked_again(monkeypatch):
    Scorer(model := tiny_model("llama"), *FIXED)
    monkeypatch.setattr(f"{type(model).__module__}.apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    with pytest.warns(FallbackWarning, match="logits differ"):
        assert Scorer(model, *FIXED).backend == "generic"


@pytest.mark.parametrize("family", PACKED)
def test_no_family_looks_changed_or_foreign_after_its_own_passes(family):
    engine = ModelEngine.of(model := tiny_model(family))
    model.generate(torch.arange(5, 45)[None], max_new_tokens=2, do_sample=False)
    model.train()
    assert (engine.is_current(), engine.model.has_foreign_code) == (True, False)


def test_weights_that_change_in_the_middle_of_a_step_are_noticed():
    model = tiny_model("llama", vocab_size=len(TOKENIZER))
    configs = [replace(CONFIG, strategy="random", steps=steps) for steps in (1, 2)]

    def train(index, _):
        if index == 1:
            steps.append(1)
        else:
            model.model.layers[0].self_attn.v_proj.weight.data.mul_(2)

    steps = []
    with pytest.raises(InputError, match="weights or adapters changed"):
        optimize_many([Goal(model, TOKENIZER, *JOB)] * 2, configs, train)
    assert not steps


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
