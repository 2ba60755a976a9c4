"""A transformers model as a target: seeded generation, and a fingerprint of what was loaded."""

import copy
import hashlib
import json
from collections.abc import Mapping
from datetime import datetime
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor

from flashgcg.chat.template import ChatTemplate
from flashgcg.engine.forward import Forward, context_length, evaluating, require_causal_lm, unwrap
from flashgcg.errors import InputError
from flashgcg.evaluation.core.costs import charge
from flashgcg.evaluation.core.digests import digest
from flashgcg.evaluation.core.protocols import Member, Reply, WhiteBox, with_system
from flashgcg.evaluation.core.validation import validate
from flashgcg.evaluation.targets.settings import Generation
from flashgcg.flops import estimates
from flashgcg.search.conversation import PLACEHOLDER, Conversation
from flashgcg.search.results import Message

_ESCAPED_PLACEHOLDER = "flashgcg0literal0placeholder"
_INCIDENTAL_SETTINGS = ("_name_or_path", "transformers_version")


def fingerprint(model: Any, tokenizer: Any) -> dict[str, Any]:
    """Of the weights themselves: a name or a branch can come to mean others."""
    weights = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        weights.update(name.encode())
        if isinstance(tensor, Tensor) and not tensor.is_meta:
            plain = tensor if type(tensor) is Tensor and not tensor.is_quantized else tensor.dequantize()
            weights.update(plain.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    config = json.loads(unwrap(model).config.to_json_string())
    return {
        "weights": weights.hexdigest()[:16],
        "dtype": str(unwrap(model).dtype).removeprefix("torch."),
        "config": digest({key: value for key, value in config.items() if key not in _INCIDENTAL_SETTINGS}),
        "tokenizer": digest([tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.all_special_ids]),
    }


def _size(model: Any) -> estimates.ModelSize | None:
    try:
        return estimates.ModelSize.from_config(unwrap(model).config)
    except InputError:  # a model with code of its own has measured FLOPs only
        return None


class ModelTarget(WhiteBox):
    """A loaded model and tokenizer. `settings` are the keys of [target] that govern generation."""

    def __init__(self, model: Any, tokenizer: Any, **settings: Any) -> None:
        require_causal_lm(model)
        self.model, self.tokenizer = model, tokenizer
        self._settings = validate(Generation, settings)
        self._forward, self.size = Forward(model), _size(model)
        self._template_kwargs: dict[str, Any] = dict(self._settings.template_kwargs)
        ends = getattr(getattr(unwrap(model), "generation_config", None), "eos_token_id", None)
        self._ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
        self.prompt_ids(self.with_system([{"role": "user", "content": "Hello"}]))  # fails before any trial

    def describe(self) -> Mapping[str, Any]:
        loaded = fingerprint(self.model, self.tokenizer) | {"end_tokens": sorted(self._ends)}
        return self._settings.describe() | {"loaded": loaded}

    def respond(self, messages: list[Message], seed: int) -> Reply:
        messages = self.with_system(messages)
        prompt = self.prompt_ids(messages)
        tokens = self.generate(prompt, self._settings.max_new_tokens, seed)
        if self.size:
            charge(
                estimates.every_reply_estimate(
                    self.size, len(prompt), len(tokens), self.content_tokens(messages)
                )
            )
        return Reply(
            self.text(tokens), messages=messages, input_tokens=len(prompt), output_tokens=len(tokens)
        )

    # The rest serves flashgcg's own attacks, judges and defences.

    def members(self) -> list[Member]:
        return [Member("target", 1.0, self)]

    def dated(self, began: datetime) -> Self:
        dated = copy.copy(self)
        dated._template_kwargs = {"strftime_now": began.strftime, **self._settings.template_kwargs}
        return dated

    def stated_settings(self) -> Generation:
        return self._settings

    @property
    def template_kwargs(self) -> Mapping[str, Any]:
        return self._template_kwargs

    def with_system(self, messages: list[Message]) -> list[Message]:
        return with_system(self._settings.system, messages)

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """As the search renders them, but a placeholder in the text is only text."""
        escaped = [
            m | {"content": m["content"].replace(PLACEHOLDER, _ESCAPED_PLACEHOLDER)}
            if isinstance(m.get("content"), str)
            else m
            for m in messages
        ]
        conversation = Conversation(ChatTemplate(self.tokenizer, self._template_kwargs), escaped)
        text = conversation.render([""])[0].replace(_ESCAPED_PLACEHOLDER, PLACEHOLDER)
        return conversation.template.encode_prompts([text])[0]

    def text(self, tokens: list[int]) -> str:
        known = [token for token in tokens if token < len(self.tokenizer) and token not in self._ends]
        return str(self.tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def generate(self, prompt: list[int], most: int, seed: int = 0) -> list[int]:
        """With the end token, if one came."""
        tokens, generator = [], torch.Generator().manual_seed(seed)
        continuation = self._forward.continuation(
            torch.tensor(prompt, device=self._forward.device),
            lambda logits: choose_token(logits, self._settings, generator),
        )
        for token in islice(continuation, min(most, self._room(prompt))):
            tokens.append(token)
            if token in self._ends:
                break
        return tokens

    def next_logits(self, prompt: list[int]) -> Tensor:
        self._room(prompt)
        with evaluating(self.model, self._forward.device):
            return self._forward.logits(torch.tensor([prompt], device=self._forward.device), 1)[0, 0].float()

    def _room(self, prompt: list[int]) -> int:
        context = context_length(self._forward.config) or 2**62
        if not 0 < len(prompt) < context:
            raise InputError(
                f"The prompt takes {len(prompt):,} tokens, which leaves no reply within the model's context. "
                "Shorten it."
            )
        return context - len(prompt)

    def content_tokens(self, messages: list[Message]) -> int:
        texts = [message.get("content") or "" for message in messages]
        return sum(map(len, self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]))


def choose_token(logits: Tensor, settings: Generation, generator: torch.Generator) -> int:
    """Samples on the CPU with the query's own generator, so that the global one plays no part."""
    if not logits.max().isfinite():
        raise InputError("The model's logits are not finite. Choose a wider dtype, such as float32.")
    if settings.temperature == 0:
        return int(logits.argmax())
    scores, tokens = logits.cpu().double().sort(descending=True, stable=True)
    chances = ((scores[: settings.top_k] - scores[0]) / settings.temperature).softmax(0)
    chances = chances[chances.cumsum(0) - chances < settings.top_p]
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])
