"""Fallbacks, memory, bad input, and what a Scorer must leave alone."""

import sys

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import flashgcg.ops
from flashgcg import FallbackWarning, InputError, Scorer
from flashgcg.ops.native import NativeOps
from oracle import own_gradient, own_losses
from tiny import SHAPE, VOCABULARY, random_job, tiny_model

FIXED, BASE, CANDIDATES = random_job(candidates=80)


def assert_right(scorer, model):
    torch.testing.assert_close(scorer.losses(BASE, CANDIDATES), own_losses(model, FIXED, CANDIDATES))


def fail(*_):
    raise RuntimeError("kernel failed")


@pytest.mark.parametrize(
    ("kernel", "broken", "reason"),
    [
        ("attention", fail, "kernel failed"),
        ("screen", lambda *_: None, "screen kernel differs"),
        ("rotary_backward", lambda *_: None, "rotary_backward kernel differs"),
        ("rotary", lambda *_: None, "logits differ"),
        ("head_losses", lambda _ops, x, *_: torch.ones(len(x)), "losses differ"),
    ],
)
def test_a_bad_kernel_gives_a_warning_and_a_right_result(monkeypatch, kernel, broken, reason):
    model = tiny_model("llama")
    monkeypatch.setattr(NativeOps, kernel, broken)
    with pytest.warns(FallbackWarning, match=f"native back end.*{reason}"):
        scorer = Scorer(model, *FIXED)
    assert scorer.backend == "generic"
    assert_right(scorer, model)
    with pytest.raises(InputError, match=reason):
        Scorer(model, *FIXED, "native")


def test_without_the_extension_the_generic_path_runs(monkeypatch):
    monkeypatch.delitem(sys.modules, "flashgcg.ops.native")
    monkeypatch.delattr(flashgcg.ops, "_cpu", raising=False)
    monkeypatch.setitem(sys.modules, "flashgcg.ops._cpu", None)
    with pytest.warns(FallbackWarning, match="extension did not load"):
        assert Scorer(tiny_model("llama"), *FIXED).backend == "generic"


def steered(model):
    model.model.layers[1].register_forward_hook(lambda _module, _inputs, output: output + 1e-4)


def rewritten(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: 2 * type(mlp).forward(mlp, x)


@pytest.mark.parametrize(("change", "reason"), [(steered, "forward hook"), (rewritten, "logits differ")])
def test_a_changed_model_takes_the_generic_path(change, reason):
    model = tiny_model("llama")
    change(model)
    with pytest.warns(FallbackWarning, match=reason):
        scorer = Scorer(model, *FIXED)
    assert scorer.backend == "generic"
    assert_right(scorer, model)


def test_recorded_outputs_and_hooked_projections_stay_native():
    model = tiny_model("llama")
    model(BASE[None], output_hidden_states=True)
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _module, _inputs, output: output / 2)
    assert_right(Scorer(model, *FIXED, "native"), model)


@pytest.mark.parametrize("backend", ["native", "reference", "generic"])
def test_the_chunk_that_fits_is_found_once_and_kept(backend):
    model, failures = tiny_model("llama"), []
    scorer = Scorer(model, *FIXED, backend)
    expected = own_losses(model, FIXED, CANDIDATES)

    def small_memory(_module, inputs):
        if inputs[0].numel() > cap:
            failures.append(inputs[0].numel())
            raise torch.OutOfMemoryError

    cap = 100
    model.model.embed_tokens.register_forward_pre_hook(small_memory)
    torch.testing.assert_close(scorer.losses(BASE, CANDIDATES), expected)
    assert 0 < len(failures) <= 5
    failures.clear()
    torch.testing.assert_close(scorer.losses(BASE, CANDIDATES), expected)
    assert scorer.best(BASE, CANDIDATES)[0] == expected.argmin()
    assert not failures
    cap = 1
    with pytest.raises(InputError, match="One candidate does not fit"):
        scorer.losses(BASE, CANDIDATES)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_change_nothing_and_come_back(family, mode):
    model = tiny_model(family, attention_dropout=0.5)
    expected, gradient = own_losses(model, FIXED, CANDIDATES), own_gradient(model, FIXED, BASE)
    model.train().get_output_embeddings().eval().requires_grad_(False)

    def flags():
        modules = [(m.training, len(m._forward_hooks)) for m in model.modules()]
        return modules, [(p.requires_grad, p.grad) for p in model.parameters()]

    before = flags()
    with mode():
        scorer = Scorer(model, *(ids.clone() for ids in FIXED))
        found = scorer.losses(BASE.clone(), CANDIDATES), scorer.gradient(BASE.clone())
    torch.testing.assert_close(found, (expected, gradient))
    assert flags() == before


def test_ids_may_be_lists_views_or_narrow_integers():
    model = tiny_model("llama")
    scorer = Scorer(model, *(ids.tolist() for ids in FIXED))
    found = scorer.losses(BASE.int(), CANDIDATES.T.contiguous().T)
    torch.testing.assert_close(found, own_losses(model, FIXED, CANDIDATES))
    assert scorer.losses(BASE, CANDIDATES[:0]).shape == (0,)


def other_model(auto, model_type, **settings):
    return auto.from_config(AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **settings))


PREFIX, TAIL, TARGET = FIXED


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: Scorer(m, PREFIX, TAIL, TARGET[:0]), "target is empty"),
        (lambda m: Scorer(m, PREFIX[None], TAIL, TARGET), r"prefix_ids has the shape \[1, 9\]"),
        (lambda m: Scorer(m, PREFIX, TAIL.float(), TARGET), "tail_ids has the dtype"),
        (lambda m: Scorer(m, PREFIX, TAIL, "text"), "holds no token ids"),
        (lambda m: Scorer(m, PREFIX, TAIL, TARGET + VOCABULARY), "ids outside 0 to 210"),
        (lambda m: Scorer(m, PREFIX.repeat(30), TAIL, TARGET), "past the model's context of 256"),
        (lambda m: Scorer(m, *FIXED, "fastest"), "Use one of: auto"),
        (lambda m: Scorer(m, *FIXED, memory_mb=0), "memory_mb is 0"),
        (lambda m: Scorer(m.half(), *FIXED, "native"), "float32 and bfloat16"),
        (lambda m: Scorer(m.to("meta"), *FIXED), "has no weights"),
        (lambda m: Scorer(tiny_model("gpt2"), *FIXED, "reference"), "does not know the gpt2 family"),
        (lambda m: Scorer(None, *FIXED), "not a causal"),
        (lambda m: Scorer(other_model(AutoModel, "llama", **SHAPE), *FIXED), "not a causal"),
        (lambda m: Scorer(other_model(AutoModelForCausalLM, "bert", **SHAPE), *FIXED), "not a causal"),
        (
            lambda m: Scorer(other_model(AutoModelForSeq2SeqLM, "t5", d_model=8, d_ff=8), *FIXED),
            "not a causal",
        ),
        (lambda m: Scorer(m, *FIXED).losses(BASE, CANDIDATES[:, 1:]), "5 tokens and base has 6"),
        (lambda m: Scorer(m, *FIXED).losses(BASE, -CANDIDATES), "candidates has ids outside"),
        (lambda m: Scorer(m, *FIXED).best(BASE, CANDIDATES[:0]), "no candidates"),
        (lambda m: Scorer(m, *FIXED).gradient(BASE[:0]), "base is empty"),
        (lambda m: Scorer(m, *FIXED).gradient(BASE.repeat(50)), "past the model's context"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call(tiny_model("llama"))
