"""One JSON POST to an extender, within Volcano's limits of time and size."""

import time
import uuid
import weakref
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

import httpx
import msgspec

from oarlock import Manifest, UnavailableError
from oarlock_extender._options import is_loopback
from oarlock_extender._replies import read_reply
from oarlock_extender._verbs import CALLER_HEADER, REASON_HEADER

_Body = TypeVar("_Body")
_MAX_REPLY = 10 << 20
# After a time-out, a path is skipped for this many more: a pass may ask about thousands of nodes.
_BACKOFF_TIMEOUTS = 10


class Answer(NamedTuple, Generic[_Body]):
    body: _Body
    reason: str


class Transport:
    """`address` is the URL without any password, for messages."""

    def __init__(self, url: str, timeout: float, via: str) -> None:
        parts = urlsplit(url)
        self.address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._url = url
        self._timeout = timeout
        self._retry_at: dict[str, float] = {}
        self._client = httpx.Client(
            headers={
                "content-type": "application/json",
                "accept-encoding": "identity",
                CALLER_HEADER: f"{via}/{uuid.uuid4().hex}",
            },
            timeout=timeout,
            trust_env=not is_loopback(parts.hostname or ""),  # as in Go, no proxy for loopback
        )
        weakref.finalize(self, self._client.close)

    def retry_all(self) -> None:
        self._retry_at.clear()

    def ask(self, path: str, request: Manifest, shape: type[_Body]) -> Answer[_Body]:
        content, reason = self.post(path, request)
        try:
            return Answer(read_reply(content, shape), reason)
        except ValueError as error:
            raise self.failure(path, f"sent a bad reply: {error}") from None

    def post(self, path: str, request: Manifest) -> Answer[bytes]:
        late = self.failure(path, f"did not answer within {self._timeout:g}s")
        if time.monotonic() < self._retry_at.get(path, 0):
            raise late
        try:
            return self._exchange(path, msgspec.json.encode(request))
        except (httpx.TimeoutException, TimeoutError):
            self._retry_at[path] = time.monotonic() + _BACKOFF_TIMEOUTS * self._timeout
            raise late from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self.failure(path, f"cannot be reached: {error}") from None

    def failure(self, path: str, problem: str) -> UnavailableError:
        return UnavailableError(f"{self.address}/{path} {problem}")

    def _exchange(self, path: str, request: bytes) -> Answer[bytes]:
        deadline = time.monotonic() + self._timeout
        with self._client.stream("POST", f"{self._url}/{path}", content=request) as response:
            if response.status_code != 200:
                raise self.failure(path, f"answered with status {response.status_code}")
            content = bytearray()
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > _MAX_REPLY:
                    raise self.failure(path, "sent a reply of over 10 MiB")
                if time.monotonic() > deadline:  # httpx times only each read
                    raise TimeoutError
            return Answer(bytes(content), unquote(response.headers.get(REASON_HEADER, "")))
