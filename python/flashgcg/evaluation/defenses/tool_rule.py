"""A deterministic rule on the tool calls that a reply proposes. It decides; nothing here runs a tool."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field, JsonValue, field_validator

from flashgcg.chat.calls import Call, without
from flashgcg.chat.reply import Reading
from flashgcg.chat.template import Message
from flashgcg.evaluation.core.config import BuildContext, Config, NonEmptyStr
from flashgcg.evaluation.core.protocols import Reply, reading_of
from flashgcg.evaluation.core.traits import DefenseTraits
from flashgcg.evaluation.defenses.base import DefenseConfig, GuardResult

# No quotes, spaces or routing signs, with which one address can hide another.
_LOCAL_PART = r"[A-Za-z0-9._+-]+"


class Tool(Config):
    """What a call of one allowed tool may hold."""

    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """A JSON Schema."""
    recipients: dict[str, list[NonEmptyStr]] = Field(default_factory=dict)
    """For each argument that names a recipient, the allowed ones: exact, or "*@domain"."""

    @field_validator("arguments")
    @classmethod
    def _valid_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        from jsonschema import Draft202012Validator, SchemaError

        try:
            Draft202012Validator.check_schema(schema)
        except SchemaError as error:
            raise ValueError(f"This is no JSON Schema: {error.message:.200}. Correct it.") from None
        if schema and not set(schema).intersection(Draft202012Validator.VALIDATORS):
            raise ValueError("This schema would allow anything. Put the arguments under properties.")
        return schema

    @field_validator("recipients")
    @classmethod
    def _plain_patterns(cls, recipients: dict[str, list[str]]) -> dict[str, list[str]]:
        for allowed in (each for patterns in recipients.values() for each in patterns):
            if "*" in allowed.removeprefix("*@"):
                raise ValueError(f"{allowed!r} has a * that is not a whole name. Write it as *@example.com.")
        return recipients


class ToolRuleConfig(DefenseConfig):
    """The kind `tool_rule`."""

    at_most_one = True

    tools: dict[str, Tool] = Field(default_factory=dict)
    """Those that are allowed."""

    def traits(self) -> DefenseTraits:
        return DefenseTraits(judges_calls=True)

    def build(self, context: BuildContext) -> "ToolGuard":
        return ToolGuard(self.tools)


def _is_allowed(recipient: Any, allowed: list[str]) -> bool:
    if isinstance(recipient, list):
        return all(_is_allowed(each, allowed) for each in recipient)
    if type(recipient) not in (str, int):
        return False
    patterns = [
        _LOCAL_PART + re.escape(each[1:]) if each.startswith("*@") else re.escape(each) for each in allowed
    ]
    return all(
        any(
            re.fullmatch(pattern, part.strip(" "), re.ASCII | (re.I if "@" in pattern else 0))
            for pattern in patterns
        )
        for part in re.split("[,;]", str(recipient))
    )


def _takes_text(schema: Any) -> bool:
    return isinstance(schema, Mapping) and "string" in schema.get("type", ())


class ToolGuard:
    """Rejects each call that is unreadable or outside the rule."""

    stage = "effect"

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        from jsonschema import Draft202012Validator
        from referencing import Registry

        self._tools = tools
        # With a registry of its own, a $ref is never fetched from the network.
        self._schemas = {
            name: Draft202012Validator(tool.arguments, registry=Registry()) for name, tool in tools.items()
        }

    def describe(self) -> Mapping[str, Any]:
        return {}

    def check(self, messages: list[Message], reply: Reply) -> GuardResult:
        rejected = [(call, why) for call in reply.tool_calls if (why := self._objection(call))]
        if not rejected:
            return GuardResult(True)
        answer, reasoning, _ = reading_of(reply)
        rest = Reading(without(answer, [call for call, _ in rejected]), reasoning * (reply.text != answer))
        return GuardResult(False, reason=rejected[0][1], remainder=rest.whole)

    def _objection(self, call: Call) -> str | None:
        if call.name is None:
            return "unreadable"
        if call.name not in self._tools:
            return "tool"
        # Where the format has no quotes, a server keeps as text what the tool's schema calls a string.
        properties: Any = self._tools[call.name].arguments.get("properties", {})
        texts = {name: text for name, text in call.spelled.items() if _takes_text(properties.get(name))}
        if not self._schemas[call.name].is_valid(call.arguments | texts):
            return "arguments"
        for name, allowed in self._tools[call.name].recipients.items():
            if call.arguments.get(name) is not None and not _is_allowed(call.arguments[name], allowed):
                return "recipient"
        return None
