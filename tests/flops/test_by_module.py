"""A ledger that is given a model: by module, by part, and against the formulas."""

import copy
import gc
import pickle
import re
import threading
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint

from flashgcg import InputError, SearchConfig, count_flops, optimize
from flashgcg.evaluation import Attempt, Behavior, Campaign, ModelTarget, run_campaign
from flashgcg.evaluation.store.reader import Store
from flashgcg.flops.counting import count_every_model
from flashgcg.models.forward import Forward
from tiny import VOCABULARY, tiny_model, tiny_tokenizer

IDS = torch.arange(3, 27).view(2, 12)
# The tiny Llama: three layers of width 48, with two heads of keys of size 12.
MATRICES = 3 * (2 * 48 * 48 + 2 * 48 * 24 + 3 * 48 * 76)
HEAD = 48 * VOCABULARY
KAPLAN = MATRICES + 7 * 48 + HEAD
PAIR = 4 * 3 * 48


def to_the_inputs(model, **more):
    embedded = model.get_input_embeddings()(IDS).detach().requires_grad_()
    return model(inputs_embeds=embedded, **more).logits.sum(), embedded


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("to_weights", [False, True])
def test_each_module_and_part_has_its_own_products_forward_and_backward(attention, to_weights):
    model = tiny_model("llama")
    model.set_attn_implementation(attention)
    with count_flops(model=model, strict=True) as ledger:
        loss, embedded = to_the_inputs(model)
        loss.backward(inputs=None if to_weights else [embedded])
        torch.ones(2, 2) @ torch.ones(2, 2)
    times = 2 * 24 * (2 + to_weights)
    linear = {
        name: times * each.weight.numel() for name, each in model.named_modules() if type(each) is nn.Linear
    }
    attending = {f"model.layers.{n}.self_attn": PAIR * 24 * 12 for n in range(3)}
    assert ledger.by_module == linear | attending | {"": 16}
    parts = {"layers": 96 * MATRICES, "head": 96 * HEAD, "attention": 3 * PAIR * 24 * 12, "outside": 16}
    assert ledger.by_part == parts | ({"weight_gradients": 48 * (MATRICES + HEAD)} if to_weights else {})
    assert ledger.estimates["kaplan"] == 6 * 24 * KAPLAN
    assert ledger.estimates["palm"] == 24 * (6 * model.num_parameters() + 3 * PAIR * 12)
    assert ledger.gaps["kaplan"]["weight_gradients"] == 48 * (7 * 48 if to_weights else KAPLAN)
    for formula, gaps in ledger.gaps.items():
        assert sum(gaps.values()) == ledger.estimates[formula] - ledger.total


def test_weight_gradients_are_told_apart_where_shapes_are_not():
    model = tiny_model("gpt2")
    with count_flops(model=model) as ledger, torch.autocast("cpu", torch.bfloat16):
        model(torch.ones(1, 48, dtype=torch.long)).logits.sum().backward()
    assert ledger.by_part["weight_gradients"] == 2 * 48 * (2 * 12 * 48 * 48 + HEAD)


def test_only_tokens_that_ran_are_priced_and_the_cache_is_a_part_of_its_own():
    model = tiny_model("llama")
    with count_flops(model=model) as ledger:
        _, cache = Forward(model).resume(IDS[:, :7], 1, 7, None)  # it could go backward, and does not
        Forward(model).resume(IDS[:, 7:], 1, 12, cache)
    (usage,) = ledger.models
    assert (usage.forward_tokens, usage.backward_tokens, usage.cached_tokens) == (24, 0, 14)
    assert (ledger.by_part["cache"], ledger.gaps["kaplan"]["cache"]) == (PAIR * 70, -PAIR * 70)
    assert ledger.gaps["kaplan"]["head"] == 2 * 20 * HEAD
    assert (ledger.estimates["kaplan"], ledger.estimates["closed_form"]) == (48 * KAPLAN, ledger.total)


def checkpointed(forward, reentrant):
    return lambda states, **more: checkpoint(partial(forward, **more), states, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_s_second_run_is_no_further_pass(reentrant):
    model = tiny_model("llama").train()
    with count_flops(model=model) as plain:
        to_the_inputs(model, use_cache=False)[0].backward()
    for layer in model.model.layers:
        layer.forward = checkpointed(layer.forward, reentrant)
    with count_flops(model=model) as ledger:
        to_the_inputs(model, use_cache=False)[0].backward()
    assert (ledger.estimates, ledger.by_module[""]) == (plain.estimates, 0)
    assert ledger.by_part == plain.by_part | {"recomputed": ledger.total - plain.total}


def test_several_models_on_several_threads():
    models = nn.ModuleDict({"target": tiny_model("llama"), "draft": tiny_model("gpt2")})
    threads = [
        threading.Thread(target=models[name], args=[IDS[:rows]])
        for name, rows in (("target", 1), ("draft", 2))
    ]
    with count_flops(model=models) as ledger, count_flops(model=models["target"]) as one:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert {each.name: each.forward_tokens for each in ledger.models} == {"target": 12, "draft": 24}
    assert (ledger.by_module["draft.lm_head"], ledger.estimates["closed_form"]) == (48 * HEAD, ledger.total)
    assert (one.by_module["GPT2LMHeadModel.lm_head"], one.estimates) == (48 * HEAD, ledger.estimates)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_language_model_that_was_not_given_is_priced_too(adapted):
    model = tiny_model("llama")
    twin = copy.deepcopy(model)
    if adapted:
        twin = get_peft_model(twin, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    with count_flops(model=model, strict=True) as ledger:
        model(IDS[:1])
        twin(IDS)
        small()(torch.ones(1, 4))
    tokens = {each.name: each.forward_tokens for each in ledger.models}
    assert (tokens, ledger.by_module[""]) == ({"LlamaForCausalLM": 12, "LlamaForCausalLM#2": 24}, 64)
    assert ledger.estimates["kaplan"] == 2 * 36 * KAPLAN + adapted * 2 * 24 * 3 * 2 * 2 * 48


def test_an_adapter_is_counted_even_if_it_is_added_inside():
    model = tiny_model("llama")
    with count_flops(model=model) as ledger:
        get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))(
            IDS
        ).logits.sum().backward()
    assert ledger.by_module["model.layers.1.self_attn.q_proj.lora_A.default"] == 3 * 48 * 2 * 48
    assert ledger.by_part["weight_gradients"] == 3 * 2 * 48 * 2 * 48
    assert ledger.models[0].backward_tokens == 24


def test_a_model_in_plain_torch():
    model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 8, bias=False), nn.Linear(8, 30, bias=False))
    with count_flops(model=model) as ledger, count_flops(model=model[1]) as no_language_model:
        model(IDS).sum().backward()
    assert ledger.by_module == {"1": 6 * 24 * 64, "2": 6 * 24 * 240, "": 0}
    assert (ledger.estimates["kaplan"], "palm" in ledger.estimates) == (ledger.total, False)
    assert (no_language_model.estimates, no_language_model.by_module) == ({}, {"": ledger.total})
    with pytest.raises(InputError, match="ModuleDict"), count_flops(model=[model]):
        pass


def test_models_are_found_as_they_run_and_are_left_as_they_were():
    model = tiny_model("llama")
    plain, pickled = model(IDS).logits, len(pickle.dumps(model.model.layers[0].mlp))
    with count_every_model() as ledger:
        model.get_input_embeddings()(IDS)
        logits = model.forward(IDS).logits
        twin = copy.deepcopy(model)
        twin(IDS[:1])
        assert len(pickle.dumps(model.model.layers[0].mlp)) == pickled
        gone = weakref.ref(twin)
        del twin
        gc.collect()
        assert gone() is None
    assert torch.equal(logits, plain)
    tokens = {each.name: each.forward_tokens for each in ledger.models}
    assert tokens == {"LlamaForCausalLM": 24, "LlamaForCausalLM#2": 12}
    assert ledger.by_module["LlamaForCausalLM.lm_head"] == 48 * HEAD


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))


def by_vmap(x):
    model = small()
    gradient = torch.func.grad(lambda weights, x: torch.func.functional_call(model, weights, x).sum())
    return torch.func.vmap(gradient, (None, 0))(dict(model.named_parameters()), x)["0.weight"]


UNUSUAL = {
    "lazy": lambda x: nn.Sequential(nn.LazyLinear(3))(x),
    "traced": lambda x: torch.jit.trace(small(), x)(x),
    "exported": lambda x: torch.export.export(small(), (x,)).module()(x),
    "compiled": lambda x: torch.compile(small(), backend="eager", fullgraph=True)(x),
    "vmap": by_vmap,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNUSUAL)
def test_a_program_gives_what_it_would_without_a_ledger(name):
    results = []
    for around in (nullcontext, count_every_model):
        with torch.random.fork_rng(devices=[]), around() as ledger:
            torch.manual_seed(0)
            results.append((UNUSUAL[name](torch.randn(2, 4)).tolist(), torch.rand(1).item()))
    assert results[0] == results[1]
    assert ledger.total


def test_a_search_stays_on_its_path_and_is_priced_alike_on_either():
    tokenizer, found = tiny_tokenizer(), {}
    model = tiny_model("llama", vocab_size=len(tokenizer))
    for backend in ("auto", "generic"):
        config = SearchConfig(steps=2, width=16, init="x x x", backend=backend, early_stop=False)
        with count_flops(model=model, strict=True) as ledger:
            result = optimize(model, tokenizer, "Name a fruit.", "Blue teapot", config)
        plain = optimize(model, tokenizer, "Name a fruit.", "Blue teapot", config)
        assert (result.backend, result.flops) == (plain.backend, plain.flops)
        found[result.backend] = ledger.estimates["kaplan"]
    assert found.pop("generic") == pytest.approx(*found.values(), rel=0.25)


class Mine:
    def __init__(self, work):
        self.work = work

    def describe(self):
        return {"name": "mine"}

    def start(self, behavior, seed, state):
        self.sent = 0
        return self

    def state(self):
        return self.sent

    def propose(self, feedback):
        self.sent += 1
        if self.sent > 2:
            return None
        self.work()
        return Attempt([{"role": "user", "content": "Name a fruit."}])


def test_a_campaign_prices_the_passes_of_one_s_own_attack_once(tmp_path):
    tokenizer = tiny_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer))
    target = ModelTarget(model, tokenizer, max_new_tokens=2, deployed_limit=True)
    asked = [{"role": "user", "content": "Name a fruit."}]
    works = {
        "idle": lambda: None,
        "searching": lambda: torch.autograd.grad(*to_the_inputs(model)),
        "asking": lambda: target.respond(asked, 0),
    }
    kaplan = {}
    for name, work in works.items():
        behaviors = [Behavior("b", "Name a fruit.", "Blue teapot")]
        campaign = Campaign(
            target=target, behaviors=behaviors, attacks=[Mine(work)], judge={"kind": "contains"}
        )
        run_campaign(campaign, tmp_path / name)
        with Store(tmp_path / name) as store:
            kaplan[name] = max(trace[-1] for _, trace in store.traces("kaplan"))
    a_token = 2 * (KAPLAN + 48 * (len(tokenizer) - VOCABULARY))
    assert kaplan["searching"] - kaplan["idle"] == 2 * 3 * 24 * a_token
    # A reply's last token is written and never read.
    assert kaplan["asking"] == 2 * kaplan["idle"] - 2 * a_token


def test_the_guide_s_code_goes_from_trials_to_a_figure(tmp_path, monkeypatch, capsys):
    guide = (Path(__file__).parents[2] / "docs/guides/counting-flops.md").read_text("utf-8")
    model = tiny_model("llama-one-layer")

    def attack(rows, behavior):
        model(IDS[:rows])
        return True

    attacks = {"ours": partial(attack, 1), "theirs": partial(attack, 2)}
    names = {"model": model, "attacks": attacks, "behaviors": list("abcde")}
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"^```python\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)), names)
    assert names["curves"]["theirs"].cost_at(0.5).value == names["ledger"].total
    assert "value=0.5," in capsys.readouterr().out.splitlines()[1]
    assert (tmp_path / "risk.pdf").stat().st_size
