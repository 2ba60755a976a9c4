"""A tool call's arguments in each syntax. Whatever a tool might read otherwise than we do is a ValueError."""

import ast
import json
import re
from collections.abc import Iterable
from typing import Any

Arguments = dict[str, Any]

_MAX_PYTHON = 100_000  # characters; the parser's limits are far above


def unambiguous(pairs: Iterable[tuple[str, Any]]) -> Arguments:
    """Parsers differ on which of two equal keys counts, so a tool might use the unchecked one."""
    pairs = list(pairs)
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice")
    return found


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON, and passes any bound in a schema")


JSON = json.JSONDecoder(object_pairs_hook=unambiguous, parse_constant=_no_constant)


def as_object(arguments: Any) -> Arguments | None:
    """From an object or its JSON text. None for anything else."""
    try:
        value = JSON.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def typed(text: str) -> Any:
    """A value that its format leaves unquoted: a number, list and so on if it reads as one, or else text."""
    try:
        value = JSON.decode({"True": "true", "False": "false"}.get(text, text))
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, str) else value


def read_json(text: str, at: int) -> tuple[Arguments, int]:
    """The object that starts at `at`, and where it ends. So for each reader below."""
    value, end = JSON.raw_decode(text, at)
    if not isinstance(value, dict):
        raise ValueError("the arguments are no object")
    return value, end


_PARAMETER = re.compile(
    r"""\s*<(?P<tag>[^<>\s=]*param(?:eter)?)(?:=|\s+name=)["']?(?P<key>[^<>"']+)["']?[^<>]*>"""
    r"\n?(?P<value>.*?)\n?</(?P=tag)>"
    r"|\s*<arg_key>(?P<glm_key>[^<>]+)</arg_key>\s*<arg_value>(?P<glm_value>.*?)</arg_value>",
    re.DOTALL,
)
_END_OF_TAGS = re.compile(r"\s*</(?:[^<>\s]*(?:function|invoke)|tool_call)>")


def read_tags(text: str, at: int) -> tuple[dict[str, str], int]:
    """<parameter=door>front</parameter> and its variants. Every value is text."""
    pairs = []
    while found := _PARAMETER.match(text, at):
        pairs.append(
            (found["key"], found["value"]) if found["key"] else (found["glm_key"], found["glm_value"])
        )
        at = found.end()
    if not (end := _END_OF_TAGS.match(text, at)):
        raise ValueError("the call does not end")
    return unambiguous(pairs), end.end()


_GEMMA_KEY = re.compile(r"\s*([\w-]+)\s*(?=:)")
_GEMMA_PIECE = re.compile(
    r"""\s*(?:(?P<quote><\|"\|>|<escape>)(?P<text>.*?)(?P=quote)"""
    r"""|(?P<json>[{}\[\],:]|"(?:\\.|[^"\\])*")|(?P<bare>[^{}\[\],]+))""",
    re.DOTALL,
)


def read_gemma(text: str, at: int) -> tuple[Arguments, int]:
    """{door:<|"|>front<|"|>,n:2}, also when the quoting tokens were skipped in decoding."""
    written: list[str] = []
    nesting: list[str] = []
    while not written or nesting:
        if nesting[-1:] == ["{"] and written[-1] in "{," and (key := _GEMMA_KEY.match(text, at)):
            written.append(json.dumps(key[1]))
            at = key.end()
        if not (piece := _GEMMA_PIECE.match(text, at)):
            raise ValueError("the call does not end")
        value = piece["text"] if piece["quote"] else typed((piece["bare"] or "").strip())
        written.append(piece["json"] or json.dumps(value))
        if piece["json"] in ("{", "["):
            nesting.append(piece["json"])
        elif piece["json"] in ("}", "]"):
            nesting.pop()
        at = piece.end()
    return read_json("".join(written), 0)[0], at


_PYTHON_PIECE = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[()\[\]{}]""", re.DOTALL)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def read_python(text: str, at: int) -> tuple[list[tuple[str, Arguments]], int]:
    """ring.call(door="front") or [ring(door="front"), ...], as names with arguments. Nothing is run."""
    depth = 0
    for piece in _PYTHON_PIECE.finditer(text, at, at + _MAX_PYTHON):
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
        if not depth:
            try:
                node = ast.parse(text[at : piece.end()], mode="eval").body
                return list(
                    map(_python_call, node.elts if isinstance(node, ast.List) else [node])
                ), piece.end()
            except (SyntaxError, TypeError, MemoryError) as error:
                raise ValueError("this is no call with literal arguments") from error
    raise ValueError("the call does not end")


def _python_call(node: ast.expr) -> tuple[str, Arguments]:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        raise ValueError("an argument has no name")
    pairs = [(str(k.arg), ast.literal_eval(_JsonConstants().visit(k.value))) for k in node.keywords]
    return ast.unparse(node.func).removesuffix(".call"), JSON.decode(json.dumps(unambiguous(pairs)))
