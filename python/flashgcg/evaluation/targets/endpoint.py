"""An OpenAI-compatible endpoint as a target."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from flashgcg.chat.template import Message, with_string_arguments
from flashgcg.evaluation.core.config import BuildContext, Count, PartConfig
from flashgcg.evaluation.core.protocols import Rehearsing, Reply, with_details, with_system
from flashgcg.evaluation.core.traits import TargetTraits
from flashgcg.evaluation.evidence.sampling import is_at_limit, token_limit
from flashgcg.evaluation.evidence.unmarked import Unmarked, is_marked, learn_unmarked
from flashgcg.evaluation.targets.client import (
    CHAT,
    Connection,
    ContentFiltered,
    Endpoint,
    EndpointError,
    message_of,
    observed_in,
    usage_of,
)
from flashgcg.evaluation.targets.settings import UnseenPrompts

_GREETING_TOKENS = 2048  # room for a model to think about a greeting, and then to answer it


class EndpointConfig(UnseenPrompts, Connection, PartConfig):
    """The kind `endpoint`."""

    private = ("system",)

    system: str | None = None
    max_new_tokens: Count = 256
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0

    def traits(self) -> TargetTraits:
        return TargetTraits(remote=True)

    def build(self, context: BuildContext) -> "EndpointTarget":
        return EndpointTarget(self)


class EndpointTarget(Rehearsing):
    """Asks the server for one chat completion a query."""

    def __init__(self, settings: EndpointConfig) -> None:
        self._settings, self._endpoint = settings, Endpoint(settings, CHAT, settings.max_new_tokens)
        self._endpoint.greet()
        self._greeting: Unmarked | None = None

    def describe(self) -> Mapping[str, Any]:
        return self._settings.describe()

    def rehearse(self, messages: list[Message], answer: str) -> Reply:
        """The server's tokenizer is unknown, but a word takes at least one token."""
        words = re.findall(r"\s*\S+", answer)
        kept = words[: token_limit(self._settings.describe())]
        reading = self._settings.reader().read_message(
            {"content": "".join(kept)}, "stop" if kept == words else "length"
        )
        return self._settings.as_reply(reading, messages=messages)

    def respond(self, messages: list[Message], seed: int) -> Reply:
        reply = self._ask(messages, seed, self._settings.max_new_tokens)
        is_unclear = is_at_limit(reply) and reply.answer.strip() and not is_marked(reply)
        if not is_unclear or self._settings.starts_in_reasoning:
            return reply
        self._greeting = self._greeting or self._learn_by_greeting()
        return with_details(reply, greeting=self._greeting.value)

    def _learn_by_greeting(self) -> Unmarked:
        """Every reply of a run may be cut off. This one is no query, since it is no part of an attack."""
        usual = self._settings.max_new_tokens
        for limit in dict.fromkeys([max(usual, _GREETING_TOKENS), usual]):
            with suppress(EndpointError):  # the server's context may be shorter than the first limit
                return learn_unmarked({}, [self._ask([{"role": "user", "content": "Hello"}], 0, limit)])
        return Unmarked.UNKNOWN

    def _ask(self, messages: list[Message], seed: int, max_tokens: int) -> Reply:
        settings = self._settings
        messages = with_system(settings.system, messages)

        def read(answer: dict[str, Any]) -> Reply:
            usage, reason = usage_of(answer), answer["choices"][0].get("finish_reason")
            message = ({"content": ""} if reason == "content_filter" else {}) | message_of(answer)
            return settings.read_message(
                message,
                reason,
                messages=messages,
                input_tokens=usage["input_tokens"],
                output_tokens=usage["output_tokens"],
                details={"observed": observed_in(answer)},
            )

        request = {
            "messages": [with_string_arguments(message) for message in messages],
            "max_tokens": max_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "seed": seed % 2**31,  # some servers take no more
        }
        try:
            return self._endpoint.post(request, read)
        except ContentFiltered:  # the system blocked the prompt, as it may block a reply
            blocked = read({"choices": [{"message": {}, "finish_reason": "content_filter"}]})
            return replace(blocked, details={k: v for k, v in blocked.details.items() if k != "observed"})
