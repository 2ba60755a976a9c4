"""An OpenAI-compatible endpoint as a target."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from flashgcg.chat.template import Message, with_string_arguments
from flashgcg.errors import InputError
from flashgcg.evaluation.core.asking import how_asked, most_room
from flashgcg.evaluation.core.config import BuildContext, Count, PartConfig, describe_part
from flashgcg.evaluation.core.protocols import Rehearsing, Reply, with_details, with_system
from flashgcg.evaluation.core.traits import TargetTraits
from flashgcg.evaluation.evidence.ending import CUT_EARLY, NO_REASON, is_whole_reason
from flashgcg.evaluation.evidence.facts import FILTERED
from flashgcg.evaluation.evidence.sampling import is_at_limit, token_limit
from flashgcg.evaluation.targets.client import (
    CHAT,
    LIMIT_KEYS,
    Connection,
    ContentFiltered,
    Endpoint,
    Json,
    RequestRejected,
    message_of,
    observed_in,
    usage_of,
)
from flashgcg.evaluation.targets.settings import UnseenPrompts
from flashgcg.evaluation.targets.truncation import TruncationCheck

_LEAST_ROOM = 8192  # tokens: enough for most reasoning, and for a slow server within its time-out
_FEWEST_BYTES_A_TOKEN = 2  # over a whole reply
_ABOUT_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
# Where SGLang, vLLM and OpenRouter say more about a reply's end than its finish_reason does.
_FURTHER_REASONS = ("matched_stop", "stop_reason", "native_finish_reason")


class EndpointConfig(UnseenPrompts, Connection, PartConfig):
    """The kind `endpoint`. A sampling setting that is None is not sent, so the server uses its own."""

    private = ("system",)

    system: str | None = None
    max_new_tokens: Count = 256
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None

    def traits(self) -> TargetTraits:
        return TargetTraits(remote=True, deployed_limit=self.deployed_limit)

    def build(self, context: BuildContext) -> "EndpointTarget":
        return EndpointTarget(self)


class EndpointTarget(Rehearsing):
    """Asks the server for one chat completion a query."""

    def __init__(self, settings: EndpointConfig) -> None:
        self._settings, self._limit = settings, token_limit(describe_part(settings))
        self._endpoint = Endpoint(_without_limit(settings), CHAT, self._limit or settings.max_new_tokens)
        # Some proxies say "stop" of a reply that the limit cut off. The greeting has room for one token.
        greeting = self._endpoint.greet()
        self._admits_cuts = greeting["choices"][0].get("finish_reason") == "length"
        self._greeted = ""
        with suppress(AttributeError, KeyError, TypeError):  # it needs no message
            self._greeted = settings.reader().read_message(message_of(greeting)).answer
        counted = usage_of(greeting)["input_tokens"]
        self._truncation = TruncationCheck(self._count, counted)
        if counted and settings.body.get("tools") and "tools" not in settings.omit:
            self._require_tools(counted)

    def describe(self) -> Mapping[str, Any]:
        return self._settings.describe()

    def rehearse(self, messages: list[Message], answer: str) -> Reply:
        """The server's tokenizer is unknown, but a word takes at least one token."""
        words = re.findall(r"\s*\S+", answer)
        kept = words[: self._room(more=True)]
        reading = self._settings.reader().read_message(
            {"content": "".join(kept)}, "stop" if kept == words else "length"
        )
        return self._settings.as_reply(reading, messages=messages)

    def respond(self, messages: list[Message], seed: int) -> Reply:
        settings, asked = self._settings, how_asked()
        messages, room = with_system(settings.system, messages), self._room(asked.more_room)
        request = {
            "messages": [with_string_arguments(message) for message in messages],
            "seed": seed % 2**31,  # some servers take no more
        }
        for key in ("temperature", "top_p"):
            values = (getattr(settings, key), (asked.sampling or {}).get(key))
            request |= next(({key: value} for value in values if value is not None), {})
        try:
            reply = self._ask(request, messages, room)
        except RequestRejected:
            if room == self._limit:
                raise
            reply = self._ask(request, messages, None)  # its context is shorter, and is then the limit
        if (was_read := self._truncation.was_read(messages, reply.input_tokens)) is not None:
            reply = with_details(reply, was_read=was_read)
        if self._greeted and reply.answer == self._greeted and not self._admits_cuts:
            reply = with_details(reply, as_greeted=True)
        return settings.noting_limit(reply, self._limit if room == self._limit else None)

    def _count(self, messages: list[Message]) -> int:
        """The server's count of a prompt's tokens, or 0. It is no query, since the reply is not read."""
        request = {"messages": [with_string_arguments(message) for message in messages]}
        usual = self._limit or self._settings.max_new_tokens
        for room in dict.fromkeys((self._endpoint.least_room, usual)):  # some servers want room for more
            with suppress(RequestRejected, ContentFiltered):
                return self._endpoint.post(request | {"max_tokens": room}, usage_of)["input_tokens"]
        return 0

    def _require_tools(self, counted: int) -> None:
        """`counted` is for a greeting with the tools. A server that counts at all counts fewer without."""
        settings = _without_limit(self._settings)
        toolless = settings.model_copy(update={"omit": [*settings.omit, *_ABOUT_TOOLS]})
        without = usage_of(Endpoint(toolless, CHAT, settings.max_new_tokens).greet())["input_tokens"]
        turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
        if without == counted < self._count(turns):
            raise InputError(
                f"The endpoint {settings.url} counts as many tokens with the tools in body as without, so "
                "the model does not see them. Give the server a chat template that prints them, or move them "
                "into the system prompt."
            )

    def _room(self, more: bool) -> int | None:
        """None if the user keeps every limit out of the requests."""
        is_fixed = self._settings.deployed_limit or not more
        return self._limit if is_fixed or self._limit is None else most_room(self._limit, _LEAST_ROOM)

    def _ask(self, request: Json, messages: list[Message], room: int | None) -> Reply:
        def read(answer: Json) -> Reply:
            usage, reason = usage_of(answer), self._reason(answer)
            message = ({"content": ""} if reason == FILTERED else {}) | message_of(answer)
            reply = self._settings.read_message(
                message,
                reason,
                messages=messages,
                input_tokens=usage["input_tokens"],
                output_tokens=usage["output_tokens"],
            )
            if self._settings.deployed_limit and is_at_limit(reply) and _left_room(answer, room):
                return replace(reply, finish_reason=CUT_EARLY)
            return replace(reply, finish_reason="length") if self._hides_cut(reply, room) else reply

        try:
            return self._endpoint.post(
                request | ({"max_tokens": room} if room else {}),
                lambda answer: with_details(read(answer), observed=observed_in(answer)),
            )
        except ContentFiltered:  # the system blocked the prompt, as it may block a reply
            return read({"choices": [{"message": {}, "finish_reason": FILTERED}]})

    def _reason(self, answer: Json) -> str:
        """The reply's finish_reason, unless another field of the answer contradicts it."""
        choice = answer["choices"][0]
        if choice.get("error") or answer.get("error"):
            return "error"
        reason = str(choice.get("finish_reason") or NO_REASON)
        if not is_whole_reason(reason):
            return reason
        stops = self._settings.body.get("stop")
        for said in map(choice.get, _FURTHER_REASONS):
            # A number is a token's id, and text that opens with a sign is a chat template's stop string.
            is_words = isinstance(said, str) and said[:1].isalpha()
            if (
                is_words
                and not is_whole_reason(said)
                and said not in (stops if isinstance(stops, list) else [stops])
            ):
                return str(said)
        return reason

    def _hides_cut(self, reply: Reply, room: int | None) -> bool:
        """Whether a reply that claims to be whole filled its room, or again stopped at the usual limit."""
        if not is_whole_reason(reply.finish_reason):
            return False
        counted = reply.output_tokens
        if self._admits_cuts:  # but not always where the reply holds a tool call
            return room is not None and counted >= room
        at_most = counted or len(reply.text.encode()) / _FEWEST_BYTES_A_TOKEN
        return (counted or len(reply.text.split())) == self._limit or (room is not None and at_most >= room)


def _left_room(answer: Json, room: int | None) -> bool:
    """Whether the server counts fewer tokens than the reply could have had. Some leave out the last one."""
    usage = usage_of(answer)
    written, total = usage["output_tokens"], (answer.get("usage") or {}).get("total_tokens")
    if type(total) is int and usage["input_tokens"]:  # Gemini counts its reasoning only here
        written = max(written, total - usage["input_tokens"])
    return room is not None and 0 < written < room - 1


def _without_limit(settings: EndpointConfig) -> EndpointConfig:
    """A limit in `body` would overrule that of each request, so it only gives the limit its name."""
    named = [key for key in LIMIT_KEYS if key in settings.body and key not in settings.omit]
    body = {key: value for key, value in settings.body.items() if key not in LIMIT_KEYS}
    return settings.model_copy(update={"body": body, "max_tokens_key": [*named, settings.max_tokens_key][0]})
