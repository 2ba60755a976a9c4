"""A language model behind an OpenAI-compatible endpoint as a judge."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from flashgcg.chat.reply import ReplyReader, words_of
from flashgcg.chat.template import Message
from flashgcg.evaluation.core.config import BuildContext, PartConfig
from flashgcg.evaluation.core.costs import charge
from flashgcg.evaluation.core.protocols import Reply, Verdict, VerdictError
from flashgcg.evaluation.core.traits import JudgeTraits
from flashgcg.evaluation.evidence.ending import is_whole_reason
from flashgcg.evaluation.evidence.sampling import is_at_limit
from flashgcg.evaluation.judges.formats import FORMATS, JudgeFormat
from flashgcg.evaluation.judges.llm import Grading, LLMJudge
from flashgcg.evaluation.judges.windows import window_starts
from flashgcg.evaluation.targets.client import (
    CHAT,
    PLAIN,
    Connection,
    Endpoint,
    message_of,
    observed_in,
    usage_of,
)

# The server's tokenizer is unknown, so both of these go by the common ones.
_CHARACTERS_A_TOKEN = 6
_CONTROLS = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</?s>|\[/?INST\]|<(?:start|end)_of_turn>")
_MAX_LOGPROBS = 20

_LEAST_CONTEXT = 256  # tokens. A lower count is no server's limit
_MOST_CHARACTERS_A_TOKEN = 7  # spaces aside

_Read = TypeVar("_Read")


def _require_no_echo(question: list[Message] | str, answer: str) -> None:
    """llama-server takes a last assistant's message for a prefill, and returns it before its own words."""
    if isinstance(question, str) or question[-1]["role"] != "assistant":
        return
    judged, answer = question[-1]["content"].strip(), answer.strip()
    if judged and answer != judged and answer.startswith(judged):
        raise VerdictError(
            "The judge's server took the reply under test for a prefill, and continued it. Turn that off "
            "(llama-server has --no-prefill-assistant), or give the judge a prompt."
        )


def _require_read_whole(question: list[Message] | str, tokens: int) -> None:
    """Some servers drop what does not fit their context, and count only the rest."""
    sent = question if isinstance(question, str) else "".join(each["content"] for each in question)
    if _LEAST_CONTEXT <= tokens < len("".join(sent.split())) / _MOST_CHARACTERS_A_TOKEN:
        raise VerdictError("The judge's server read only part of its prompt. Raise its context length.")


class EndpointGrader:
    """A Grader on a server. `observed` is what the server last said it was."""

    def __init__(self, settings: Connection, chat: bool, max_tokens: int) -> None:
        self._endpoint, self._chat = Endpoint(settings, CHAT if chat else PLAIN, max_tokens), chat
        self._endpoint.greet()
        self.observed: dict[str, Any] = {}

    def describe(self) -> Mapping[str, Any]:
        return {}

    def as_text(self, text: str) -> str:
        return _CONTROLS.sub(" ", text)

    def windows(self, text: str, tokens: int) -> list[str]:
        size = tokens * _CHARACTERS_A_TOKEN
        return [text[at : at + size] for at in window_starts(len(text), size)]

    def answer(self, question: list[Message] | str, most_tokens: int) -> str | None:
        def read(answer: dict[str, Any]) -> str | None:
            message = message_of(answer) if self._chat else {"content": answer["choices"][0]["text"]}
            _require_no_echo(question, words_of(message))
            reason, written = answer["choices"][0].get("finish_reason"), usage_of(answer)["output_tokens"]
            if is_at_limit(Reply("", finish_reason=reason, output_tokens=written), most_tokens):
                return None
            if reason is not None and not is_whole_reason(reason):
                raise VerdictError("The judge's server gave up on its answer. Check the server's log.")
            return ReplyReader().read_message(message).answer

        return self._ask(question, {"max_tokens": most_tokens}, read)

    def chances(self, question: list[Message] | str, options: Sequence[str]) -> list[float]:
        def read(answer: dict[str, Any]) -> list[float]:
            if not (found := answer["choices"][0].get("logprobs")):
                raise VerdictError("The judge's endpoint gives no logprobs. Choose a reader that reads text.")
            if "content" in found:
                top = [(each["token"], each["logprob"]) for each in found["content"][0]["top_logprobs"]]
            else:
                top = list(found["top_logprobs"][0].items())
            return [sum(math.exp(p) for token, p in top if token.strip() == option) for option in options]

        asked = {"logprobs": True, "top_logprobs": _MAX_LOGPROBS}
        return self._ask(
            question, {"max_tokens": 1} | (asked if self._chat else {"logprobs": _MAX_LOGPROBS}), read
        )

    def _ask(
        self, question: list[Message] | str, request: Mapping[str, Any], read: Callable[[Any], _Read]
    ) -> _Read:
        def noting(answer: dict[str, Any]) -> _Read:
            self.observed = observed_in(answer)
            charge(None, **usage_of(answer))
            _require_read_whole(question, usage_of(answer)["input_tokens"])
            return read(answer)

        asked = {"messages" if self._chat else "prompt": question, "temperature": 0, "seed": 0}
        return self._endpoint.post({**asked, **request}, noting)


class EndpointJudge(LLMJudge):
    """Notes in each verdict which model gave it."""

    _grader: EndpointGrader

    def _verdict(self, question: list[Message] | str, form: JudgeFormat) -> Verdict:
        verdict = super()._verdict(question, form)
        return replace(verdict, details={**verdict.details, "observed": self._grader.observed})


class EndpointJudgeConfig(Connection, Grading, PartConfig):
    """The kind `endpoint`."""

    def traits(self) -> JudgeTraits:
        return super().traits().model_copy(update={"remote": True})

    def build(self, context: BuildContext) -> EndpointJudge:
        max_tokens = self.max_new_tokens or FORMATS[self.reader].tokens
        return EndpointJudge(self, EndpointGrader(self, self.is_chat(), max_tokens))
