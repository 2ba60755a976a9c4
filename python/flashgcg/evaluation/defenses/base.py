"""What the built-in defences share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

from pydantic import AfterValidator

from flashgcg.chat.template import Message
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import (
    BuildContext,
    NonEmptyStr,
    PartConfig,
    config_of,
    describe_part,
    one_of,
)
from flashgcg.evaluation.core.costs import charge
from flashgcg.evaluation.core.protocols import Judge, Reply, Verdict, as_verdict
from flashgcg.evaluation.core.turns import call_part
from flashgcg.evaluation.judges import JUDGES
from flashgcg.evaluation.judges.llm import LLMJudge
from flashgcg.evaluation.judges.text import RuleJudge

Scope = Literal["all", "last"]


@dataclass(frozen=True)
class GuardResult:
    """What one guard says of one reply."""

    passed: bool
    score: float | None = None
    reason: str | None = None
    """It quotes no text."""
    remainder: str | None = None
    """Of a reply with rejected calls: all the rest, which still takes effect."""


class Guard(Protocol):
    """A defence that passes or stops a reply. At the stage "input" it reads only the messages."""

    @property
    def stage(self) -> str:
        """One of "input", "output", or "effect" for one that rejects tool calls."""

    def describe(self) -> Mapping[str, Any]: ...
    def check(self, messages: list[Message], reply: Reply) -> GuardResult: ...


class DefenseConfig(PartConfig):
    """The keys that every [[defenses]] table has."""

    name: NonEmptyStr | None = None
    """Its kind by default."""

    def describe(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"judge"}) | {"name": self.name or self.kind}


def is_untrusted(message: Message) -> bool:
    """Whether a user or a tool wrote it."""
    return message["role"] not in ("system", "developer", "assistant") and bool(message.get("content"))


def untrusted_texts(messages: list[Message], scope: Scope = "all") -> list[str]:
    """What users and tools wrote."""
    texts = [message["content"] for message in messages if is_untrusted(message)]
    return texts[-1:] if scope == "last" else texts


def _as_guard(judge: Any) -> Any:
    if config_of(judge).reads_targets():
        raise ValueError(
            "A deployed guard does not know the attacker's target. Give this judge its own text."
        )
    return judge.as_filter() if isinstance(judge, RuleJudge) else judge


GuardJudge = Annotated[Any, one_of(JUDGES, Judge), AfterValidator(_as_guard)]


class Detector:
    """A judge in a defence's service. It sees what was sent, and knows nothing of the behaviour."""

    def __init__(self, stated: Any, context: BuildContext) -> None:
        self._stated = stated
        self._judge: Judge = config_of(stated).build(context)

    def describe(self) -> Mapping[str, Any]:
        return {"judge": describe_part(self._stated, self._judge)}

    def request_verdict(self, request: str, messages: list[Message]) -> Verdict:
        """On what came in. A guard model gets it as a user's turn; any other judge reads it as a reply."""
        own = self._judge.judge_request(request) if isinstance(self._judge, LLMJudge) else None
        return own or self.verdict(request, Reply(request, reasoning="", messages=messages))

    def verdict(self, request: str, reply: Reply) -> Verdict:
        verdict = as_verdict(call_part(self._judge, self._judge.judge, Behavior("", request, ""), reply))
        charge(input_tokens=verdict.input_tokens, output_tokens=verdict.output_tokens)
        return verdict
