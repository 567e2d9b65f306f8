"""Requests to a server that may be restarting."""

import contextlib
import dataclasses
import ipaddress
import json
import os
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx
from httpx_sse import EventSource
from pydantic import ValidationError

from oarlock import InputError, OarlockError, UnavailableError
from oarlock_server._errors import ErrorReply, from_problem
from oarlock_server._replies import read_reply
from oarlock_server._wire import PREFIX, WARNINGS, adapter

# Seconds of retrying: a server that has never answered is more likely a wrong address.
_FIRST_PATIENCE = 10.0
_PATIENCE = 300.0
_TIMEOUT = httpx.Timeout(120, connect=5)
_DOWNLOAD_TIMEOUT = httpx.Timeout(600, connect=5)  # a pod may have to start first
_STREAM_TIMEOUT = httpx.Timeout(45, connect=5)  # several heartbeats


class Transport:
    """Every request is one that can be repeated, and is until the server answers."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.address = os.environ.get("OARLOCK_SERVER", "").strip().rstrip("/")
        self._token = os.environ.get("OARLOCK_TOKEN", "").strip()
        self._authority = os.environ.get("OARLOCK_CA_FILE") or None
        self._patience = os.environ.get("OARLOCK_RETRY_SECONDS")
        self._warn = warn
        self._answered = False

    def close(self) -> None:
        if http := vars(self).pop("_http", None):
            http.close()

    def call(self, kind: Any, method: str, path: str, **request: Any) -> Any:
        """The reply as a `kind`.

        `request` is the query, and `body`, `file`, `headers`, `deadline` and `quiet`.
        """
        outage = _Outage(self, request.pop("deadline", None))
        while True:
            with outage, self._open(method, path, _TIMEOUT, request) as response:
                content = response.read()
                break
        try:
            return read_reply(kind, content) if kind else None
        except ValidationError:
            raise self._foreign(response) from None

    def stream(self, path: str, **query: Any) -> Iterator[Any]:
        """The data of each `output` message, going on from the last id after an outage."""
        outage, headers, resumable = _Outage(self, None), dict[str, str](), True
        while True:
            request = {**query, "headers": headers}
            with outage, self._open("GET", path, _STREAM_TIMEOUT, request) as response:
                for message in EventSource(response).iter_sse():
                    outage.end()
                    if message.event == "end":
                        return
                    if message.event not in ("output", "error"):
                        continue  # a later server's
                    data = message.json()
                    if message.event == "error":
                        raise from_problem(adapter(ErrorReply).validate_python(data).error)
                    resumable = bool(message.id)
                    headers["last-event-id"] = message.id
                    yield data
                raise httpx.ReadError("the stream ended early")
            if not resumable:
                raise UnavailableError(f"{self.address} went away in mid-reply; try again")

    def download(self, path: str, /, **query: Any) -> Iterator[bytes]:
        """A reply as it arrives. Once it has begun, it cannot be tried again."""
        outage = _Outage(self, None)
        while True:
            with outage, self._open("GET", path, _DOWNLOAD_TIMEOUT, query) as response:
                try:
                    yield from response.iter_bytes()
                except httpx.RequestError:
                    raise UnavailableError(
                        f"{self.address} broke off its reply; try again"
                    ) from None
                return

    @contextlib.contextmanager
    def _open(
        self, method: str, path: str, timeout: httpx.Timeout, request: Mapping[str, Any]
    ) -> Iterator[httpx.Response]:
        query = {key: value for key, value in request.items() if value is not None}
        headers, content = dict(query.pop("headers", {})), None
        quiet = query.pop("quiet", False)
        with contextlib.ExitStack() as stack:
            if "body" in query:
                headers["content-type"] = "application/json"
                content = json.dumps(query.pop("body"), default=_plain).encode()
            file = (
                stack.enter_context(Path(query.pop("file")).open("rb")) if "file" in query else None
            )
            try:
                response = stack.enter_context(
                    self._http.stream(
                        method,
                        path,
                        params=query,
                        headers=headers,
                        content=file or content,
                        timeout=timeout,
                    )
                )
            except (UnicodeEncodeError, httpx.InvalidURL) as error:
                raise InputError(f"an argument cannot be sent: {error}") from None
            for message in [] if quiet else json.loads(response.headers.get(WARNINGS, "[]")):
                self._warn(message)
            if not response.is_success:
                raise self._refusal(response)
            self._answered = True
            yield response

    def _refusal(self, response: httpx.Response) -> Exception:
        try:
            problem = adapter(ErrorReply).validate_json(response.read()).error
        except ValidationError:
            if response.status_code in (502, 503, 504):  # a proxy, without its server
                return httpx.ConnectError(f"HTTP {response.status_code}")
            return self._foreign(response)
        return from_problem(problem)

    def _foreign(self, response: httpx.Response) -> OarlockError:
        return OarlockError(
            f"{self.address} answered HTTP {response.status_code}, and not as an Oarlock server "
            "does; check $OARLOCK_SERVER"
        )

    def patience(self) -> float:
        if not self._patience:
            return _PATIENCE if self._answered else _FIRST_PATIENCE
        if not self._patience.isdecimal():
            raise InputError("expected a whole number", field="$OARLOCK_RETRY_SECONDS")
        return float(self._patience)

    def warn(self, message: str) -> None:
        self._warn(message)

    @cached_property
    def _http(self) -> httpx.Client:
        try:
            url = httpx.URL(self.address if "://" in self.address else f"http://{self.address}")
        except httpx.InvalidURL:
            url = httpx.URL()
        named = re.fullmatch(r"[\w.:-]+", url.host) and (url.port or 0) <= 65535
        if url.scheme not in ("http", "https") or not named:
            raise InputError("expected an address like https://host:8470", field="$OARLOCK_SERVER")
        if not self._token.isprintable():
            raise InputError("holds a control character; copy it again", field="$OARLOCK_TOKEN")
        try:
            # Loading the system's certificates takes longer than most commands.
            secure = url.scheme == "https" and ssl.create_default_context(cafile=self._authority)
        except OSError as error:
            raise InputError(f"cannot be loaded: {error}", field="$OARLOCK_CA_FILE") from None
        bearer = {b"authorization": os.fsencode(f"Bearer {self._token}")} if self._token else {}
        return httpx.Client(
            base_url=f"{url}{PREFIX}",
            headers=bearer,
            verify=secure,
            trust_env=not _is_loopback(url.host),  # a proxy would see the token, and not the server
            limits=httpx.Limits(max_connections=None),
        )


class _Outage:
    """Swallows a failure to reach the server, after a pause, until patience runs out."""

    def __init__(self, transport: Transport, deadline: float | None) -> None:
        self._transport = transport
        self._deadline = deadline
        self.end()

    def end(self) -> None:
        self._since: float | None = None
        self._said = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        if not isinstance(error, httpx.RequestError):
            return False
        now, transport = time.monotonic(), self._transport
        self._since = self._since or now
        problem = f"cannot reach the server {transport.address}: {error or type(error).__name__}"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise OarlockError(f"{problem}; name its authority in $OARLOCK_CA_FILE") from None
        if now - self._since >= transport.patience():
            raise UnavailableError(problem) from None
        if self._deadline is not None and now >= self._deadline:
            raise TimeoutError(problem) from None
        if now - self._since > 1 and not self._said:
            self._said = True
            transport.warn(f"{problem}; trying again for {transport.patience():.0f}s")
        time.sleep(min(0.05 + (now - self._since) / 4, 2.0))
        return True


def _plain(value: object) -> object:
    """What callers pass beside JSON's own types: `Resources`, paths, fractions."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value):
        return vars(value)
    if hasattr(value, "quantities"):
        return value.quantities()
    return dict(value) if isinstance(value, Mapping) else str(value)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
