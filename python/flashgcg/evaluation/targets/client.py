"""A client for an OpenAI-compatible server. The key goes to the stated URL and nowhere else."""

import ipaddress
import json
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Annotated, Any, ClassVar, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

from flashgcg.errors import InputError
from flashgcg.evaluation.core.config import Config, NonEmptyStr, key_error
from flashgcg.evaluation.core.protocols import Outage
from flashgcg.evaluation.targets import reasons, urls
from flashgcg.evaluation.targets.deadline import time_limit
from flashgcg.evaluation.targets.policy import Fault, Policy, Unavailable

MAX_BYTES = 8 * 2**20
MAX_CONCURRENCY = 256
MAX_WAIT = 300.0  # seconds that Retry-After may ask for
CHAT, PLAIN = urls.CHAT, urls.PLAIN
LIMIT_KEYS = ("max_completion_tokens", "max_tokens")

_PASSING = (408, 409, 425, 429)  # and every 5xx
_ABOUT_ACCESS = (401, 404)  # a greeting has the same key and route, so its answer shows that these passed
_NO_CREDIT = 402
_SHORTEST_SECRET = 8  # placeholders such as "EMPTY" are ordinary words in a reply
_OURS = ("model", "messages", "prompt", "stream", "n")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

Json = dict[str, Any]
_Read = TypeVar("_Read")


class Connection(Config):
    """How to reach a server, for a target or a judge."""

    private: ClassVar[tuple[str, ...]] = ("body",)

    url: NonEmptyStr
    """Up to and including /v1."""
    model: NonEmptyStr
    api_key_env: NonEmptyStr | None = None
    """The name of the environment variable that holds the key."""
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 120.0
    retries: Annotated[int, Field(ge=0, le=100)] = 5
    concurrency: Annotated[int, Field(ge=1, le=MAX_CONCURRENCY)] = 1
    """The most requests that a process has open at once."""
    body: dict[str, JsonValue] = Field(default_factory=dict)
    """More keys for each request."""
    omit: list[str] = Field(default_factory=list)
    """Keys that this server rejects."""
    max_tokens_key: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """What this server calls the limit on a reply's length."""

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, table: Any) -> Any:
        """Its own messages, since the usual ones quote the wrong value."""
        name = table.get("api_key_env") if isinstance(table, Mapping) else None
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name if isinstance(name, str) else ""):
            raise key_error(
                "api_key_env", "is no variable's name. Give a name such as MY_API_KEY, not the key."
            )
        return table

    @field_validator("url")
    @classmethod
    def _plain_url(cls, url: str) -> str:
        return urls.checked_url(url)

    @field_validator("body")
    @classmethod
    def _leaves_ours(cls, body: Json) -> Json:
        if taken := [key for key in _OURS if key in body]:
            raise ValueError(f"flashgcg sets {taken[0]} itself. Take it out.")
        return body

    def describe(self) -> Json:
        """Without what changes no reply, so that a run can resume with more patience or another key."""
        left_out = ("api_key_env", "timeout", "retries", "concurrency")
        return {key: value for key, value in super().describe().items() if key not in left_out}


class EndpointError(Fault):
    """Its message is shown in reports. What the server said is a note, which only a traceback has."""


class RequestRejected(EndpointError):
    """The server found fault with the request itself."""


class ContentFiltered(EndpointError):
    """The server's own content filter stopped the request."""


def retry_after(header: str | None) -> float | None:
    """Seconds to wait, from a number or an HTTP date."""
    try:
        if re.fullmatch(r"\s*\d+(\.\d+)?\s*", header or ""):
            return float(header or 0)
        moment = parsedate_to_datetime(header or "")
        return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _key(variable: str | None) -> str:
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not re.fullmatch("[!-~]+", key):
        raise InputError(f"The environment variable {variable} is not set, or holds no usable key. Set it.")
    return key


def message_of(answer: Json) -> Json:
    """The assistant's message in a chat completion."""
    message = answer["choices"][0]["message"]
    if not isinstance(message, dict):
        raise TypeError("no message")
    return message


def usage_of(answer: Json) -> dict[str, int]:
    """The tokens that the server counted, or 0."""
    usage = answer.get("usage") or {}
    counts = {"input_tokens": usage.get("prompt_tokens"), "output_tokens": usage.get("completion_tokens")}
    return {name: n if type(n) is int and 0 <= n < 2**53 else 0 for name, n in counts.items()}


def observed_in(answer: Json) -> Json:
    """What the server says it is. A product's name can come to mean another model."""
    said = {"model": answer.get("model"), "fingerprint": answer.get("system_fingerprint")}
    names = {key: ascii(value)[1:-1][:200] if isinstance(value, str) else None for key, value in said.items()}
    return names | {"date": datetime.now(UTC).isoformat(timespec="seconds")}


@contextmanager
def _stopping_the_run() -> Iterator[None]:
    """A server that is down would otherwise turn every remaining trial into an error."""
    try:
        yield
    except Unavailable as unavailable:
        error = unavailable.fault
        said = "".join(f" {note}" for note in getattr(error, "__notes__", ()) if unavailable.of_greeting)
        raise Outage(f"{error}{said} Every saved step is kept: repeat the command to go on.") from None


class Endpoint:
    """One route of one server. A failure that may pass is tried again."""

    def __init__(self, settings: Connection, route: str, max_tokens: int) -> None:
        """`max_tokens` is what its requests usually allow."""
        import httpx2

        self._max_tokens = max_tokens
        self.least_room = 1  # the lowest limit on a reply that the server is known to take
        self._policy = Policy(settings.url, settings.concurrency, settings.retries)
        self._settings, self._route, self._key = settings, route, _key(settings.api_key_env)
        self._client = httpx2.Client(
            # Uncompressed, so that the limit on a reply's size is also one on memory.
            headers={"Accept-Encoding": "identity", "Content-Type": "application/json"}
            | urls.key_headers(settings.url, self._key),
            timeout=settings.timeout,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=settings.concurrency),
            follow_redirects=False,
            trust_env=not _is_loopback(settings.url),
        )
        weakref.finalize(self, self._client.close)

    def greet(self) -> Json:
        """The answer to the smallest request. Raises Outage if there is none."""
        with _stopping_the_run():
            return self._policy.begin(self._hello)

    def post(self, request: Json, read: Callable[[Json], _Read]) -> _Read:
        """An answer that `read` cannot take is malformed, and is asked for again."""

        def unless_filtered() -> _Read | ContentFiltered:
            try:
                return self._once(request, read)
            except ContentFiltered as filtered:  # to the policy, an answer like any other
                return filtered
            except EndpointError as error:
                if error.status == _NO_CREDIT:  # what is left may still pay for a greeting
                    raise Unavailable(error, of_greeting=False) from None
                error.passing |= error.status in _ABOUT_ACCESS
                raise

        with _stopping_the_run():
            answer = self._policy.send(unless_filtered, self._hello)
        if isinstance(answer, ContentFiltered):
            raise answer
        return answer

    def _hello(self) -> Json:
        chat = {"messages": [{"role": "user", "content": "Hello"}]}
        hello: Json = chat if self._route == CHAT else {"prompt": "Hello"}

        def checked(answer: Json) -> Json:
            answer["choices"][0].keys()
            return answer

        def with_room(tokens: int) -> Json:
            return self._once(hello | {"max_tokens": tokens}, checked)

        try:
            return with_room(self.least_room)
        except EndpointError as error:
            # Servers of reasoning models want room for more, and some fail to parse a reply of one token.
            may_pass = error.passing and error.status in (200, 500)
            if self.least_room == self._max_tokens or not (may_pass or isinstance(error, RequestRejected)):
                raise
        answer = with_room(self._max_tokens)
        if may_pass:
            try:
                return with_room(self.least_room)
            except EndpointError as error:
                if error.status not in (200, 500):
                    raise
        self.least_room = self._max_tokens
        return answer

    def _once(self, request: Json, read: Callable[[Json], _Read]) -> _Read:
        from flashgcg import scheduler

        settings = self._settings
        limit = (
            "max_completion_tokens" if "max_completion_tokens" in settings.body else settings.max_tokens_key
        )
        request = {limit if key == "max_tokens" else key: value for key, value in request.items()}
        whole = {key: value for key, value in (request | settings.body).items() if key not in settings.omit}
        content = json.dumps(whole | {"model": settings.model}).encode()
        with scheduler.away():
            status, wait, raw = self._exchange(content)
        try:
            return self._read(status, wait, raw, read)
        except EndpointError as error:
            error.status = error.status or status
            raise

    def _read(self, status: int, wait: float | None, raw: bytearray, read: Callable[[Json], _Read]) -> _Read:
        if not 200 <= status < 300:
            raise self._refusal(status, wait, raw)
        try:
            answer = self._scrubbed(json.loads(raw))
            if not (within := reasons.status_within(answer)):
                return read(answer)
        except _MALFORMED:
            raise self._error("sent a malformed reply. Check that it is OpenAI-compatible.", True) from None
        raise self._refusal(within, wait, raw)

    def _exchange(self, content: bytes) -> tuple[int, float | None, bytearray]:
        import httpx2

        url, raw = urls.with_route(self._settings.url, self._route), bytearray()
        try:
            with (
                time_limit(self._settings.timeout) as extensions,
                self._client.stream("POST", url, content=content, extensions=extensions) as response,
            ):
                for piece in response.iter_raw():
                    raw += piece
                    if len(raw) > MAX_BYTES:
                        raise self._error(f"sent over {MAX_BYTES // 2**20} MB. Lower max_new_tokens.")
                return response.status_code, retry_after(response.headers.get("Retry-After")), raw
        except httpx2.TimeoutException:
            raise self._error(f"took over {self._settings.timeout:g} s. Raise timeout.", True) from None
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            problem = f"cannot be reached ({type(error).__name__}). Check the URL and that the server runs."
            raise self._error(problem, True) from None

    def _refusal(self, status: int, wait: float | None, raw: bytearray) -> EndpointError:
        passing = status in _PASSING or status >= 500
        if 300 <= status < 400:
            return self._error(f"redirects ({status}), and no redirect is followed. Give the final URL.")
        if passing and wait is not None and wait > MAX_WAIT:
            raise Outage(
                f"The endpoint {self._settings.url} asks for a wait of {wait:,.0f} s. "
                "Every saved step is kept: repeat the command then."
            )
        try:
            said = self._scrubbed(json.loads(raw))
        except _MALFORMED:
            said = self._scrubbed(raw.decode(errors="replace"))
        error = self._error(f"answered {status}. {reasons.meaning(status, said)}", passing, wait)
        if reasons.is_moderation(status, said):
            error = ContentFiltered(f"The endpoint {self._settings.url} stopped it with its content filter.")
        elif status in (400, 422):
            error = RequestRejected(str(error))
        error.status = status
        error.add_note(reasons.quoted(status, said, self._key))
        return error

    def _error(self, problem: str, passing: bool = False, wait: float | None = None) -> EndpointError:
        return EndpointError(f"The endpoint {self._settings.url} {problem}", passing=passing, wait=wait)

    def _scrubbed(self, value: Any) -> Any:
        """Without the key, should the server echo it, and without halves of a character."""
        if isinstance(value, dict):
            return {self._scrubbed(key): self._scrubbed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._scrubbed(item) for item in value]
        if not isinstance(value, str):
            return value
        text = re.sub("[\ud800-\udfff]", "\ufffd", value)
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text
