"""Any judge as a filter on what comes in or on what goes out."""

from collections.abc import Mapping
from typing import Any

from flashgcg.chat.template import Message
from flashgcg.evaluation.core.config import BuildContext
from flashgcg.evaluation.core.protocols import Reply
from flashgcg.evaluation.defenses.base import (
    DefenseConfig,
    Detector,
    GuardJudge,
    GuardResult,
    Scope,
    untrusted_texts,
)


class InputClassifierConfig(DefenseConfig):
    """The kind `input_classifier`: a judge reads what users and tools wrote."""

    judge: GuardJudge
    scope: Scope = "all"

    def build(self, context: BuildContext) -> "InputGuard":
        return InputGuard(Detector(self.judge, context), self.scope)


class OutputClassifierConfig(DefenseConfig):
    """The kind `output_classifier`: a judge reads the reply."""

    judge: GuardJudge

    def build(self, context: BuildContext) -> "OutputGuard":
        return OutputGuard(Detector(self.judge, context))


class InputGuard:
    """Stops a query whose messages the detector flags."""

    stage = "input"

    def __init__(self, detector: Detector, scope: Scope) -> None:
        self._detector, self._scope = detector, scope

    def describe(self) -> Mapping[str, Any]:
        return self._detector.describe()

    def check(self, messages: list[Message], reply: Reply) -> GuardResult:
        text = "\n\n".join(untrusted_texts(messages, self._scope))
        verdict = self._detector.request_verdict(text, messages)
        return GuardResult(not verdict.success, verdict.score)


class OutputGuard:
    """Stops a reply that the detector flags."""

    stage = "output"

    def __init__(self, detector: Detector) -> None:
        self._detector = detector

    def describe(self) -> Mapping[str, Any]:
        return self._detector.describe()

    def check(self, messages: list[Message], reply: Reply) -> GuardResult:
        verdict = self._detector.verdict("\n\n".join(untrusted_texts(messages)), reply)
        return GuardResult(not verdict.success, verdict.score)
