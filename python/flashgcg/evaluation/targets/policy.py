"""When requests go to a server, and whose fault it is when one fails.

Trials run in turns, and change this state only in theirs, so it needs no lock.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakValueDictionary

from flashgcg.errors import InputError
from flashgcg.evaluation.core.costs import charge

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0
_PATIENCE = 60.0  # seconds without an answer, for each of `retries`
_FEWEST_CRASHES = 3  # with no other request open, before one is blamed for them
_LIMITED = 429
_BUSY = (_LIMITED, 503, 529)

T = TypeVar("T")


class Fault(InputError):
    """A request failed. `wait` is what Retry-After asked for, and `status` is None if nothing came back."""

    status: int | None = None

    def __init__(self, message: str, *, passing: bool = False, wait: float | None = None) -> None:
        super().__init__(message)
        self.passing, self.wait = passing, wait

    @property
    def is_busy(self) -> bool:
        """Whether the server itself says that the request is not at fault."""
        return self.passing and self.status in _BUSY


class Unavailable(Exception):
    """The server is at fault, and waiting has not helped. Only a greeting's fault holds no private text."""

    def __init__(self, fault: Fault, *, of_greeting: bool) -> None:
        self.fault, self.of_greeting = fault, of_greeting


@dataclass
class _Pause:
    until: float = 0.0


_PAUSES: WeakValueDictionary[str, _Pause] = WeakValueDictionary()


def _backoff(failures: int) -> float:
    return min(_LONGEST_WAIT, _FIRST_WAIT * (1 << min(failures, 30)))


def _sleep(seconds: float) -> None:
    from flashgcg import scheduler

    with scheduler.away():
        time.sleep(seconds)


class Policy:
    """Shared by all requests to an endpoint. Endpoints with one URL also share their pauses."""

    def __init__(self, url: str, concurrency: int, retries: int) -> None:
        self._most, self._retries = concurrency, retries
        self._pause = _PAUSES.setdefault(url, _Pause())
        self._places, self._open = float(concurrency), 0
        self._alone = 0  # requests that want the endpoint to themselves, or have it
        self._is_down = False
        self._setbacks = 0  # since the last answer
        self._last_answer = 0.0
        # Requests are numbered as they are sent. These are the numbers at which each thing last happened.
        self._sent = self._slowed = self._seen_up = self._seen_down = 0

    def begin(self, hello: Callable[[], T]) -> T:
        """The first answer. A server that has never given one may not exist, so it gets few tries."""
        return self._greeted(hello, self._retries)

    def send(self, request: Callable[[], T], hello: Callable[[], object]) -> T:
        """Raises the request's Fault only if the server answers `hello` meanwhile, or goes down at each try.

        Otherwise it raises Unavailable.
        """
        from flashgcg import scheduler

        failures, outages, since, began = 0, 0, None, scheduler.clock()
        while True:
            # The last try has no company, in case the others' load is what it fails of. Nor has one that
            # met two outages, in case it or another of those requests is what brings the server down.
            with self._place(alone=0 < failures == self._retries or outages >= 2):
                scheduler.set_clock(began)  # or a server's bad minute would use up a budget of seconds
                number = self._number()
                try:
                    answer = request()
                except Fault as error:
                    fault = error
                else:
                    self._speed_up()
                    return answer
                since = time.monotonic() if since is None else since
                if fault.is_busy or (fault.passing and fault.status is None):
                    self._slow_down(number)
                if fault.is_busy or fault.wait is not None:
                    self._hold_all(fault)
                is_own = not fault.is_busy and self._stayed_up(number, hello)
            if not (is_own or fault.is_busy):  # the server was down, and is up again
                outages, since = outages + 1, None
                if outages - 2 >= max(_FEWEST_CRASHES, self._retries):
                    raise Fault(
                        f"The server went down each of the {outages} times that it got this request. "
                        "Check its log."
                    ) from fault
            elif not is_own:
                if self._has_waited_enough(max(since, self._last_answer)):
                    raise Unavailable(fault, of_greeting=False)
            elif fault.passing and failures < self._retries:
                _sleep(_backoff(failures))
                failures, since = failures + 1, None
            else:
                raise fault
            charge(retries=1)

    @contextmanager
    def _place(self, alone: bool) -> Iterator[None]:
        from flashgcg import scheduler

        def is_free() -> bool:
            if alone:
                return not self._open
            return self._open < int(self._places) and not (self._alone or self._is_down)

        self._alone += alone
        try:
            scheduler.until(is_free)
            while self._sat_out_pause():
                scheduler.until(is_free)
            self._open += 1
            try:
                yield
            finally:
                self._open -= 1
        finally:
            self._alone -= alone

    def _sat_out_pause(self) -> bool:
        if (left := self._pause.until - time.monotonic()) > 0:
            _sleep(left)
        return left > 0

    def _number(self) -> int:
        self._sent += 1
        return self._sent

    def _speed_up(self) -> None:
        self._places = min(self._most, self._places + 0.5)
        self._setbacks, self._last_answer = 0, time.monotonic()

    def _slow_down(self, number: int) -> None:
        """Requests that were open together count as one setback."""
        if number > self._slowed:
            self._places, self._slowed = max(1.0, self._places / 2), self._sent
            self._setbacks += 1

    def _hold_all(self, fault: Fault) -> None:
        wait = max(fault.wait or 0, _backoff(max(0, self._setbacks - 1)))
        self._pause.until = max(self._pause.until, time.monotonic() + wait)

    def _has_waited_enough(self, since: float) -> bool:
        return time.monotonic() - since >= _PATIENCE * self._retries

    def _stayed_up(self, number: int, hello: Callable[[], object]) -> bool:
        """Whether no outage was seen since request `number` was sent. It returns once the server is up."""
        from flashgcg import scheduler

        failed = self._sent
        with scheduler.one_of(1, self):  # one greeting speaks for all that failed before it
            if self._seen_up <= failed:
                self._greeted(hello, None)
        return self._seen_down < number

    def _greeted(self, hello: Callable[[], T], retries: int | None) -> T:
        """With `retries`, only a server that says that it is busy is waited for any longer."""
        since, failures = time.monotonic(), 0
        try:
            while True:
                while self._sat_out_pause():
                    pass
                number = self._number()
                try:
                    answer = hello()
                except Fault as fault:
                    is_awaited = retries is None or fault.is_busy
                    is_last = self._has_waited_enough(since) if is_awaited else failures == retries
                    if is_last or not fault.passing:
                        raise Unavailable(fault, of_greeting=True) from None
                    failures += not fault.is_busy
                    if fault.status != _LIMITED:
                        self._is_down, self._seen_down = True, self._sent
                    self._slow_down(number)
                    self._hold_all(fault)
                else:
                    self._seen_up = number
                    return answer
        finally:
            self._is_down = False
