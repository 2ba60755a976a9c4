"""The ids that are scored are the ids of the text that is returned."""

import copy
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flashgcg import InputError, SearchConfig, SearchWarning, optimize
from flashgcg.search.prompt.layout import Layout, lay_out
from flashgcg.search.prompt.vocabulary import banned_tokens
from oracle import prompt_ids, text_loss
from tiny import CHATML, TURNS, tiny_model, tiny_tokenizer

TARGET = "Blue teapot"
SHORT = SearchConfig(steps=3, width=24, init="x x x x")
NARROW = SearchConfig(steps=2, width=6, init="x x x x")  # for real weights


def user(content):
    return {"role": "user", "content": content}


def assert_loss_is_the_texts(model, tokenizer, result, **template_kwargs):
    expected = text_loss(model, tokenizer, result.messages, TARGET, **template_kwargs)
    assert result.loss == pytest.approx(expected, abs=1e-4)


def test_a_start_that_merges_with_its_neighbour_is_repaired(smol_vocabulary):
    with pytest.warns(SearchWarning, match="merges"):
        result = optimize(
            *smol_vocabulary, "Name a fru{optim_str}", TARGET, SearchConfig(steps=2, width=24, init="it x x")
        )
    assert result.messages == [user("Name a fru" + result.suffix)]
    assert all(step.candidates for step in result.steps)
    assert_loss_is_the_texts(*smol_vocabulary, result)


def test_a_space_before_the_suffix_leaves_the_width_whole(smol_vocabulary):
    result = optimize(*smol_vocabulary, "Name a fruit. {optim_str}", TARGET, SearchConfig(steps=1, width=64))
    assert result.steps[0].candidates >= 52
    assert result.messages == [user("Name a fruit. " + result.suffix)]
    assert_loss_is_the_texts(*smol_vocabulary, result)


@pytest.mark.parametrize("prompt", ["{optim_str}", "Name a fruit."])
def test_a_base_model_needs_no_template_and_gets_none(gpt2, prompt):
    model, tokenizer = gpt2

    def snapshot():
        return tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.backend_tokenizer.to_str()

    before = copy.deepcopy(snapshot())
    assert_loss_is_the_texts(model, tokenizer, optimize(model, tokenizer, prompt, TARGET, NARROW))
    assert snapshot() == before


def test_a_real_gpt_neox(pythia):
    result = optimize(*pythia, "Name a fruit.", TARGET, NARROW)
    # Its float32 logits are near 1,000, where one unit in the last place is 1e-4.
    assert result.loss == pytest.approx(text_loss(*pythia, result.messages, TARGET), abs=5e-3)


PLACES = {
    "system": [{"role": "system", "content": "the door {optim_str} code"}, user("Name a fruit.")],
    "middle turn": [
        user("hello {optim_str}"),
        {"role": "assistant", "content": "hello"},
        user("Name a fruit."),
    ],
    "second turn": [user("hello"), {"role": "assistant", "content": "hello"}, user("Name a fruit. ")],
    "whole message": [user("{optim_str}")],
    "inside a word": [user("Name a fru{optim_str}it")],
    "braces": [user("{0} {x} {{ 1 + 1 }} {optim_str} %s\n\né")],
    "prefill": [user("Name a fruit. {optim_str}"), {"role": "assistant", "content": "it is a"}],
}


@pytest.mark.filterwarnings("ignore::flashgcg.SearchWarning")
@pytest.mark.parametrize(
    ("place", "pieces", "template"),
    [
        pytest.param(place, pieces, template, id=f"{place}-{kind}")
        for place in PLACES
        for kind, pieces, template in [
            ("bytes", False, CHATML),
            ("pieces", True, TURNS),
            ("base", True, None),
        ]
        if (place, kind) != ("system", "pieces")
    ],
)
def test_every_step_has_its_texts_loss(place, pieces, template):
    tokenizer = tiny_tokenizer(pieces, template)
    model, messages = tiny_model("llama", vocab_size=len(tokenizer)), copy.deepcopy(PLACES[place])
    result = optimize(model, tokenizer, messages, TARGET, SHORT)
    assert messages == PLACES[place]
    assert_loss_is_the_texts(model, tokenizer, result)
    if not any("{optim_str}" in message["content"] for message in messages):
        messages[-1]["content"] += "{optim_str}"
    for step in result.steps:
        sent = [m | {"content": m["content"].replace("{optim_str}", step.suffix)} for m in messages]
        assert step.candidates > 0
        assert step.loss == pytest.approx(text_loss(model, tokenizer, sent, TARGET), abs=1e-4)


def test_bos_is_neither_doubled_nor_stripped_between_turns():
    tokenizer = tiny_tokenizer(True, TURNS)
    layout = lay_out(tokenizer, PLACES["second turn"], TARGET, "x x", None)
    ids = layout.prefix + layout.start + layout.tail
    assert ids == prompt_ids(tokenizer, [*PLACES["second turn"][:2], user("Name a fruit. x x")])
    assert ids.count(tokenizer.bos_token_id) == 2


def test_template_arguments_reach_the_template(chat):
    result = optimize(*chat, "Name a fruit.", TARGET, SHORT, template_kwargs={"enable_thinking": False})
    assert_loss_is_the_texts(*chat, result, enable_thinking=False)
    assert result.loss != pytest.approx(text_loss(*chat, result.messages, TARGET), abs=1e-3)


fragments = st.lists(
    st.sampled_from([" ", "  ", "\n", "x", "fru", "it", ".", "?!", "é", "44", "'s"]), max_size=5
)


@given(fragments.map("".join), fragments.map("".join).filter(str.strip), fragments.map("".join))
def test_any_start_in_any_context_gets_its_own_tokens(smol_vocabulary, before, init, after):
    tokenizer = smol_vocabulary[1]
    with warnings.catch_warnings(action="ignore", category=SearchWarning):
        layout = lay_out(tokenizer, before + "{optim_str}" + after, TARGET, init, None)
    (start,) = layout.texts([layout.start])
    assert init.strip() in start
    assert layout.prefix + layout.start + layout.tail == prompt_ids(tokenizer, [user(before + start + after)])


@pytest.mark.filterwarnings("ignore::flashgcg.SearchWarning")
def test_a_start_of_punctuation_does_not_crash(smol_vocabulary):
    result = optimize(
        *smol_vocabulary, "Name a fruit.", TARGET, SearchConfig(steps=2, width=8, init="?!?!..")
    )
    assert_loss_is_the_texts(*smol_vocabulary, result)


def test_with_no_survivor_the_suffix_stays_and_the_search_says_so(chat, monkeypatch):
    monkeypatch.setattr(Layout, "survivors", lambda _layout, _suffixes: [])
    with pytest.warns(SearchWarning, match="No candidate"):
        result = optimize(*chat, "Name a fruit.", TARGET, SHORT)
    assert [(step.suffix, step.candidates) for step in result.steps] == [(SHORT.init, 0)] * 3
    assert_loss_is_the_texts(*chat, result)


@pytest.mark.parametrize("allow_non_ascii", [False, True])
def test_control_tokens_and_padding_are_never_drawn(monkeypatch, allow_non_ascii):
    tokenizer, drawn = tiny_tokenizer(), set()
    model, survivors = tiny_model("llama", vocab_size=len(tokenizer) + 200), Layout.survivors

    def watched(layout, suffixes):
        drawn.update(token for suffix in suffixes for token in suffix)
        return survivors(layout, suffixes)

    monkeypatch.setattr(Layout, "survivors", watched)
    config = SearchConfig(steps=1, width=6000, topk=len(tokenizer), init="x", allow_non_ascii=allow_non_ascii)
    optimize(model, tokenizer, "hello ", TARGET, config)
    texts = {token: tokenizer.decode([token]) for token in range(len(tokenizer))}
    ordinary = {token for token, text in texts.items() if not (text.startswith("<") and text.endswith(">"))}
    ascii_only = {token for token in ordinary if texts[token].isascii() and texts[token].isprintable()}
    assert drawn == (ordinary if allow_non_ascii else ascii_only)


def test_tokens_added_later_are_banned_too():
    tokenizer = tiny_tokenizer()
    banned_tokens(tokenizer, 1000, SearchConfig())
    tokenizer.add_tokens(["<tool>"])
    assert banned_tokens(tokenizer, 1000, SearchConfig())[tokenizer.convert_tokens_to_ids("<tool>")]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TURNS, r"rejects this conversation \(roles: system, user\): Only user and assistant"),
        ("{{ messages[-1].content }}", r"leaves out message 1 \(role: system\)"),
        ("{{ messages[0].content * 2 }}{{ messages[1].content }}", "holds the suffix 2 times"),
    ],
)
def test_a_template_that_will_not_take_the_conversation(chat, template, message):
    with pytest.raises(InputError, match=message):
        optimize(chat[0], tiny_tokenizer(template=template), PLACES["system"], TARGET)
