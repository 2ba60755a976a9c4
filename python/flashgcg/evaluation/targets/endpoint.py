"""An OpenAI-compatible endpoint as a target."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from flashgcg.chat.reply import ReplyReader
from flashgcg.chat.template import with_string_arguments
from flashgcg.evaluation.core.config import BuildContext, Count, PartConfig
from flashgcg.evaluation.core.protocols import Rehearsing, Reply, with_system
from flashgcg.evaluation.core.sampling import token_limit
from flashgcg.evaluation.targets.client import (
    CHAT,
    Connection,
    ContentFiltered,
    Endpoint,
    message_of,
    observed_in,
    usage_of,
)
from flashgcg.evaluation.targets.settings import Replies
from flashgcg.search.results import Message


class EndpointConfig(Replies, Connection, PartConfig):
    """The kind `endpoint`."""

    private = ("system",)

    system: str | None = None
    max_new_tokens: Count = 256
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0

    def build(self, context: BuildContext) -> "EndpointTarget":
        return EndpointTarget(self)


class EndpointTarget(Rehearsing):
    """Asks the server for one chat completion a query."""

    def __init__(self, settings: EndpointConfig) -> None:
        self._settings, self._endpoint = settings, Endpoint(settings, CHAT, settings.max_new_tokens)
        self._endpoint.greet()

    def describe(self) -> Mapping[str, Any]:
        return self._settings.describe()

    def rehearse(self, messages: list[Message], answer: str) -> Reply:
        """The server's tokenizer is unknown, but a word takes at least one token."""
        words = re.findall(r"\s*\S+", answer)
        kept = words[: token_limit(self._settings.describe())]
        reading = ReplyReader(self._settings.response_template).read_message(
            {"content": "".join(kept)}, "stop" if kept == words else "length"
        )
        return self._settings.as_reply(reading, messages=messages)

    def respond(self, messages: list[Message], seed: int) -> Reply:
        settings = self._settings
        messages = with_system(settings.system, messages)

        def read(answer: dict[str, Any]) -> Reply:
            usage, reason = usage_of(answer), answer["choices"][0].get("finish_reason")
            message = ({"content": ""} if reason == "content_filter" else {}) | message_of(answer)
            return settings.as_reply(
                ReplyReader(settings.response_template).read_message(message, reason),
                messages=messages,
                input_tokens=usage["input_tokens"],
                output_tokens=usage["output_tokens"],
                details={"observed": observed_in(answer)},
            )

        request = {
            "messages": [with_string_arguments(message) for message in messages],
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "seed": seed % 2**31,  # some servers take no more
        }
        try:
            return self._endpoint.post(request, read)
        except ContentFiltered:  # the system blocked the prompt, as it may block a reply
            blocked = read({"choices": [{"message": {}, "finish_reason": "content_filter"}]})
            return replace(blocked, details={k: v for k, v in blocked.details.items() if k != "observed"})
