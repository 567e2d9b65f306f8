"""Requests to the API server, for any kind, with plain dictionaries as objects."""

import builtins
import contextlib
import json
import math
import random
import re
import threading
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from oarlock import FrameworkVersion, InputError, Manifest, OarlockError, UnavailableError
from oarlock_kubernetes._kubeconfig import Target
from oarlock_kubernetes._login import Login
from oarlock_kubernetes._names import CONFIG_MAP, EVENT, NODE, POD, SECRET, SERVICE
from oarlock_kubernetes._shells import Shells

if TYPE_CHECKING:
    from oarlock_kubernetes._transport import Transport

PAGE_SIZE = 500
METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
_TRIES = 4
_FIRST_PAUSE = 0.1
_START_UP_SECONDS = 30
_ADMISSION_WEBHOOK = re.compile(r'failed calling webhook "([^"]+)": (?:failed to call webhook: )?')
_CONVERSION_WEBHOOK = re.compile(r"conversion webhook for (.+?) failed: ")


class ApiError(OarlockError):
    """The API server refused a request, with this HTTP `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Line:
    """Lets another thread break a stream whose connection may be dead."""

    reply: Any = None

    def hang_up(self) -> None:
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):  # not open
            self.reply.shutdown()


class Api:
    """Every request that Oarlock makes is safe to repeat, so any of them may be retried."""

    def __init__(self, target: Target, timeout: float) -> None:
        self.target = target
        self.timeout = timeout
        context = (target.server, target.context)
        shells = Shells(target.shells, context, target.shell) if target.shells else None
        self.login = Login(target, timeout, shells)
        self._lock = threading.Lock()
        self._transport: Transport | None = None
        self._quiet_until = 0.0
        # How far the server's clock is ahead of ours, if that is over two seconds.
        self.clock_offset = 0.0
        self._last_down = -math.inf
        # By kind: its plural, and whether it lives in a namespace.
        self._resources = {
            POD: ("pods", True),
            SERVICE: ("services", True),
            CONFIG_MAP: ("configmaps", True),
            SECRET: ("secrets", True),
            EVENT: ("events", True),
            NODE: ("nodes", False),
        }

    def resource(self, kind: FrameworkVersion) -> tuple[str, bool]:
        if kind not in self._resources:
            served = self.request("GET", _prefix(kind), missing_ok=True) or {}
            for entry in served.get("resources", ()):
                if "/" not in entry["name"]:
                    key = FrameworkVersion(entry["kind"], kind.api_version)
                    self._resources[key] = (entry["name"], entry["namespaced"])
        if kind not in self._resources:
            absent = f"{kind.framework} ({kind.api_version})"
            raise InputError(f"the cluster has no {absent}: its CRD is not installed")
        return self._resources[kind]

    def path(self, kind: FrameworkVersion, name: str = "", *, everywhere: bool = False) -> str:
        plural, namespaced = self.resource(kind)
        scope = f"/namespaces/{quote(self.target.namespace, safe='')}"
        scope = scope if namespaced and not everywhere else ""
        return f"{_prefix(kind)}{scope}/{plural}/{quote(name, safe='')}".rstrip("/")

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Mapping[str, object] | None = None,
        *,
        missing_ok: bool = False,
        accept: str = "application/json",
    ) -> Any:
        """The decoded reply; None for a 404 if `missing_ok`."""
        try:
            reply = self._send(method, path, query, body, accept, silence=None)
            return json.loads(reply.data)
        except ApiError as error:
            if missing_ok and error.status == 404:
                return None
            raise
        except ValueError:
            raise self._unreachable("its reply is not JSON") from None

    def stream(
        self, path: str, query: Mapping[str, object], silence: float, line: "Line | None" = None
    ) -> Iterator[bytes]:
        """A reply as it arrives. `silence` seconds without a byte break it, and so can `line`."""
        reply = self._send("GET", path, query, None, "application/json, */*", silence=silence)
        if line:
            line.reply = reply
        return self._chunks(reply)

    def create(
        self, kind: FrameworkVersion, manifest: Manifest, *, brief: bool = False
    ) -> Manifest:
        """The new object, or the one that had its name. `brief` leaves out all but metadata."""
        accept = METADATA_ONLY if brief else "application/json"
        try:
            return dict(self.request("POST", self.path(kind), manifest, accept=accept))
        except ApiError as error:
            # A full quota is reported ahead of a clash of names.
            if error.status not in (403, 409):
                raise
            try:
                return dict(
                    self.request(
                        "GET", self.path(kind, manifest["metadata"]["name"]), accept=accept
                    )
                )
            except ApiError:
                if error.status == 409:
                    raise UnavailableError(str(error)) from None
                raise error from None

    def list(
        self, kind: FrameworkVersion, query: Mapping[str, object], *, everywhere: bool = False
    ) -> tuple[builtins.list[Manifest], str]:
        """Every match, page by page, and the version from which to watch."""
        path, page = self.path(kind, everywhere=everywhere), {"limit": PAGE_SIZE}
        items: builtins.list[Manifest] = []
        while True:
            try:
                reply = self.request("GET", path, query={**query, **page})
            except ApiError as error:
                if error.status != 410 or "continue" not in page:
                    raise
                items, page = [], {}  # the pages expired; one whole list cannot
                continue
            stamp = {"apiVersion": kind.api_version, "kind": kind.framework}
            items += [stamp | item for item in reply.get("items") or ()]
            if not reply["metadata"].get("continue"):
                return items, reply["metadata"]["resourceVersion"]
            page["continue"] = reply["metadata"]["continue"]

    def keep_shell(self) -> str:
        """Log in for a submission. Returns the `shell` of its jobs' target."""
        return self.login.keep_shell(self._user)

    def _user(self) -> object:
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        with contextlib.suppress(ApiError):  # before Kubernetes 1.28
            reply = self.request("POST", f"/apis/{review['apiVersion']}/selfsubjectreviews", review)
            user = reply["status"]["userInfo"]
            return [user.get(key) for key in ("username", "uid", "groups")]
        return None

    def websocket(self, path: str) -> tuple[str, dict[str, Any]]:
        """The address of `path`, and the options with which websocket-client reaches it."""
        return self._connect().websocket(path, self.timeout)

    def close(self) -> None:
        self.login.close()
        with self._lock:
            if self._transport:
                self._transport.close()
            self._transport = None

    def _connect(self) -> "Transport":
        with self._lock:
            if self._transport is None:
                from oarlock_kubernetes._transport import Transport

                self._transport = Transport(self.target, self.login)
            return self._transport

    def _chunks(self, reply: Any) -> Iterator[bytes]:
        try:
            yield from self._connect().chunks(reply)
        except ConnectionError as error:
            raise self._unreachable(str(error)) from None

    def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None,
        body: object,
        accept: str,
        *,
        silence: float | None,
    ) -> Any:
        # A merge patch is the one type that built-in and custom resources both accept.
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": accept, "Content-Type": content, "User-Agent": "oarlock"}
        data = (
            None
            if body is None
            else json.dumps(body, separators=(",", ":"), check_circular=False).encode()
        )
        url = f"{path}?{urlencode(query)}" if query else path
        deadline, ready = time.monotonic() + self.timeout, False
        failure: UnavailableError | None = None
        for tries in range(_TRIES):
            backoff = _FIRST_PAUSE * 2**tries * random.uniform(0.25, 0.75) if tries else 0.0
            pause = max(backoff, self._quiet_until - time.monotonic())
            if time.monotonic() + pause > deadline:
                break
            if pause > 0:
                time.sleep(pause)
            try:
                transport, sent = self._connect(), time.time()
                reply = transport.send(method, url, data, headers, self.timeout, silence=silence)
                if reply.status < 300:
                    if method == "GET":
                        self._compare_clocks(reply.headers.get("Date"), sent)
                    return reply
                problem = _message(b"".join(self._chunks(reply)) if silence else reply.data)
                # A starting server forbids everything, so only a ready one's refusal is final.
                if reply.status == 403 and not ready:
                    failure = self._unreachable(f"it is not ready ({problem})")
                    ready = self._is_ready()
                    continue
            except ConnectionError as error:
                self._last_down, failure = time.monotonic(), self._no_reply(method, error)
                continue
            if reply.status == 401:
                failure = self.login.lapsed("the cluster refuses it")
            elif reply.status == 429 or reply.status >= 500:
                answers = f"it answers {reply.status} ({problem})"
                failure = failed_webhook(problem) or self._unreachable(answers)
                # Asked of one request, the pause is kept by all.
                if (asked := reply.headers.get("Retry-After", "")).isdecimal():
                    self._quiet_until = time.monotonic() + min(float(asked), 300)
            else:
                raise ApiError(reply.status, problem)
        raise failure or self._unreachable("it has asked for fewer requests")

    def _compare_clocks(self, date: str | None, sent: float) -> None:
        """The server stamped its reply, to the second, between `sent` and now."""
        if parts := parsedate_tz(date or ""):
            stamp = mktime_tz(parts)
            least, most = stamp - time.time(), stamp + 1 - sent
            if not least - 2 <= self.clock_offset <= most + 2:
                self.clock_offset = 0.0 if least - 2 <= 0 <= most + 2 else (least + most) / 2

    def _no_reply(self, method: str, error: ConnectionError) -> UnavailableError:
        """The server may wait for a webhook for longer than we wait for the server."""
        from oarlock_kubernetes._transport import NoReplyError

        if method != "GET" and isinstance(error, NoReplyError):
            with contextlib.suppress(ConnectionError):
                self._connect().send("GET", "/readyz", None, {}, min(self.timeout, 5), silence=None)
                slow = f"took over {self.timeout:g} seconds to accept a change"
                why = "an admission webhook may be hanging, which a longer request_timeout shows"
                return UnavailableError(f"the cluster at {self.target.server} {slow}; {why}")
        return self._unreachable(str(error))

    def _is_ready(self) -> bool:
        status = self._connect().send("GET", "/readyz", None, {}, self.timeout, silence=None).status
        if status == 403:  # before its roles are loaded; or for good, on a hardened cluster
            return time.monotonic() > self._last_down + _START_UP_SECONDS
        return bool(status < 500)

    def _unreachable(self, why: str) -> UnavailableError:
        return UnavailableError(f"the cluster at {self.target.server} is unreachable: {why}")


def failed_webhook(message: str) -> UnavailableError | None:
    """If the server's error is that it could not call one."""
    if found := _ADMISSION_WEBHOOK.search(message):
        name = f"admission webhook {found[1]}"
    elif found := _CONVERSION_WEBHOOK.search(message):
        name = f"conversion webhook for {found[1]}"
    else:
        return None
    return UnavailableError(f"the cluster's {name} is down: {message[found.end() :]}")


def _prefix(kind: FrameworkVersion) -> str:
    return f"/apis/{kind.api_version}" if "/" in kind.api_version else f"/api/{kind.api_version}"


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body[:200].decode(errors="replace").strip()
