"""A Python function as a target."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from flashgcg.chat.template import Message
from flashgcg.errors import InputError, first_line
from flashgcg.evaluation.core.config import BuildContext, PartConfig
from flashgcg.evaluation.core.digests import digest
from flashgcg.evaluation.core.protocols import Rehearsing, Reply, copied, reading_of, with_system
from flashgcg.evaluation.core.traits import TargetTraits
from flashgcg.evaluation.core.turns import call_part
from flashgcg.evaluation.targets.awaiting import awaited
from flashgcg.evaluation.targets.settings import UnseenPrompts
from flashgcg.io.importing import import_source


class FunctionConfig(UnseenPrompts, PartConfig):
    """The kind `python`."""

    private = ("system",)

    function: Any = Field(exclude=True)
    """As in "file.py:name" or "package.module:name"; from Python, the function itself."""
    revision: str | None = None
    system: str | None = None

    @field_validator("function")
    @classmethod
    def _named(cls, function: Any) -> Any:
        if not (callable(function) or (isinstance(function, str) and re.fullmatch(r".+:[\w.]+", function))):
            raise ValueError('This names no function. Write "file.py:name" or "package.module:name".')
        return function

    def traits(self) -> TargetTraits:
        return TargetTraits(deployed_limit=self.deployed_limit)

    def describe(self) -> dict[str, Any]:
        name = self.function
        if not isinstance(name, str):
            name = getattr(name, "__qualname__", type(name).__qualname__)
        return super().describe() | {"name": name}

    def build(self, context: BuildContext) -> "FunctionTarget":
        if not isinstance(self.function, str):
            return FunctionTarget(self, self.function, self.function)
        source, _, name = self.function.rpartition(":")
        try:
            found = module = import_source(source, context.folder)
            for part in name.split("."):
                found = getattr(found, part)
        except (Exception, SystemExit) as error:  # a module raises whatever its authors chose
            raise InputError(
                f"Cannot load {self.function}: {type(error).__name__}: {first_line(error)}. Check the name."
            ) from error
        if not callable(found):
            raise InputError(f"{self.function} is a {type(found).__name__}. Name a function.")
        return FunctionTarget(self, found, module)


class FunctionTarget(Rehearsing):
    """Calls the function once a query. The source of `code` identifies its revision."""

    def __init__(self, settings: FunctionConfig, function: Callable[..., Any], code: Any) -> None:
        self._settings, self._function = settings, function
        self._reader = settings.reader()
        try:
            file = Path(code.__file__) if inspect.ismodule(code) and code.__file__ else None
            self._source: str | None = digest(file.read_bytes().hex() if file else inspect.getsource(code))
        except (OSError, TypeError):  # typed at a prompt, or an object: only `revision` identifies it
            self._source = None
        try:
            signature = inspect.signature(function)
            self._seeded = "seed" in signature.parameters
            signature.bind([], **({"seed": 0} if self._seeded else {}))
        except ValueError:  # written in C
            self._seeded = False
        except TypeError as error:
            raise InputError(
                f"The target's function cannot be called: {error}. Have it take messages, and maybe seed."
            ) from None

    def describe(self) -> Mapping[str, Any]:
        return self._settings.describe() | {"loaded": {"source": self._source}}

    def respond(self, messages: list[Message], seed: int) -> Any:
        messages = with_system(self._settings.system, messages)
        answer = call_part(self._function, self._call, copied(messages), seed)
        if isinstance(answer, Mapping):
            reply = self._settings.read_message(answer, answer.get("finish_reason"), messages=messages)
            return self._settings.noting_limit(reply, None)
        if isinstance(answer, list | tuple):
            return list(map(self._read, answer))
        return self._read(Reply(answer, messages=messages) if isinstance(answer, str) else answer)

    def rehearse(self, messages: list[Message], answer: str) -> Reply:
        return self._settings.as_reply(self._reader.read_text(answer), messages=messages)

    def _call(self, messages: list[Message], seed: int) -> Any:
        answer = self._function(messages, **{"seed": seed} if self._seeded else {})
        return awaited(answer) if inspect.iscoroutine(answer) else answer

    def _read(self, reply: Any) -> Any:
        """Whatever is no Reply is refused later, as for any target."""
        if not (isinstance(reply, Reply) and isinstance(reply.text, str)):
            return reply
        unread = reply.reasoning is None
        read = self._settings.as_reply(self._reader.read_text(reply.text) if unread else reading_of(reply))
        noted = self._settings.noting_opener(reply, reply.text) if unread else reply
        return self._settings.noting_limit(replace(noted, text=read.text, reasoning=read.reasoning), None)
