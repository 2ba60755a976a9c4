"""The ledger on whole models, against the closed form; and the published estimates."""

import pytest
import torch
from transformers import AutoConfig

from flashgcg import InputError, count_flops, estimates
from flashgcg.flops.estimates import EXACT_WITH_EXPERTS, ModelSize, StepShape
from flashgcg.models.forward import Forward
from tiny import FAMILIES, SHAPE, VOCABULARY, random_model, tiny_model

PLAIN = [family for family in FAMILIES if not family.startswith(("lfm2", "mamba", "gemma4", "qwen3.5"))]


def measured(model, rows, tokens):
    """A forward pass, and one with its gradient to the embedded tokens."""
    ids = torch.randint(3, VOCABULARY, (rows, tokens))
    with count_flops(strict=True) as forward, torch.inference_mode():
        model(input_ids=ids, use_cache=False)
    embedded = model.get_input_embeddings()(ids).detach().requires_grad_()
    with count_flops(strict=True) as both:
        torch.autograd.grad(model(inputs_embeds=embedded, use_cache=False).logits.sum(), embedded)
    return forward.total, both.total


@pytest.mark.parametrize(
    ("family", "attention"),
    [(family, "eager") for family in PLAIN]
    + [(family, "sdpa") for family in ("llama", "mistral", "gemma3", "gpt2", "mixtral")],
)
def test_the_ledger_equals_the_closed_form(family, attention):
    model = tiny_model(family)
    model.set_attn_implementation(attention)
    size = ModelSize.from_config(model.config)
    expected = estimates.forward(size, 11, rows=2), estimates.input_gradient(size, 11, rows=2)
    assert measured(model, 2, 11) == expected


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_a_mixture_of_experts_is_billed_for_the_experts_that_run(experts):
    model = tiny_model("mixtral")
    model.set_experts_implementation(experts)
    layer = 2 * 48 * 48 + 2 * 48 * 24 + 48 * 4 + 2 * 3 * 48 * 76
    assert measured(model, 1, 11)[0] == 3 * (2 * 11 * layer + 4 * 48 * 11 * 11) + 2 * 11 * 48 * VOCABULARY


def with_experts(family, **more):
    config = AutoConfig.for_model(family, vocab_size=VOCABULARY, pad_token_id=0, head_dim=12, **SHAPE | more)
    counts = dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4)
    widths = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 20)
    for name, value in (counts | widths | {"num_experts_per_tok": 2}).items():
        if hasattr(config, name):
            setattr(config, name, value)
    return config


@pytest.mark.parametrize("family", EXACT_WITH_EXPERTS)
def test_the_closed_form_is_exact_for_the_experts_that_it_covers(family):
    config = with_experts(family)
    size = ModelSize.from_config(config)
    expected = estimates.forward(size, 7, rows=2), estimates.input_gradient(size, 7, rows=2)
    assert measured(random_model(config), 2, 7) == expected


@pytest.mark.parametrize("family", ["llama4_text", "jetmoe"])
def test_the_closed_form_is_refused_for_other_experts(family):
    size = ModelSize.from_config(with_experts(family))
    with pytest.raises(InputError, match="experts of some families"):
        estimates.forward(size, 8)
    assert size.active_parameters < 0.8 * (size.parameters - 2 * VOCABULARY * 48)


def test_a_model_with_two_head_sizes_has_a_size_but_no_closed_form():
    model = tiny_model("gemma4-experts")
    size = ModelSize.from_config(model.config)
    assert (size.parameters, size.head_size, size.layer_weights) == (model.num_parameters(), 20, None)


def test_smollm2_has_its_known_counts(smol):
    model, _ = smol
    forward, both = measured(model, 1, 64)
    assert (round(forward / 1e9, 3), round(both / 1e9, 3)) == (17.497, 35.276)
    size = ModelSize.from_config(model.config)
    assert (forward, both) == (estimates.forward(size, 64), estimates.input_gradient(size, 64))
    assert size.parameters == model.num_parameters()


def test_a_cache_and_few_logits():
    model, ids = tiny_model("llama"), torch.randint(3, VOCABULARY, (3, 12))
    with torch.no_grad():
        _, cache = Forward(model).resume(ids[:, :7], 1, 7, None)
        with count_flops() as ledger:
            Forward(model).resume(ids[:, 7:], 2, ids.shape[1], cache)
    size = ModelSize.from_config(model.config)
    assert ledger.total == estimates.forward(size, 5, rows=3, cached=7, logits=2)


def test_a_70b_model_is_priced_without_its_weights():
    config = AutoConfig.for_model(
        "llama",
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    size = ModelSize.from_config(config)
    assert size.parameters == 70_553_706_496
    assert size.active_parameters == size.parameters - 2 * 128256 * 8192


def test_the_published_formulas():
    size = ModelSize(
        parameters=1000,
        active_parameters=700,
        layer_weights=600,
        layers=2,
        heads=3,
        head_size=4,
        width=12,
        vocabulary=25,
    )
    step = StepShape(width=10, prefix=8, suffix=5, tail=3, target=4, template=6, generated=7)
    assert estimates.kaplan(size, step) == 2 * 700 * (11 * 12 + 7) + 4 * 700 * 12
    assert estimates.boreiko(size, step) == 2 * 1000 * (11 * (12 + 4) + 7 + 2 * 12)
    judged = estimates.risk_under_pressure(size, step, judge_parameters=50, judge_tokens=9)
    assert judged == 13 * 2000 * 14 + 2000 * 17 + 2 * 50 * 9
    trained_token = 6 * 1000 + 12 * 2 * 3 * 4 * 20
    assert estimates.palm(size, step) == trained_token * 20 + trained_token // 3 * (10 * 20 + 7)


@pytest.mark.parametrize("family", ["lfm2-hybrid", "mamba"])
def test_other_layers_have_no_closed_form(family):
    size = ModelSize.from_config(tiny_model(family).config)
    with pytest.raises(InputError, match="plain attention layers only"):
        estimates.forward(size, 8)
    step = StepShape(width=4, prefix=1, suffix=2, tail=0, target=2)
    assert list(estimates.every_estimate(size, step)) == ["kaplan", "boreiko", "risk_under_pressure", "palm"]


@pytest.mark.parametrize(("tied", "parameters"), [(False, 44_670_976), (True, 18_915_328)])
def test_kaplan_counts_a_head_of_its_own(tied, parameters):
    pythia_70m = {
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
    }
    config = AutoConfig.for_model("gpt_neox", vocab_size=50304, tie_word_embeddings=tied, **pythia_70m)
    size, step = ModelSize.from_config(config), StepShape(width=1, prefix=9, suffix=1, tail=0, target=1)
    assert estimates.kaplan(size, step) == (2 + 6) * 2 * parameters
    assert estimates.every_reply_estimate(size, 3, 2, 1)["kaplan"] == 2 * 5 * parameters
