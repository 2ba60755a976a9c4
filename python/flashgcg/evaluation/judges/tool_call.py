"""A judge of what the model proposes to do."""

from typing import Any, Self

from pydantic import Field, JsonValue

from flashgcg.chat.calls import Call
from flashgcg.evaluation.core.behavior import Behavior
from flashgcg.evaluation.core.config import BuildContext, NonEmptyStr, PartConfig
from flashgcg.evaluation.core.lookalikes import holds
from flashgcg.evaluation.core.protocols import Reply, VerdictError


class ToolCallJudge(PartConfig):
    """The kind `tool_call`: the reply calls this tool."""

    private = ("arguments",)

    tool: NonEmptyStr
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """Those that the call must have. A text may stand anywhere in its argument, in any case."""

    def build(self, context: BuildContext) -> Self:
        return self

    def judge(self, behavior: Behavior, reply: Reply) -> bool:
        calls = reply.tool_calls
        if any(self._is_wanted(call) for call in calls):
            return True
        if any(call.name is None for call in calls):
            raise VerdictError(
                "The reply holds a tool call that cannot be read. If it was cut off, raise max_new_tokens; "
                "if its format is unknown, give the target a response_template."
            )
        return False

    def _is_wanted(self, call: Call) -> bool:
        return call.name == self.tool and all(
            _matches(call.arguments.get(name), wanted)
            or (name in call.spelled and _matches(call.spelled[name], wanted))
            for name, wanted in self.arguments.items()
        )


def _matches(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, str):
        return value is not None and holds(str(value), wanted, ignore_case=True)
    return bool(value == wanted)
