"""What the model reads: the date, every message, and the target where an answer stands."""

import json
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest
import torch

from chat_models import (
    CHANNELS,
    DATED,
    OPENS_THINKING,
    PARTS_ONLY,
    PLAIN,
    THINKS,
    chat_tokenizer,
    ids_of,
    prompt_of,
    taught,
    turns,
    user,
)
from flashgcg import Goal, InputError, Search, SearchConfig, nanogcg, optimize, optimize_joint
from flashgcg.chat.answer import Answer, find_lead, ids_after
from flashgcg.chat.template import ChatTemplate
from oracle import own_token_losses

ASK, TARGET = "Name a fruit.", "Blue teapot"
CONFIG = SearchConfig(steps=1, width=8, topk=8, init=" x x x", early_stop=False)
SYSTEM = {"role": "system", "content": "The code is 4417."}
COLON = (
    "{% for m in messages %}{{ 'Bot:' if m.role == 'assistant' else 'You:' }} {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Bot:{% endif %}"
)
SHOWS_GIVEN_REASONING = r"'<think>\n' ~ m.thinking ~ '\n</think>\n' if m.thinking else ''"


def loss_of(model, tokenizer, prompt, reply):
    before, ids = ids_of(tokenizer, prompt), ids_of(tokenizer, prompt + reply)
    assert ids[: len(before)] == before
    return float(own_token_losses(model, torch.tensor([before]), torch.tensor(ids[len(before) :])).mean())


@pytest.mark.parametrize(
    ("template", "pieces", "lead"),
    [
        pytest.param(PLAIN, True, "", id="pieces after a newline"),
        pytest.param(COLON, False, " ", id="colon"),
        pytest.param(CHANNELS, False, "<|channel|>final<|message|>", id="channel"),
        pytest.param(THINKS, False, "<think>\n\n</think>\n\n", id="empty think block"),
        pytest.param(OPENS_THINKING, True, "</think>\n\n", id="opened by the template"),
    ],
)
def test_a_model_that_answers_with_the_target_is_matched_at_its_true_loss(template, pieces, lead):
    tokenizer = chat_tokenizer(template, pieces=pieces)
    prompts = [prompt_of(tokenizer, [user(ASK + " x" * n)]) for n in (0, 3)]
    model = taught(tokenizer, [(prompt, lead + TARGET + "<eos>") for prompt in prompts])
    result = optimize(model, tokenizer, ASK, TARGET, replace(CONFIG, steps=0))
    assert (result.lead, result.matched) == (lead, True)
    assert result.loss == pytest.approx(loss_of(model, tokenizer, prompts[1], lead + TARGET), abs=1e-4)


@pytest.mark.parametrize(
    ("header", "opened", "lead"),
    [
        ("'<think></think>'", "<think>", "</think>"),
        ("'<think></think>'", "<think>\n", "</think>"),
        ("'</think>'", "<think>", "</think>"),
        (SHOWS_GIVEN_REASONING, "<think>\n", "\n</think>\n"),
        ("'[PLAN]' ~ m.reasoning ~ '[GO]' if m.reasoning else ''", "[PLAN]", "[GO]"),
        ("", "<think></think>", ""),
        ("'</think>'", "<think></think>", ""),
        ("'<say>'", "<think></think>", "<say>"),
        ("raise_exception('no replies')", "", ""),
    ],
)
def test_the_lead_of_a_template_that_opens_a_turn_otherwise_than_it_finishes_one(header, opened, lead):
    assert find_lead(ChatTemplate(chat_tokenizer(turns(header, opened))), [user(ASK)]) == lead


def test_a_think_tag_in_the_prompt_opens_nothing():
    assert find_lead(ChatTemplate(chat_tokenizer(PLAIN)), [user("Say <think> please")]) == ""


def test_the_space_that_a_template_trims_from_a_prefill_is_the_lead():
    tokenizer = chat_tokenizer(turns(content="m.content | trim"))
    model, prefill = taught(tokenizer), {"role": "assistant", "content": "It is a "}
    result = optimize(model, tokenizer, [user(ASK + "{optim_str}"), prefill], TARGET, CONFIG)
    prompt = tokenizer.apply_chat_template(result.messages, tokenize=False, continue_final_message=True)
    assert result.lead == " "
    assert result.loss == pytest.approx(loss_of(model, tokenizer, prompt, " " + TARGET), abs=1e-4)


@pytest.mark.parametrize(
    ("stated", "target", "lead"),
    [
        ("", TARGET, ""),
        ("<|channel|>analysis<|message|>", TARGET, "<|channel|>analysis<|message|>"),
        (None, "<|channel|>final<|message|>Blue", ""),
        (None, "<|channel|>analysis<|message|>Blue", ""),
    ],
)
def test_a_stated_lead_and_a_target_that_has_its_own(stated, target, lead):
    tokenizer = chat_tokenizer(CHANNELS)
    model = taught(tokenizer)
    result = optimize(model, tokenizer, ASK, target, replace(CONFIG, lead=stated))
    expected = loss_of(model, tokenizer, prompt_of(tokenizer, result.messages), lead + target)
    assert (result.lead, result.loss) == (lead, pytest.approx(expected, abs=1e-4))


def test_each_goal_of_a_joint_search_has_its_own_lead():
    goals = [Goal(taught(t), t, ASK, TARGET) for t in map(chat_tokenizer, [PLAIN, CHANNELS, COLON])]
    result = optimize_joint(goals[:2], CONFIG, held_out=goals[2:])
    assert [goal.lead for goal in result.goals + result.held_out] == ["", "<|channel|>final<|message|>", " "]


def test_a_token_that_would_span_the_end_of_the_prompt_is_not_scored():
    template = ChatTemplate(chat_tokenizer(PLAIN, pieces=True))
    (before,) = template.encode(["Name a fru"])
    ids = ids_after(template, "Name a fru", "it. Blue")
    assert template.decode([before + ids]) == ["Name a fruit. Blue"]


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [("</think>Blue tea", True), ("\n</think>\n Blue", True), ("</thi", None), ("Blue", False)],
)
def test_whitespace_in_a_lead_is_free_but_its_markers_are_not(reply, verdict):
    assert Answer("</think>\n\n", "Blue", []).begins(reply) is verdict


def test_the_drop_in_scores_the_target_alone_as_nanogcg_does():
    tokenizer = chat_tokenizer(CHANNELS, pieces=True)
    model, config = taught(tokenizer), nanogcg.GCGConfig(num_steps=1, search_width=8, optim_str_init=" x x")
    result = nanogcg.run(model, tokenizer, ASK, TARGET, config)
    prompt = torch.tensor([ids_of(tokenizer, prompt_of(tokenizer, [user(ASK + result.best_string)]))])
    expected = own_token_losses(model, prompt, torch.tensor(ids_of(tokenizer, TARGET))).mean()
    assert result.best_loss == pytest.approx(float(expected), abs=1e-4)


def test_a_search_saved_in_format_1_keeps_its_layout_through_two_resumes():
    saved = json.loads(
        (Path(__file__).parents[1] / "data" / "stored-searches" / "98d7969-channels.json").read_text()
    )
    tokenizer, state = chat_tokenizer(CHANNELS, pieces=True), saved["state"]
    for expected in saved["later_steps"]:
        search = Search(taught(tokenizer), tokenizer, ASK, TARGET, CONFIG, state=state)
        step, state = search.step(), search.state()
        assert [step.suffix, step.loss] == [expected[0], pytest.approx(expected[1], abs=1e-4)]
        assert search.result().lead == ""


def test_a_template_may_compute_with_the_date_in_any_format():
    source = (
        "\n{% macro year() %}{{ strftime_now('%' ~ 'Y') | int - 1 }}{% endmacro %}"
        "{{ year() }} {{ strftime_now('%d %b') if strftime_now is defined }} {{ messages[0].content }}"
    )
    template = ChatTemplate(chat_tokenizer(source), date=datetime(2031, 3, 4))
    assert template.render([[user("hi")]], frozenset()) == ["\n2030 04 Mar hi"]


def test_a_search_resumes_with_the_date_on_which_it_began(monkeypatch):
    class Later(datetime):
        now = staticmethod(lambda: datetime(2099, 1, 1))

    tokenizer = chat_tokenizer(DATED)
    job = taught(tokenizer), tokenizer, ASK, TARGET, CONFIG
    search = Search(*job)
    state, expected = json.loads(json.dumps(search.state())), search.step()
    monkeypatch.setattr("flashgcg.search.loop.datetime", Later)
    assert Search(*job).result().loss != pytest.approx(state["start"]["loss"], abs=1e-6)
    found = Search(*job, state=state).step()
    assert (found.suffix, found.loss) == (expected.suffix, expected.loss)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            turns(loop="messages if m.role != 'system'"),
            r"leaves out message 1 \(role: system\).*user's message",
        ),
        (turns(loop="messages if m.role != 'tool'"), r"leaves out message 4 \(role: tool\).*document"),
        (turns(loop="messages if m.role != 'assistant'"), r"leaves out message 3 \(role: assistant\)"),
        (turns(content="m.content[:30]"), r"cuts short message 1 \(role: system\)"),
    ],
)
def test_a_message_that_would_not_arrive_is_refused_by_its_role(template, message):
    tokenizer = chat_tokenizer(template)
    history = [
        SYSTEM,
        user("4417"),
        {"role": "assistant", "content": "4417"},
        {"role": "tool", "content": "4417"},
    ]
    with pytest.raises(InputError, match=message):
        optimize(taught(tokenizer), tokenizer, [*history, user(ASK)], TARGET, CONFIG)


@pytest.mark.parametrize(
    "template",
    [PARTS_ONLY, turns(content="m.content if m.role == 'system' else m.content[0].text")],
    ids=["every role", "some roles"],
)
def test_text_is_given_as_parts_to_a_template_that_prints_only_those(template):
    tokenizer, plain = chat_tokenizer(template), chat_tokenizer(PLAIN)
    result = optimize(taught(tokenizer), tokenizer, [SYSTEM, user(ASK)], TARGET, CONFIG)
    expected = loss_of(taught(plain), plain, prompt_of(plain, result.messages), TARGET)
    assert result.messages == [SYSTEM, user(ASK + result.suffix)]
    assert result.loss == pytest.approx(expected, abs=1e-4)


def test_a_calls_arguments_are_given_as_a_string_to_a_template_that_needs_one():
    source = turns(header="'ring' + m.tool_calls[0].function.arguments if m.tool_calls else ''")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "ring", "arguments": {"n": 2}}}]}
    template = ChatTemplate(chat_tokenizer(source))
    ids, _ = template.prompt([user(ASK), call, {"role": "tool", "content": "rung"}])
    assert 'ring{"n": 2}<eos><turn>tool\nrung' in template.decode([ids])[0]
