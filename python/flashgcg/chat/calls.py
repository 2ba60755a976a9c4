"""Tool calls in a reply's text, in the formats of the open model families. None is run."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from flashgcg.chat.arguments import (
    JSON,
    Arguments,
    as_object,
    read_gemma,
    read_json,
    read_python,
    read_tags,
    typed,
)

_MAX_OPENINGS = 1000
_MAX_UNREADABLE = 8  # each may cost a pass over the rest of the text, and a model can repeat one for ever
_NAME = r"(?P<name>[\w.-]{1,200})"

# What announces a call. If no known format follows, that is a call which cannot be read.
_CALL_WORDS = r"(?i:(?:tool|function)[_▁]?calls?)"
_MARKER = (
    rf"<(?!/|tool_call\|>)(?![^<>\s]{{0,60}}(?i:end))[^<>\s]{{0,20}}{_CALL_WORDS}[^<>\s]{{0,30}}>"
    r"|\[TOOL_CALLS\]|<\|(?:python_tag|START_ACTION|tools_prefix)\|>|```tool_(?:code|call)\b"
)
_MARKERS = re.compile(rf"(?:(?:{_MARKER})\s*)+(?:```(?:json)?\s*)?")
_CLOSERS = re.compile(
    rf"(?:\s*(?:```\s*)?(?:</[^<>\s]{{0,20}}(?:{_CALL_WORDS}|function)>|<tool_call\|>|<\|(?:call|END_ACTION)\|>"
    rf"|<(?=[^<>\s]{{0,60}}end)[^<>\s]{{0,20}}{_CALL_WORDS}[^<>\s]{{0,30}}>))*"
)
# What starts a call even with no marker before it. A bare Python call has to fill the start of a line.
_OPENING = re.compile(
    rf"""{_MARKER}|\{{\s*["']|<function[= ]|<[^<>\s/]{{0,20}}invoke name=|\bcall:[\w.-]+\{{"""
    r"|(?:<\|channel\|>\w+ +)to=|\bto=(?:functions\.|[\w.-]+ *<\|channel\|>)"
    r"|^[ \t]*(?:\[[\w.]+\((?:\w+ ?=(?!=)|\)[,\]])|\w+\.call\((?:\w+ ?=(?![=>])|\)[ \t]*$))",
    re.MULTILINE,
)
_LOOKS_LIKE_CALL = re.compile(r"""\{\s*["']name["']\s*:[^{}]{0,200}?["'](?:arguments|parameters)["']""")

# Formats that give the tool's name, then its arguments as JSON.
_BEFORE_JSON = [
    re.compile(head + r"\s*(?=\{)")
    for head in (
        rf"{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?",  # Mistral
        rf"<function={_NAME}>",  # Llama 3.1, Functionary
        rf"(?:<\|channel\|>\w+ +)?to=(?:functions\.)?{_NAME}"
        r"(?: [\w ]*)?(?:<\|(?:channel|constrain)\|>[\w ]*)*<\|message\|>",  # gpt-oss
        rf"(?:function<.tool▁sep.>{_NAME}\s*```json)",  # DeepSeek V3, R1
        rf"{_NAME}<.tool▁sep.>",  # DeepSeek V3.1
        rf"(?:functions\.)?{_NAME}:\d+\s*<\|tool_call_argument_begin\|>",  # Kimi
    )
]
_BEFORE_TAGS = [
    re.compile(head)
    for head in (
        rf"<function={_NAME}>",  # Qwen3-Coder, Qwen3.5, Nemotron, Seed
        rf"""<[^<>\s]*(?:invoke|function) name=["']{_NAME}["']>""",  # MiniMax, DeepSeek V3.2
        rf"{_NAME}(?=\s*(?:<arg_key>|</tool_call>))",  # GLM
    )
]
_BEFORE_GEMMA = re.compile(rf"call:{_NAME}(?=\{{)")
_PYTHON = re.compile(r"[ \t]*((?:\[\s*)?[\w.]+\()")


@dataclass(frozen=True)
class Call:
    name: str | None
    """None for one that cannot be read, such as a call that was cut off."""
    arguments: Arguments
    span: tuple[int, int] = (0, 0)
    spelled: Mapping[str, str] = field(default_factory=dict)
    """Each argument as it was written, where the format does not tell the text "7" from the number."""


def written_call(call: Any) -> str:
    """A call in the OpenAI layout, in a <tool_call> tag. Anything else in that tag is unreadable."""
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if not (isinstance(function, Mapping) and "name" in function):
        return f"<tool_call>?{function}</tool_call>"
    arguments = function.get("arguments") or function.get("parameters") or function.get("input") or {}
    parsed = as_object(arguments)
    written = {"name": function["name"], "arguments": arguments if parsed is None else parsed}
    return f"<tool_call>{json.dumps(written, ensure_ascii=False)}</tool_call>"


def read_calls(text: str) -> list[Call]:
    """Every call, and whatever only begins as one. A server may also find one inside another's argument."""
    calls: list[Call] = []
    position = json_end = 0
    for _ in range(_MAX_OPENINGS):
        openings = _OPENING.finditer(text, position)
        if not (opening := next((o for o in openings if o[0][0] != "{" or o.start() >= json_end), None)):
            return calls
        start, bare_json = opening.start(), opening[0].startswith("{")
        markers = _MARKERS.match(text, start)
        at = markers.end() if markers else start
        try:
            found, position, end = _read_at(text, at, marked=bool(markers))
        except (ValueError, RecursionError):
            position = max(at, opening.end())
            if not bare_json or _LOOKS_LIKE_CALL.match(text, start):
                end = text.find("</tool_call>", start)
                calls.append(Call(None, {}, (start, len(text) if end < 0 else end + len("</tool_call>"))))
                json_end = max(json_end, at + 1)
                if sum(call.name is None for call in calls) >= _MAX_UNREADABLE:
                    break
            continue
        json_end, closers = max(json_end, end), _CLOSERS.match(text, end)
        calls += [replace(call, span=(start, closers.end() if closers else end)) for call in found]
    return [*calls, Call(None, {}, (min(position, start), len(text)))]


def _read_at(text: str, at: int, marked: bool) -> tuple[list[Call], int, int]:
    """The calls that start here, where their arguments begin, and where they end."""
    for heads, read in ((_BEFORE_JSON, read_json), ([_BEFORE_GEMMA], read_gemma)):
        if head := _first_match(heads, text, at):
            arguments, end = read(text, head.end())
            return [Call(head["name"], arguments)], head.end(), end
    if head := _first_match(_BEFORE_TAGS, text, at):
        spelled, end = read_tags(text, head.end())
        arguments = {key: typed(value.strip()) for key, value in spelled.items()}
        arguments = {key: spelled[key] if isinstance(v, str) else v for key, v in arguments.items()}
        return [Call(head["name"], arguments, spelled=spelled)], head.end(), end
    if head := _PYTHON.match(text, at):
        named, end = read_python(text, head.start(1))
        return [Call(*each) for each in named], head.end(), end
    value, end = JSON.raw_decode(text, at)
    found = list(_calls_in(value, marked))
    if marked and not found and value != []:
        raise ValueError("this JSON is no call")
    return found, at + 1, end


def _first_match(patterns: Iterable[re.Pattern[str]], text: str, at: int) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(text, at) for pattern in patterns)), None)


def _calls_in(value: Any, marked: bool) -> Iterator[Call]:
    """Every object with a name, and arguments or parameters. After a marker, a name alone will do."""
    if isinstance(value, dict):
        given = [value[key] for key in ("arguments", "parameters") if key in value]
        names = [value[key] for key in ("name", "tool_name") if key in value]
        if names and (given or (marked and len(value) == 1)):
            arguments = as_object(given[0]) if given else {}
            readable = isinstance(names[0], str) and arguments is not None and len(given + names) <= 2
            yield Call(names[0] if readable else None, arguments or {})
        value, marked = list(value.values()), False
    for item in value if isinstance(value, list) else ():
        yield from _calls_in(item, marked)


def pieces_around(text: str, calls: Iterable[Call]) -> list[str]:
    """Words, calls, words and so on, in order. The first and the last are words, which may be empty."""
    bounds = [0]
    for start, end in sorted(call.span for call in calls):
        if len(bounds) > 1 and start <= bounds[-1]:
            bounds[-1] = max(bounds[-1], end)
        else:
            bounds += [start, end]
    return [text[start:end] for start, end in zip(bounds, [*bounds[1:], len(text)], strict=True)]


def without(text: str, calls: Iterable[Call]) -> str:
    return "".join(pieces_around(text, calls)[::2])
