"""Finding the module that autograd cannot see through, and no other."""

import pytest
import torch

from flashgcg import InputError, Scorer, count_flops
from flashgcg.models.forward import Forward
from flashgcg.models.gradients import gradient_break
from oracle import own_losses
from tiny import FAMILIES, HYBRID, random_job, tiny_model

IDS = torch.tensor([5, 60, 7])


def without_backward(module):
    """As a raw kernel is: right numbers, of which autograd knows nothing."""
    module.forward = torch.no_grad()(module.forward)


def through_router_alone(experts):
    """The routing weights are applied by torch, so some gradient does reach the layer's input."""
    forward = experts.forward
    experts.forward = lambda x, *routes: forward(x.detach(), *routes)


def rounded(module):
    module.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 64).round() / 64)


@pytest.mark.parametrize("family", FAMILIES | HYBRID)
def test_a_sound_model_has_no_break(family):
    with count_flops(strict=True):
        assert gradient_break(Forward(tiny_model(family)), IDS) is None


@pytest.mark.parametrize(
    ("family", "name", "spoil"),
    [
        ("gpt-oss", "model.layers.2.mlp.experts", without_backward),
        ("mixtral", "model.layers.1.mlp.experts", through_router_alone),
        ("llama", "model.layers.1.self_attn", without_backward),
        ("llama", "model.layers.2.input_layernorm", without_backward),
        ("llama", "model.layers.1.mlp.up_proj", rounded),
        ("gpt2", "transformer.h.1.mlp.c_fc", without_backward),
    ],
)
@pytest.mark.parametrize("trainable", [True, False])
def test_a_break_is_found_and_named(family, name, spoil, trainable):
    model = tiny_model(family).requires_grad_(trainable)
    spoil(model.get_submodule(name))
    assert gradient_break(Forward(model), IDS).startswith(f"{name} (")
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("backend", ["native", "generic"])
@pytest.mark.parametrize("spoil", [without_backward, through_router_alone])
def test_every_path_refuses_a_wrong_gradient_and_still_scores(backend, spoil):
    model, (fixed, base, candidates) = tiny_model("gpt-oss"), random_job()
    spoil(model.model.layers[1].mlp.experts)
    scorer = Scorer(model, *fixed, backend)
    torch.testing.assert_close(scorer.losses(base, candidates), own_losses(model, fixed, candidates))
    refusal = r"no gradient passes through model.layers.1.mlp.experts.*dequantised"
    with pytest.raises(InputError, match=refusal):
        scorer.gradient(base)
    if backend == "native":
        with pytest.raises(InputError, match=refusal):
            scorer.screen(base, candidates)
