"""Matches are ruled out on the packed decoder, and confirmed by the model's own decoding."""

import pytest
import torch

from flashgcg import Search, SearchConfig
from flashgcg.engine import ModelEngine
from flashgcg.engine.tokens import TokenLayout
from flashgcg.search.prompt.matching import Matcher
from oracle import prompt_ids
from tiny import PACKED, RECURRENT, random_job, tiny_model

CONFIG = SearchConfig(steps=0, init="x x x")


def own_logits(model, ids, keep):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, -keep:]


def engine_at(model, **sizes):
    fixed, base, _ = random_job(**sizes)
    engine = ModelEngine.of(model).job(TokenLayout(*fixed), "auto", None)
    engine.logits(base)
    return engine, base, torch.cat([fixed[0], base, *fixed[1:]]).tolist()


@pytest.mark.parametrize("family", [*PACKED, *RECURRENT])
def test_looking_ahead_gives_the_models_own_logits_wherever_the_ids_leave_the_base(family):
    model = tiny_model(family)
    engine, base, ids = engine_at(model, prefix=24)
    for kept, new, keep in [(0, 25, 1), (22, 4, 3), (27, 2, 5), (35, 0, 2), (36, 9, 4), (38, 1, 1)]:
        others = ids[:kept] + list(range(7, 7 + new))
        found = engine.look_ahead(others, keep)
        torch.testing.assert_close(found, own_logits(model, others, keep), atol=2e-4, rtol=1e-3)
    changed = base.flip(0)[None]
    assert torch.equal(engine.losses(base, changed), engine_at(model, prefix=24)[0].losses(base, changed))


def test_there_is_no_looking_ahead_across_a_change_of_rotations():
    engine, _, ids = engine_at(tiny_model("phi3-longrope"), prefix=24)
    assert engine.look_ahead(ids[:20], 1) is None
    assert engine.look_ahead(ids[:22], 3) is None
    assert engine.look_ahead(ids[:22], 2) is not None


@pytest.mark.parametrize("suffix", [CONFIG.init, ""], ids=["with the start", "bare"])
def test_another_spelling_is_decoded_only_if_it_matches(chat, monkeypatch, suffix):
    tokenizer, decoded, matches, respelled = chat[1], [], Matcher.matches, 0
    model = tiny_model("llama", vocab_size=len(tokenizer), tie_word_embeddings=False)
    letters = tokenizer.convert_tokens_to_ids(list("thero"))
    model.lm_head.weight.data[letters] *= 20  # it writes letter by letter
    monkeypatch.setattr(Matcher, "matches", lambda *call: decoded.append(call) or matches(*call))
    for prompt in (f"Name fruit {number}." for number in range(60)):
        messages = [{"role": "user", "content": prompt + suffix}]
        ids = torch.tensor([prompt_ids(tokenizer, messages)])
        own = model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :].tolist()
        reply = tokenizer.decode(own)
        if "\ufffd" in reply or tokenizer.encode(reply, add_special_tokens=False) == own:
            continue
        assert Search(model, tokenizer, prompt, reply, CONFIG).result().matched
        assert decoded
        decoded.clear()
        assert not Search(model, tokenizer, prompt, reply + " blue teapot", CONFIG).result().matched
        assert not decoded
        if (respelled := respelled + 1) == 3:
            return
    pytest.fail("Too few replies were spelled otherwise than the tokenizer spells them.")
