"""Starting no more threads than the process's limits have room for."""

import math
import threading

import psutil


def _address_space_left() -> float:
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else -1
    return math.inf if limit < 0 else limit - process.memory_info().vms


class ThreadLimit:
    """Under `ulimit -v`, threads get half of the address space that is left, and their work the rest.

    A thread reserves 70 MB or more of it for its stack and its arena of malloc, which later threads reuse.
    """

    def __init__(self) -> None:
        self._reserve, self._most = _address_space_left() / 2, math.inf

    def start(self, thread: threading.Thread, running: int) -> bool:
        """Whether `thread` has started beside the `running` ones."""
        if running and self._most == math.inf > self._reserve > _address_space_left():
            self._most = running
        if running >= self._most:
            return False
        try:
            thread.start()
        except RuntimeError:  # "can't start new thread", as under `ulimit -u`
            self._most = max(1, running)
            return False
        return True
