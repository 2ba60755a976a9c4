"""People attack a model while they train it, and from several threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from flashgcg import InputError, Scorer, Search, SearchConfig
from oracle import own_losses
from tiny import random_job, tiny_model

FIXED, BASE, CANDIDATES = random_job()


def train(model):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    model(input_ids=CANDIDATES, labels=CANDIDATES).loss.backward()
    optimiser.step()


CHANGES = {
    "an optimiser step": train,
    "one value in place": lambda model: model.model.layers[0].mlp.up_proj.weight.detach()[3, 5].add_(9),
    "through .data": lambda model: model.model.layers[0].self_attn.v_proj.weight.data.mul_(2),
    "a norm through .data": lambda model: model.model.norm.weight.data.mul_(2),
    "new tensors": lambda model: model.load_state_dict(
        {k: 2 * v for k, v in model.state_dict().items()}, assign=True
    ),
    "a hook": lambda model: model.model.layers[0].mlp.down_proj.register_forward_hook(
        lambda *call: 3 * call[2]
    ),
}


@pytest.mark.parametrize("backend", ["native", "generic"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_scorer_follows_its_model(change, backend):
    model = tiny_model("llama")
    scorer = Scorer(model, *FIXED, backend)
    before = scorer.losses(BASE, CANDIDATES)
    CHANGES[change](model)
    after = scorer.losses(BASE, CANDIDATES)
    torch.testing.assert_close(after, own_losses(model, FIXED, CANDIDATES), atol=1e-4, rtol=0)
    assert not torch.allclose(after, before, atol=1e-3)


def test_a_scorer_follows_the_active_adapter():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), settings, "one").eval()
    model.add_adapter("two", settings)
    scorer = Scorer(model, *FIXED)

    def check():
        torch.testing.assert_close(
            scorer.losses(BASE, CANDIDATES), own_losses(model, FIXED, CANDIDATES), atol=1e-4, rtol=0
        )

    check()
    model.set_adapter("two")
    check()
    with model.disable_adapter():
        check()


def test_a_search_refuses_to_go_on_and_keeps_its_result(chat):
    search = Search(*chat, "Name a fruit.", "Blue teapot", SearchConfig(width=8, init="x x x"))
    step = search.step()
    train(chat[0])
    with pytest.raises(InputError, match="weights or adapters changed"):
        search.step()
    assert search.result().suffix == step.suffix


def test_threads_share_a_scorer_and_a_model_in_training_mode():
    model = tiny_model("llama", attention_dropout=0.5)
    expected = own_losses(model, FIXED, CANDIDATES)
    scorers = [Scorer(model.train(), *FIXED), Scorer(model, *FIXED, "generic")]
    with ThreadPoolExecutor(4) as pool:
        found = list(
            pool.map(lambda n: scorers[n % 4 // 3].losses(CANDIDATES[n % 12], CANDIDATES), range(60))
        )
    torch.testing.assert_close(torch.stack(found), expected.expand(60, -1), atol=1e-4, rtol=0)
    assert all(module.training for module in model.modules())
