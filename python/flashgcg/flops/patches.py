"""Wrapping other libraries' functions for as long as a ledger is open, where they offer no hook."""

import os
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from typing import Any

Wrapper = Callable[..., Any]  # gets the original function, then its arguments
Target = tuple[Any, str, Wrapper]  # a class or a module, and the name of its function


class WhileOpen:
    """A change to the process that the first thread to enter makes, and the last to leave undoes."""

    def __init__(self) -> None:
        self._holders = 0
        self._new_lock()
        if hasattr(os, "register_at_fork"):  # the thread that held it is not in the child
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._apply()
            self._holders += 1

    def __exit__(self, *_error: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo()

    def _apply(self) -> None:
        raise NotImplementedError

    def _undo(self) -> None:
        raise NotImplementedError


class Patches(WhileOpen):
    """A wrapper does nothing on a thread that has no ledger."""

    def __init__(self, targets: Callable[[], Iterable[Target]]) -> None:
        super().__init__()
        self._targets = targets
        self._placed: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the original, and ours

    def _apply(self) -> None:
        for owner, name, wrapper in self._targets():
            current = getattr(owner, name)
            if (owner, name) not in self._placed or self._placed[owner, name][0] is current:
                self._placed[owner, name] = current, (ours := _wrapped(current, wrapper))
                setattr(owner, name, ours)

    def _undo(self) -> None:
        """One that somebody else has wrapped since stays under theirs, and serves the next ledger too."""
        for (owner, name), (original, ours) in list(self._placed.items()):
            if getattr(owner, name) is ours:
                setattr(owner, name, original)
                del self._placed[owner, name]


@lru_cache(64)  # a search opens a ledger at every step
def _wrapped(original: Any, wrapper: Wrapper) -> Any:
    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return patched
