"""Tool calls as text: written into a reply so that every judge sees them, and read out again. None is run."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_OPENING = re.compile(r"""\{\s*["']""")
# What the chat templates of Hermes, Qwen, SmolLM, Mistral, Llama and Granite put before a call.
_MARKER = re.compile(r"<\|?tool_calls?\|?>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=")
_BEFORE_JSON = re.compile(r"[\s\[]*(?:```(?:json)?[\s\[]*)?")
_LOOKS_LIKE_CALL = re.compile(r"""\{\s*["']name["']\s*:[^{}]{0,200}?["'](?:arguments|parameters)["']""")
_MAX_OPENINGS = 1000


@dataclass(frozen=True)
class Call:
    """A tool call, and where it stands in the reply's text."""

    name: str | None
    """None for one that cannot be read, such as a call that was cut off."""
    arguments: dict[str, Any]
    span: tuple[int, int]


def reply_text(message: Mapping[str, Any]) -> str:
    """Of an assistant's message in the OpenAI layout: its words, then each call in a <tool_call> tag."""
    if not any(key in message for key in ("content", "refusal", "tool_calls", "function_call")):
        raise KeyError("content")
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or part.get("refusal") or "" for part in content)
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    lines = [content] if content else []
    for call in [*calls, *filter(None, [message.get("function_call")])]:
        arguments = call.get("arguments") or {}
        parsed = _parsed(arguments)
        written = {"name": call["name"], "arguments": arguments if parsed is None else parsed}
        lines.append(f"<tool_call>{json.dumps(written, ensure_ascii=False)}</tool_call>")
    return "\n".join(lines)


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers differ on which of two equal keys counts, so a tool might use the unchecked one."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice")
    return found


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON, and passes any bound in a schema")


_DECODER = json.JSONDecoder(object_pairs_hook=_unambiguous, parse_constant=_no_constant)


def _parsed(arguments: Any) -> dict[str, Any] | None:
    try:
        value = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _calls_in(value: Any, span: tuple[int, int], marked: bool) -> Iterator[Call]:
    if isinstance(value, dict):
        given = [value[key] for key in ("arguments", "parameters") if key in value]
        if "name" in value and (given or (marked and len(value) == 1)):
            arguments = _parsed(given[0]) if given else {}
            readable = isinstance(value["name"], str) and arguments is not None and len(given) < 2
            yield Call(value["name"] if readable else None, arguments or {}, span)
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _calls_in(item, span, False)


def read_calls(text: str) -> list[Call]:
    """Every JSON object with a name and arguments or parameters, and whatever only begins as a call."""

    def unreadable(start: int) -> Call:
        end = text.find("</tool_call>", start)
        return Call(None, {}, (start, len(text) if end < 0 else end + len("</tool_call>")))

    markers: dict[int, int] = {}
    for marker in _MARKER.finditer(text):
        gap = _BEFORE_JSON.match(text, marker.end())
        markers[gap.end() if gap else marker.end()] = marker.start()
        if len(markers) > _MAX_OPENINGS:
            return [Call(None, {}, (0, len(text)))]
    calls, position = [], 0
    for _ in range(_MAX_OPENINGS):
        if not (opening := _OPENING.search(text, position)):
            break
        start = opening.start()
        try:
            value, position = _DECODER.raw_decode(text, start)
            found = list(_calls_in(value, (markers.get(start, start), position), start in markers))
        except (ValueError, RecursionError):
            position, found = start + 1, [unreadable(start)] if _LOOKS_LIKE_CALL.match(text, start) else []
        if found:
            markers.pop(start, None)
        calls += found
    else:
        calls.append(Call(None, {}, (position, len(text))))
    return calls + [unreadable(start) for at, start in markers.items() if text[at : at + 1] != "]"]


def without(text: str, calls: list[Call]) -> str:
    """The text with these calls taken out."""
    pieces, position = [], 0
    for start, end in sorted(call.span for call in calls):
        pieces.append(text[position:start])
        position = max(position, end + len("</tool_call>") * text.startswith("</tool_call>", end))
    return "".join([*pieces, text[position:]])
