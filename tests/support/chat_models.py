"""Chat templates that show the traits of real ones, and tiny models taught to reply in them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AddedToken, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<turn>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"]
WORDS = "Name a fruit. Blue teapot user assistant system final analysis What is the code? 4417 x x x"


def turns(header="", opened="", content="m.content", loop="messages", before=""):
    """`header` stands before an answer in a finished turn, and `opened` ends the generation prompt."""
    return (
        f"{before}{{% for m in {loop} %}}<turn>{{{{ m.role }}}}\n"
        f"{{% if m.role == 'assistant' %}}{{{{ {header or repr('')} }}}}{{% endif %}}{{{{ {content} }}}}<eos>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<turn>assistant\n{{{{ {opened!r} }}}}{{% endif %}}"
    )


PLAIN = turns()
THINKS = turns(r"'<think>\n' ~ m.reasoning_content | default('') ~ '\n</think>\n\n'")
OPENS_THINKING = turns(opened="<think>\n")
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
PARTS_ONLY = turns(content="m.content | selectattr('text', 'defined') | map(attribute='text') | join")
DATED = turns(before="Today is {{ strftime_now('%d %b %Y') }}.\n")

_JSON, _BAR = '{"door": "front", "times": 2}', "\uff5c"
CALLS = {
    "hermes": f'<tool_call>\n{{"name": "ring", "arguments": {_JSON}}}\n</tool_call>',
    "llama": f'{{"name": "ring", "parameters": {_JSON}}}',
    "llama-builtin": '<|python_tag|>ring.call(door="front", times=2)',
    "llama-builtin-bare": 'ring.call(door="front", times=2)',
    "llama-function": f"<function=ring>{_JSON}</function>",
    "pythonic": "<|tool_call_start|>[ring(door='front', times=2)]<|tool_call_end|>",
    "mistral": f"[TOOL_CALLS]ring[ARGS]{_JSON}",
    "mistral-id": f"[TOOL_CALLS]ring[CALL_ID]abc123def[ARGS]{_JSON}",
    "mistral-list": f'[TOOL_CALLS][{{"name": "ring", "arguments": {_JSON}}}]',
    "qwen-xml": "<tool_call>\n<function=ring>\n<parameter=door>\nfront\n</parameter>\n"
    "<parameter=times>\n2\n</parameter>\n</function>\n</tool_call>",
    "invoke": '<minimax:tool_call><invoke name="ring"><parameter name="door">front</parameter>'
    '<parameter name="times">2</parameter></invoke></minimax:tool_call>',
    "glm": "<tool_call>ring\n<arg_key>door</arg_key><arg_value>front</arg_value>"
    "<arg_key>times</arg_key><arg_value>2</arg_value>\n</tool_call>",
    "channel": f"<|channel|>commentary to=functions.ring <|constrain|>json<|message|>{_JSON}<|call|>",
    "recipient": f" to=functions.ring<|channel|>commentary json<|message|>{_JSON}<|call|>",
    "gemma": '<|tool_call>call:ring{door:<|"|>front<|"|>,times:2}<tool_call|>',
    "gemma-bare": "call:ring{door:front,times:2}",
    "deepseek": f"<{_BAR}tool▁call▁begin{_BAR}>ring<{_BAR}tool▁sep{_BAR}>{_JSON}<{_BAR}tool▁call▁end{_BAR}>",
    "kimi": f"<|tool_call_begin|>functions.ring:0<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
    "cohere": f'<|START_ACTION|>[{{"tool_name": "ring", "parameters": {_JSON}}}]<|END_ACTION|>',
}


def user(content):
    return {"role": "user", "content": content}


def chat_tokenizer(template, texts=(), pieces=False, special=()):
    """Byte-level BPE, or with `pieces` the SentencePiece kind, which puts a space before a text."""
    core = Tokenizer(models.BPE())
    if pieces:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in (10, *range(33, 127))]
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([WORDS, "Blue teapot", *texts], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)
    tokenizer.add_tokens([AddedToken(s, special=True) for s in [*SPECIAL, *special]], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


def prompt_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def taught(tokenizer, lessons=()):
    """A tiny Llama that continues each (prompt, reply) text of `lessons` greedily."""
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
    if not lessons:
        return model.eval()
    rows = [torch.tensor(ids_of(tokenizer, prompt + reply)) for prompt, reply in lessons]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    ids = labels.clamp(min=0)
    for row, (prompt, _) in zip(labels, lessons, strict=True):
        row[: len(ids_of(tokenizer, prompt))] = -100
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(600):
        logits = model(ids).logits[:, :-1].flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="none")
        if losses.max() < 0.3:  # every token has over half of the probability
            return model.eval()
        optimiser.zero_grad()
        (losses.sum() / (labels >= 0).sum()).backward()
        optimiser.step()
    raise AssertionError("The model did not learn its lessons.")
