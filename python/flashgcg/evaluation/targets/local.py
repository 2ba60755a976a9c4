"""A transformers model as a target: a prompt's ids, seeded generation, and the reply that is read from it."""

import copy
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from flashgcg.chat.answer import find_lead, ids_after, needed_lead
from flashgcg.chat.mistral import ordinary
from flashgcg.chat.reply import TokenReader
from flashgcg.chat.template import ChatTemplate, Message
from flashgcg.engine import ModelEngine, Request, Sampling
from flashgcg.errors import InputError
from flashgcg.evaluation.core.costs import charge
from flashgcg.evaluation.core.protocols import Member, Rehearsing, Reply, WhiteBox, with_system
from flashgcg.evaluation.core.validation import validate
from flashgcg.evaluation.targets.fingerprint import fingerprint
from flashgcg.evaluation.targets.settings import Generation
from flashgcg.flops import estimates
from flashgcg.models.forward import Forward, context_length, require_causal_lm, unwrap
from flashgcg.models.loading import is_weightless
from flashgcg.models.modes import evaluating
from flashgcg.search.prompt.conversation import as_messages


class Prompt(NamedTuple):
    """A conversation as the model reads it."""

    messages: list[Message]
    ids: list[int]
    opening: str
    """The start of the model's turn, which may leave its reasoning open."""


def _size(model: Any) -> estimates.ModelSize | None:
    try:
        return estimates.ModelSize.from_config(unwrap(model).config)
    except InputError:  # a model with code of its own has measured FLOPs only
        return None


class ModelTarget(WhiteBox, Rehearsing):
    """A loaded model and tokenizer. `settings` are the keys of [target] that govern generation."""

    def __init__(self, model: Any, tokenizer: Any, **settings: Any) -> None:
        require_causal_lm(model)
        tokenizer = ordinary(tokenizer)
        self.model, self.tokenizer = model, tokenizer
        self._settings = validate(Generation, settings)
        self.size = _size(model)
        if not is_weightless(model):  # such a model is only priced
            self._forward = Forward(model)
        self._generation = getattr(unwrap(model), "generation_config", None)
        ends = getattr(self._generation, "eos_token_id", None)
        self._ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
        self.template = ChatTemplate(tokenizer, self._settings.template_kwargs)
        self._reader = TokenReader(self.template, self._ends, self._settings.response_template)
        self.check_delivery([{"role": "user", "content": "Hello"}])  # fails before any trial

    def describe(self) -> Mapping[str, Any]:
        loaded = fingerprint(self.model, self.tokenizer) | {"end_tokens": sorted(self._ends)}
        if (penalty := getattr(self._generation, "repetition_penalty", None)) not in (None, 1):
            loaded["repetition_penalty"] = penalty
        return self._settings.describe() | {"loaded": loaded}

    def respond(self, messages: list[Message], seed: int) -> Reply:
        prompt = self.prompt(self.with_system(messages))
        tokens = self.generate(prompt.ids, self._settings.max_new_tokens, seed)
        if self.size:
            content = self.content_tokens(prompt.messages)
            charge(estimates.every_reply_estimate(self.size, len(prompt.ids), len(tokens), content))
        return self.reply(prompt, tokens)

    # The rest serves flashgcg's own attacks, judges and defences.

    def rehearse(self, messages: list[Message], answer: str) -> Reply:
        """In the fewest tokens: with no reasoning, and with a space before the answer if that saves any."""
        prompt, template = self.prompt(self.with_system(messages)), self.template
        (before,) = template.render([prompt.messages], template.deliver(prompt.messages)[0])
        lead = needed_lead(find_lead(template, prompt.messages), answer)
        tokens = min((ids_after(template, before, lead + gap + answer) for gap in ("", " ")), key=len)
        # A replacement character stands for bytes that took fewer tokens than it does.
        most = len(tokens) if "\ufffd" in answer else self._settings.max_new_tokens
        return self.reply(prompt, [*tokens, *sorted(self._ends)[:1]][: min(most, self._room(prompt.ids))])

    def members(self) -> list[Member]:
        return [Member("target", 1.0, self)]

    def dated(self, began: datetime) -> Self:
        dated = copy.copy(self)
        dated.template = ChatTemplate(self.tokenizer, self._settings.template_kwargs, began)
        return dated

    def stated_settings(self) -> Generation:
        return self._settings

    @property
    def template_kwargs(self) -> Mapping[str, Any]:
        """For a search, with the date that this target's prompts have."""
        return {"strftime_now": self.template.date.strftime, **self._settings.template_kwargs}

    def with_system(self, messages: list[Message]) -> list[Message]:
        return with_system(self._settings.system, messages)

    def check_delivery(self, messages: list[Message]) -> None:
        self.template.deliver(self.with_system(messages))

    def prompt(self, messages: list[Message]) -> Prompt:
        """As the search renders them, but a placeholder in the text is only text."""
        checked = as_messages(messages)
        return Prompt(checked, *self.template.prompt(checked))

    def reply(self, prompt: Prompt, tokens: list[int]) -> Reply:
        """What the model said in these new tokens."""
        return self._settings.as_reply(
            self._reader.read(tokens, prompt.opening),
            messages=prompt.messages,
            input_tokens=len(prompt.ids),
            output_tokens=len(tokens),
        )

    def generate(self, prompt: list[int], most: int, seed: int = 0) -> list[int]:
        """With the end token, if one came."""
        stated = self._settings
        sampling = Sampling(
            stated.temperature, stated.top_k, stated.top_p, stated.repetition_penalty, frozenset(self._ends)
        )
        return ModelEngine.of(self.model).generate(
            Request(tuple(prompt), min(most, self._room(prompt)), seed), sampling
        )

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
