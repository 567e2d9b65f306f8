"""Runs a command in a pod's container, over the API server's WebSocket protocol."""

import contextlib
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from oarlock import OarlockError, UnavailableError
from oarlock_kubernetes._api import Api, ApiError, failed_webhook
from oarlock_kubernetes._names import POD

if TYPE_CHECKING:
    from websocket import WebSocket

_NOT_PERMITTED = "these credentials may not use pods/{}; apply the plugin's rbac.yaml"
NOT_PERMITTED = _NOT_PERMITTED.format("exec")
# A policy or a webhook chooses its own status, which is 422 or 400 by default.
_ADMISSION = re.compile(r"(AdmissionPolicy|admission webhook) .* denied (the )?request")
_PROTOCOL = "v4.channel.k8s.io"
# The first byte of a message is its channel.
_STDIN, _STDOUT, _STDERR, _STATUS = (bytes([number]) for number in range(4))
_FRAME_BYTES = 1 << 16
_MAX_STDERR = 1 << 12
_MAX_ANSWER = 1 << 20


class CommandError(OarlockError):
    """The command exited with `code`, or could not be started if that is None."""

    def __init__(self, code: int | None, stderr: str) -> None:
        super().__init__(" ".join(stderr.split())[-300:] or f"it exited with code {code}")
        self.code = code
        self.stderr = stderr


@dataclass(frozen=True)
class Container:
    """`silence` is how long a command may print nothing before its connection counts as dead."""

    api: Api
    pod: str
    name: str
    silence: float = 120.0

    def sh(self, script: str, *arguments: str, stdin: Iterable[bytes] | None = None) -> str:
        """What a short script prints."""
        answer = bytearray()
        for chunk in self.stream(["/bin/sh", "-c", script, "oarlock", *arguments], stdin):
            answer += chunk
            del answer[:-_MAX_ANSWER]
        return answer.decode(errors="replace")

    def stream(
        self, command: Sequence[str], stdin: Iterable[bytes] | None = None
    ) -> Iterator[bytes]:
        """The command's output, once `stdin` is sent. This protocol cannot close its input.

        Raises:
            UnavailableError: The connection was cut, so the output is not whole.
            CommandError: It failed.
        """
        import websocket

        query = {"command": command, "stdout": "true", "stderr": "true"}
        query |= {} if stdin is None else {"stdin": "true"}
        try:
            with _closing(self.connect("exec", query, [_PROTOCOL])) as link:
                # If it has ended early, its own words say more than the broken pipe.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    for chunk in stdin or ():
                        for start in range(0, len(chunk), _FRAME_BYTES):
                            link.send_binary(_STDIN + chunk[start : start + _FRAME_BYTES])
                yield from self._output(link)
        except (websocket.WebSocketException, OSError) as error:
            raise UnavailableError(f"lost the connection to pod {self.pod}: {error}") from None

    def _output(self, link: "WebSocket") -> Iterator[bytes]:
        stderr = b""
        while isinstance(message := link.recv(), bytes):
            channel, data = message[:1], message[1:]
            if channel == _STDOUT and data:
                yield data
            elif channel == _STDERR:
                stderr = (stderr + data)[-_MAX_STDERR:]
            elif channel == _STATUS and data:
                return check_status(json.loads(data), stderr.decode(errors="replace"))
        raise ConnectionError("it was closed before the command had ended")

    def connect(
        self, subresource: str, query: Mapping[str, object], protocols: Sequence[str]
    ) -> "WebSocket":
        import websocket

        query = {"container": self.name, **query}
        path = f"{self.api.path(POD, self.pod)}/{subresource}?{urlencode(query, doseq=True)}"
        for pause in (0.1, 0.5, None):
            url, options = self.api.websocket(path)
            try:
                link = websocket.create_connection(
                    url,
                    min(self.silence, self.api.timeout),
                    subprotocols=[*protocols],
                    suppress_origin=True,
                    redirect_limit=0,
                    **options,
                )
            except websocket.WebSocketBadStatusException as error:
                status, said = error.status_code, _message(error.resp_body)
                if _ADMISSION.search(said):
                    raise ApiError(
                        403, f"the cluster forbids pods/{subresource} ({said})"
                    ) from None
                if status == 403:
                    raise ApiError(403, f"{_NOT_PERMITTED.format(subresource)} ({said})") from None
                if pause is None or status not in (401, 429):
                    why = failed_webhook(said) or said
                    raise UnavailableError(f"cannot reach pod {self.pod}: {why}") from None
                if status == 401:  # an ordinary request renews the login, or says how to
                    self.api.request("GET", "/api")
                time.sleep(pause)
            else:
                break
        link.settimeout(self.silence)
        return link


@contextlib.contextmanager
def _closing(link: "WebSocket") -> Iterator["WebSocket"]:
    try:
        yield link
    finally:
        # A polite close would first read all that is left.
        link.shutdown()  # type: ignore[no-untyped-call, unused-ignore]


def check_status(status: dict[str, object], stderr: str) -> None:
    if status.get("status") == "Success":
        return
    details = status.get("details")
    for cause in details.get("causes", ()) if isinstance(details, dict) else ():
        if cause.get("reason") == "ExitCode":
            raise CommandError(int(cause["message"]), stderr)
    raise CommandError(None, str(status.get("message", "")))


def _message(body: object) -> str:
    text = body.decode(errors="replace") if isinstance(body, bytes) else str(body or "no reason")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        text = str(json.loads(text)["message"])
    return text[:300].strip()
