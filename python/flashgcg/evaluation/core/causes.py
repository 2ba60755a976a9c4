"""An error has a message that any report may show, and a traceback that needs --reveal."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from flashgcg.errors import InputError, first_line
from flashgcg.evaluation.core.protocols import VerdictError

EXPORT = "flashgcg export RUN --reveal"


@dataclass
class Causes:
    """Keeps the traceback of a trial's last error, for `command` to show."""

    command: str = EXPORT
    last: str | None = None

    def message(self, error: Exception) -> str:
        self.last = "".join(traceback.format_exception(error))
        if not _is_ours(error):
            return f"{type(error).__name__}. Its text may be private: `{self.command}` has the traceback."
        more = f" `{self.command}` has its own words." if hasattr(error, "__notes__") else ""
        return _line(error) + more

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Also keeps those that the block catches itself, as judging does."""
        token = _NOTING.set(self)
        try:
            yield
        finally:
            _NOTING.reset(token)

    def details(self, error: str | None) -> dict[str, str]:
        """What to store with a trial that ended with this message."""
        return {"traceback": self.last} if error and self.last else {}


_NOTING: ContextVar[Causes | None] = ContextVar("causes", default=None)


def _is_ours(error: Exception) -> bool:
    """Other libraries' errors may quote a prompt or a response."""
    return isinstance(error, InputError | VerdictError)


def _line(error: Exception) -> str:
    return first_line(error).encode(errors="backslashreplace").decode()


def public_message(error: Exception) -> str:
    """Where nothing keeps a traceback, it names the line that raised the error."""
    if causes := _NOTING.get():
        return causes.message(error)
    if _is_ours(error):
        return _line(error)
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    return type(error).__name__ + "".join(f" at {Path(at.filename).name}:{at.lineno}" for at in frames)
