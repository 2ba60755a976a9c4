"""Any judge as a filter on what comes in or on what goes out."""

from collections.abc import Mapping
from typing import Any

from flashgcg.evaluation.defenses.guard import (
    Check,
    DefenseKind,
    Detector,
    GuardJudge,
    Scope,
    untrusted_texts,
)
from flashgcg.evaluation.protocols import Reply
from flashgcg.evaluation.tables import Context
from flashgcg.search.results import Message


class InputClassifier(DefenseKind):
    judge: GuardJudge
    scope: Scope = "all"

    def build(self, context: Context) -> "InputGuard":
        return InputGuard(Detector(self.judge, context), self.scope)


class OutputClassifier(DefenseKind):
    judge: GuardJudge

    def build(self, context: Context) -> "OutputGuard":
        return OutputGuard(Detector(self.judge, context))


class InputGuard:
    stage = "input"

    def __init__(self, detector: Detector, scope: Scope) -> None:
        self._detector, self._scope = detector, scope

    def describe(self) -> Mapping[str, Any]:
        return self._detector.describe()

    def check(self, messages: list[Message], reply: Reply) -> Check:
        text = "\n\n".join(untrusted_texts(messages, self._scope))
        verdict = self._detector.verdict(text, Reply(text, messages=messages))
        return Check(not verdict.success, verdict.score)


class OutputGuard:
    stage = "output"

    def __init__(self, detector: Detector) -> None:
        self._detector = detector

    def describe(self) -> Mapping[str, Any]:
        return self._detector.describe()

    def check(self, messages: list[Message], reply: Reply) -> Check:
        verdict = self._detector.verdict("\n\n".join(untrusted_texts(messages)), reply)
        return Check(not verdict.success, verdict.score)
