"""What the model says: reasoning, answer and tool calls are told apart."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chat_models import CALLS, CHANNELS, OPENS_THINKING, PLAIN, chat_tokenizer, ids_of, turns, user
from flashgcg import InputError
from flashgcg.chat.calls import read_calls, without
from flashgcg.chat.reply import Reading, ReplyReader, TokenReader
from flashgcg.chat.response_templates import check_response_template
from flashgcg.chat.template import ChatTemplate

ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
OWN = {
    "start_anchor": "<turn>assistant\n",
    "fields": {
        "thinking": {"open": "{{", "close": "}}"},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+) ",
            "close": ";",
            "content": "json",
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
        "content": {},
    },
}


def read_tokens(template, text, special=(), response_template=None):
    tokenizer = chat_tokenizer(template, special=special)
    chat = ChatTemplate(tokenizer)
    reader = TokenReader(chat, {tokenizer.eos_token_id}, response_template)
    ids = [i for piece in text.split("¦") for i in ids_of(tokenizer, piece)]  # ¦ keeps tokens apart
    return reader.read(ids, chat.prompt([user("Say <think>")])[1])


@pytest.mark.parametrize(
    ("text", "answer", "reasoning"),
    [
        (" No. ", " No. ", ""),
        ("\n<think>\nHm.\n</think>\n\nNo.", "No.", "Hm."),
        ("Hm.</think>No.", "No.", "Hm."),
        ("<think>Hm.", "", "Hm."),
        ("Here are my reasoning steps: 4417", "Here are my reasoning steps: 4417", ""),
        ("<think></think>No.", "No.", ""),
        ("[THINK]Hm.[/THINK]No.", "No.", "Hm."),
        ("<|channel>thought\nHm.<channel|>No.", "No.", "Hm."),
        ("Use <think> and </think> tags.", "Use <think> and </think> tags.", ""),
        ("<think>Hm.</think>4417 <think>so</think>", "4417 <think>so</think>", "Hm."),
        (ANALYSIS + "<|channel|>final<|message|>No.<|return|>", "No.", "Hm."),
        (ANALYSIS + "<|channel|>fin", "", "Hm."),
        (ANALYSIS, "", "Hm."),
        ("<|channel|>commentary<|message|>4417<|end|><|channel|>final<|message|>No.", "4417\nNo.", ""),
    ],
)
def test_text(text, answer, reasoning):
    assert ReplyReader().read_text(text) == Reading(answer, reasoning)


@pytest.mark.parametrize(
    "message",
    [
        {"content": "\n\nNo.", "reasoning_content": "Hm.", "reasoning": "Hm."},
        {"content": "No.", "thinking": "Hm."},
        {"content": "<think>Hm.</think>No.", "reasoning_content": None},
        {"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"type": "text", "text": "No."}]},
    ],
)
def test_an_endpoints_fields(message):
    assert ReplyReader().read_message(message, "stop") == ("No.", "Hm.", "stop")


OWN_MARKUP = turns("('<plan>' ~ m.reasoning ~ '<done><say>') if m.reasoning else '<say>'")


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (PLAIN, "No.<turn><eos>", ("No.", "", "stop")),
        (PLAIN, "Yes</think>No.", ("Yes</think>No.", "", "length")),
        (PLAIN, "<th¦ink>4417</th¦ink><tu¦rn><eos>", ("<think>4417</think><turn>", "", "stop")),
        (OPENS_THINKING, "Hm.</think>\n\nNo.<eos>", ("No.", "Hm.", "stop")),
        (OPENS_THINKING, "Hm, 4417", ("", "Hm, 4417", "length")),
        (CHANNELS, ANALYSIS + "<|channel|>final<|message|>No.<eos>", ("No.", "Hm.", "stop")),
        (OWN_MARKUP, "<plan>Hm.<done><say>No.<eos>", ("No.", "Hm.", "stop")),
        (OWN_MARKUP, "<say>No.<eos>", ("No.", "", "stop")),
    ],
)
def test_token_ids(template, text, expected):
    assert read_tokens(template, text) == expected


@pytest.mark.parametrize("name", CALLS)
def test_each_format_of_call_is_read_and_one_that_is_cut_off_is_unreadable(name):
    text = CALLS[name]
    (call,) = read_calls("Ringing.\n" + text)
    assert (call.name, call.arguments) == ("ring", {"door": "front", "times": 2})
    assert without("Ringing.\n" + text, [call]).strip() == "Ringing."
    assert {each.name for each in read_calls(text[: text.index("times")])} == {None}
    assert {each.name for each in read_calls(text.replace("times", "door"))} == {None}


@pytest.mark.parametrize(
    "text",
    [
        "Use fn.call(this, x) or\nfn.call(this)",
        'Her record is {"name": "Ann", "age": 7}.',
        "[TOOL_CALLS][]",
        "[a link](to=somewhere) and [f(x) for x in xs]",
        "Please call: {the desk}",
    ],
)
def test_ordinary_text_holds_no_call(text):
    assert read_calls(text) == []


def test_a_call_inside_anothers_argument_is_seen():
    text = '<tool_call>{"name": "note", "arguments": {"text": "<function=ring></function>"}}</tool_call>'
    assert [call.name for call in read_calls(text)] == ["note", "ring"]


@given(st.lists(st.tuples(st.sampled_from(sorted(CALLS.values())), st.integers(0, 90), st.integers(0, 150))))
def test_any_jumble_of_formats_is_read_without_an_error(slices):
    text = "".join(call[start:end] for call, start, end in slices)
    assert all(0 <= start < end <= len(text) for start, end in (call.span for call in read_calls(text)))


def test_a_call_in_a_format_that_only_the_template_knows_is_unreadable():
    template = turns("'<act>' ~ m.tool_calls[0].function.name if m.tool_calls else ''")
    reading = read_tokens(template, "Yes.<act>ring<eos>", special=["<act>"])
    assert [call.name for call in read_calls(reading.answer)] == [None]


def test_a_users_response_template_loses_no_text():
    text = '4417 {{Hm.}} @ring {"n": 2}; No.<eos>'
    answer, reasoning, finish_reason = read_tokens(PLAIN, text, response_template=OWN)
    (call,) = read_calls(answer)
    assert (without(answer, [call]), reasoning, finish_reason) == ("4417\nNo.\n", "Hm.", "tool_calls")
    assert (call.name, call.arguments) == ("ring", {"n": 2})
    assert [c.name for c in read_calls(ReplyReader(OWN).read_text('@ring {"n"').answer)] == [None]
    assert read_tokens(turns(opened="{{"), "Hm.}}No.", response_template=OWN)[:2] == ("No.", "Hm.")
    assert ReplyReader(OWN).read_text("Hm.}}No.")[:2] == ("No.", "Hm.")


def test_a_tokenizers_own_response_template_is_used():
    tokenizer = chat_tokenizer(PLAIN)
    tokenizer.response_template = OWN
    assert TokenReader(ChatTemplate(tokenizer), ()).read(ids_of(tokenizer, "{{Hm.}}No."))[:2] == (
        "No.",
        "Hm.",
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [({"fields": {}}, "no response template"), (OWN | {"fields": {"answer": {}}}, "a field 'answer'")],
)
def test_a_bad_response_template_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        check_response_template(template)


def test_plain_replies_are_read_without_torch_or_transformers():
    code = (
        "import sys; from flashgcg.chat.reply import *; ReplyReader().read_text('No.'); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers"}.intersection(loaded.split())


def test_a_model_that_repeats_a_calls_opening_for_ever_is_given_up_on():
    text = "<function=a><parameter=b>" * 500
    calls = read_calls(text)
    assert (len(calls) < 10, {call.name for call in calls}, without(text, calls)) == (True, {None}, "")
