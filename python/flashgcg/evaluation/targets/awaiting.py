"""Awaits a team's async functions, always on the same event loop, since their clients are bound to it."""

import asyncio
import threading
import weakref
from collections.abc import Coroutine
from concurrent import futures
from contextlib import suppress
from contextvars import copy_context
from typing import Any

_of_thread = threading.local()


class _Loop:
    """It outlives a run, as the client does that a sweep or a repeated cell uses again."""

    def __init__(self) -> None:
        self.runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.helper = futures.ThreadPoolExecutor(1)  # its thread starts only if it is needed
        weakref.finalize(self, _close, self.runner)


def _close(runner: asyncio.Runner) -> None:
    with suppress(RuntimeError):  # no thread or loop may start while Python exits
        runner.close()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _on_helper(kept: _Loop, coroutine: Coroutine[Any, Any, Any]) -> Any:
    """An interrupt reaches only this thread, and the next query would wait for the one that it left."""
    tasks: list[asyncio.Task[Any] | None] = []

    async def noted() -> Any:
        tasks.append(asyncio.current_task())
        return await coroutine

    try:
        return kept.helper.submit(kept.runner.run, noted(), context=copy_context()).result()
    finally:
        for task in tasks:
            if task and not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)


def awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """What it returns. Its cancellation is an error like any other, and not a request to stop the run."""
    try:
        return _run(coroutine)
    except asyncio.CancelledError as cancelled:
        raise futures.CancelledError from cancelled


def _run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """The loop runs on another thread where this one already runs a loop, as in a notebook."""
    if not hasattr(_of_thread, "loop"):
        _of_thread.loop = _Loop()
    kept: _Loop = _of_thread.loop
    if (running := _running_loop()) is None:
        return kept.runner.run(coroutine, context=copy_context())
    if running is kept.runner.get_loop():  # the function runs a campaign of its own
        return kept.helper.submit(copy_context().run, awaited, coroutine).result()
    return _on_helper(kept, coroutine)
