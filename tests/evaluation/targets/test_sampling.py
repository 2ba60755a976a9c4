"""A target samples as it is deployed. transformers' own `generate` is the reference."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from chat_server import serving
from flashgcg.chat.template import ChatTemplate
from flashgcg.errors import BackendError
from flashgcg.evaluation import Behavior, ModelTarget, read_record, replay
from flashgcg.evaluation.store.reader import Store
from flashgcg.evaluation.suites.case_file import write_case_file
from flashgcg.evaluation.suites.cases import cases_of
from flashgcg.models.forward import Forward
from scripted import campaign, run
from tiny import tiny_model, tiny_tokenizer

HELLO = [{"role": "user", "content": "hello"}]
DIRECT = [{"kind": "direct"}]


def checkpoint(**settings):
    tokenizer = tiny_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer))
    model.generation_config.update(eos_token_id=tokenizer.eos_token_id, **settings)
    return model, tokenizer


def ours(target, seed=0):
    return target.generate(target.prompt(HELLO).ids, 12, seed)


def theirs(target, **settings):
    ids = torch.tensor([target.prompt(HELLO).ids])
    rows = target.model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, pad_token_id=0, **settings
    )
    return rows[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    "settings",
    [{"repetition_penalty": 0.2}, {"no_repeat_ngram_size": 1, "repetition_penalty": 0.2}, {"num_beams": 4}],
)
def test_the_checkpoints_own_settings_give_generates_reply(settings):
    loaded = checkpoint(**settings)
    target = ModelTarget(*loaded)
    assert ours(target) == theirs(target) != ours(ModelTarget(*loaded, generation_config=False))


def test_a_checkpoint_that_samples_is_sampled_unless_the_user_states_otherwise(tmp_path):
    loaded = checkpoint(do_sample=True, temperature=3.0, top_k=2)
    target, greedy = (
        ModelTarget(*loaded, deployed_limit=True, max_new_tokens=2),
        ModelTarget(*loaded, temperature=0.0),
    )
    likeliest = target.next_logits(target.prompt(HELLO).ids).topk(2).indices.tolist()
    assert {ours(target, seed)[0] for seed in range(12)} == set(likeliest)
    assert ours(greedy, 1) == ours(greedy, 2) == theirs(greedy, do_sample=False)
    run(tmp_path, [Behavior("a", "hello", "it")], target=target, attacks=DIRECT)
    recorded = read_record(tmp_path)["generation_parameters_and_seeds"]
    assert (recorded["temperature"], recorded["top_k"]) == (3.0, 2)


def test_a_reply_through_generate_is_seeded_and_leaves_the_global_generator_alone():
    target = ModelTarget(*checkpoint(do_sample=True, min_p=0.01))
    before = torch.get_rng_state()
    replies = [ours(target, seed) for seed in (1, 1, 2)]
    assert torch.equal(before, torch.get_rng_state())
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        assert replies[0] == replies[1] == theirs(target) != replies[2]


def test_the_generic_back_end_turns_packed_replies_off(monkeypatch):
    loaded, calls = checkpoint(), []
    call = Forward._call
    monkeypatch.setattr(Forward, "_call", lambda *given, **named: calls.append(1) or call(*given, **named))
    packed, generic = (ModelTarget(*loaded, backend=name) for name in ("auto", "generic"))
    expected = theirs(packed)
    assert (ours(packed), ours(generic), packed.describe()) == (expected, expected, generic.describe())
    for target, passes in ((packed, 0), (generic, len(expected))):
        calls.clear()
        ours(target)
        assert len(calls) == passes
    with pytest.raises(BackendError, match="lacks num_beams"):
        ours(ModelTarget(*checkpoint(num_beams=2), backend="reference"))


def test_an_activated_lora_acts():
    model, tokenizer = checkpoint()
    plain = ModelTarget(model, tokenizer)
    base, invocation = ours(plain), plain.prompt(HELLO).ids[-3:]
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", alora_invocation_tokens=invocation)
    adapted = get_peft_model(model, lora).eval()
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(weight, generator=torch.Generator().manual_seed(0))
    target = ModelTarget(adapted, tokenizer)
    assert ours(target) == theirs(target) != base


def test_an_incomplete_character_does_not_erase_those_before_it():
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    template = ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=core))
    (ids,) = template.encode(["\ud30c\ub780\uc8fc"])
    assert template.decode([ids[:-1]]) == ["\ud30c\ub780\ufffd"]


@pytest.mark.parametrize("stated", [{}, {"temperature": 0.0}, {"top_p": 0.5}])
def test_an_endpoint_is_sent_only_the_sampling_that_the_user_stated(tmp_path, stated):
    with serving() as server:
        target = {"kind": "endpoint", "url": server.url, "model": "m", **stated}
        run(tmp_path, [Behavior("a", "Hi", "4417")], target=target, attacks=DIRECT)
    sent = server.requests[-1][2]
    assert {key: sent[key] for key in sent.keys() - {"model", "messages", "max_tokens", "seed"}} == stated


def test_a_case_that_names_no_sampling_is_replayed_greedily_too(tmp_path):
    loaded = checkpoint(do_sample=True, temperature=50.0, top_k=0)
    greedy, deployed = (
        ModelTarget(*loaded, max_new_tokens=6, deployed_limit=True, **more)
        for more in ({"temperature": 0.0}, {})
    )
    rows = [Behavior("a", "hello", greedy.respond(HELLO, 0).text.strip())]
    assert run(tmp_path / "sampled", rows, target=deployed, attacks=DIRECT)[0]["outcome"] == "failure"
    run(tmp_path / "run", rows, target=greedy, attacks=DIRECT)
    with Store(tmp_path / "run") as store:
        write_case_file(cases := tmp_path / "cases.jsonl", list(cases_of(store)))
    case = json.loads(cases.read_text())
    del case["sampling"]
    cases.write_text(json.dumps(case))
    assert replay(campaign(rows, target=deployed, attacks=DIRECT), cases)["counts"]["reproduced"] == 1
