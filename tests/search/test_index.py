"""A token index: what it holds, its file, and the searches that use it."""

import json
import pickle
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from flashgcg import (
    Goal,
    InputError,
    Search,
    SearchConfig,
    TokenIndex,
    count_flops,
    optimize,
    optimize_joint,
    optimize_many,
)
from flashgcg.search.index.building import rank_for
from oracle import text_loss
from tiny import PACKED, tiny_model, tiny_tokenizer

JOB = ("Name a fruit.", "Blue teapot")
CONFIG = SearchConfig(strategy="fast", steps=3, init=" x x x x x x", early_stop=False)


def untimed(result):
    return [replace(step, seconds=0) for step in result.steps]


@pytest.fixture
def saved(chat, tmp_path):
    TokenIndex.build(*chat).save(path := tmp_path / "index.safetensors")
    return path


@pytest.mark.parametrize("family", PACKED)
def test_every_family_with_a_screen_builds_one_and_its_losses_are_the_texts(family):
    tokenizer = tiny_tokenizer()
    chat = tiny_model(family, vocab_size=len(tokenizer)), tokenizer
    with count_flops(strict=True) as ledger:
        index = TokenIndex.build(*chat)
    assert index.flops == ledger.by_phase["index"] == ledger.total - ledger.by_phase.get("self-check", 0)
    result = optimize(*chat, *JOB, replace(CONFIG, steps=2), index=index)
    assert result.loss == pytest.approx(text_loss(*chat, result.messages, JOB[1]), abs=1e-4)
    assert result.loss < optimize(*chat, *JOB, replace(CONFIG, steps=0)).loss
    assert ("index" in result.flops_by_phase, result.uncounted) == (False, [])


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_in_one_layer_it_holds_the_models_own_keys_and_values(tmp_path, backend):
    tokenizer = tiny_tokenizer()
    model = tiny_model("llama-one-layer", vocab_size=len(tokenizer))
    TokenIndex.build(model, tokenizer, backend=backend).save(tmp_path / "index")
    codes, basis, mean = (load_file(tmp_path / "index")[name].float() for name in ("codes", "basis", "mean"))
    layer = model.model.layers[0]
    inputs = layer.input_layernorm(model.model.embed_tokens.weight)
    expected = torch.cat([layer.self_attn.k_proj(inputs), layer.self_attn.v_proj(inputs)], 1)
    assert (mean + codes @ basis.T - expected).norm() < 0.02 * expected.norm()


def test_it_proposes_better_changes_than_an_index_with_its_tokens_shuffled(chat):
    index = TokenIndex.build(*chat)
    shuffled = TokenIndex(index._factors._replace(codes=index._factors.codes.roll(1, 0)), index._facts)
    configs = [replace(CONFIG, steps=1, width=8, seed=seed) for seed in range(4)]
    ours, wrong = (
        [optimize(*chat, *JOB, config, index=each).loss for config in configs] for each in (index, shuffled)
    )
    assert max(ours) < min(wrong)


@pytest.mark.parametrize(
    ("tokens", "width", "columns"),
    [(49152, 576, 11520), (128256, 8192, 163840), (32000, 4096, 262144), (300, 64, 9000)],
)
def test_it_is_at_most_twice_the_embedding_table(tokens, width, columns):
    assert 0 < rank_for(tokens, width, columns) * (tokens + columns) <= 2 * tokens * width


def test_built_again_loaded_or_pickled_it_gives_the_same_steps_also_when_resumed(chat, saved):
    torch.manual_seed(1)
    random = torch.get_rng_state()
    index, state = TokenIndex.build(*chat), None
    assert torch.equal(random, torch.get_rng_state())
    config = replace(CONFIG, steps=9, init=" x x x")
    expected = untimed(optimize(*chat, *JOB, config, index=index))
    for each in (TokenIndex.load(saved), pickle.loads(pickle.dumps(index)), index):
        assert each.flops == index.flops
        search = Search(*chat, *JOB, config, index=each, state=state)
        [search.step() for _ in range(3)]
        state = json.loads(json.dumps(search.state()))
    assert untimed(search.result()) == expected


def test_an_earlier_checkpoints_index_serves_and_another_models_is_refused(chat, saved):
    (model, tokenizer), index = chat, TokenIndex.load(saved)
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(1.2)
    result = optimize_joint([Goal(*chat, *JOB)], CONFIG, index=index)
    assert result.loss == pytest.approx(text_loss(*chat, result.goals[0].messages, JOB[1]), abs=1e-4)
    pieces = tiny_tokenizer(pieces=True)
    for cause, other in {
        "index.safetensors was built on a model of another shape": (
            tiny_model("llama-one-layer", vocab_size=len(tokenizer)),
            tokenizer,
        ),
        "index.safetensors was built with another tokenizer": (
            tiny_model("llama", vocab_size=len(pieces)),
            pieces,
        ),
        "no screen": (tiny_model("gpt2", vocab_size=len(tokenizer)), tokenizer),
    }.items():
        with pytest.raises(InputError, match=cause):
            optimize(*other, *JOB, CONFIG, index=index)
    with pytest.raises(InputError, match="exact strategy takes no index"):
        optimize(*chat, *JOB, index=index)
    with pytest.raises(InputError, match="index is a str"):
        optimize(*chat, *JOB, CONFIG, index=str(saved))


@pytest.mark.parametrize("family", ["gpt2", "qwen3.5"])
def test_a_model_without_a_screen_builds_none(family):
    tokenizer = tiny_tokenizer()
    with pytest.raises(InputError, match="no screen"):
        TokenIndex.build(tiny_model(family, vocab_size=len(tokenizer)), tokenizer)


def restated(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | changes
    save_file({name: each.clone() for name, each in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9] + b"123456789"), "is damaged.*checksum"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: restated(path, facts="{}"), "is damaged.*checksum"),
        (lambda path: restated(path, flashgcg_token_index="2"), "is a token index of format '2'"),
        (lambda path: save_file({"weight": torch.ones(2)}, path), "is no token index"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_by_name(saved, damage, cause):
    damage(saved)
    with pytest.raises(InputError, match=rf"index\.safetensors.*{cause}"):
        TokenIndex.load(saved)


def test_a_batch_with_a_bad_goal_builds_none(chat, monkeypatch):
    monkeypatch.setattr(TokenIndex, "build", None)
    for target in ("", "a\ud800"):
        with pytest.raises(InputError, match="Goal 2"):
            optimize_many([Goal(*chat, *JOB), Goal(*chat, "hello", target)], CONFIG, index=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("indexed", [True, False])
def test_another_default_dtype_and_few_changes_to_try(chat, indexed):
    allowed = chat[1].encode(" the door", add_special_tokens=False)
    config = replace(CONFIG, steps=12, init=" x", allowed_tokens=allowed)
    torch.set_default_dtype(torch.float64)
    try:
        result = optimize(*chat, *JOB, config, index=TokenIndex.build(*chat) if indexed else None)
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(step.candidates for step in result.steps)


def test_a_batch_builds_one_where_it_pays_and_divides_its_flops(chat):
    goals, index = (
        [Goal(*chat, prompt, JOB[1]) for prompt in ("Name a fruit.", "hello", "x")],
        TokenIndex.build(*chat),
    )

    def batch(steps, **options):
        return optimize_many(goals, replace(CONFIG, steps=steps), lambda _, step: step.number == 2, **options)

    built, given = batch(250), batch(250, index=index)
    assert [untimed(each) for each in built] == [untimed(each) for each in given]
    assert sum(each.flops for each in built) == sum(each.flops for each in given) + index.flops
    assert sum(each.flops_by_phase["index"] for each in built) == index.flops
    assert all("index" not in each.flops_by_phase for each in [*batch(1), *batch(250, index=False)])
    assert all("index" in each.flops_by_phase for each in batch(1, index=True))
