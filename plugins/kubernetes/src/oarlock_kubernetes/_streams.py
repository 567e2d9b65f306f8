"""A WebSocket to a container that one thread reads while others write."""

import contextlib
import json
import select
import socket
import ssl
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import websocket

from oarlock import UnavailableError

if TYPE_CHECKING:
    from oarlock_kubernetes._exec import Container

V4, V5 = "v4.channel.k8s.io", "v5.channel.k8s.io"
PROTOCOLS = (V5, V4)
STDIN, STDOUT, STDERR, STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_FRAME_BYTES = 1 << 16
# Proxies close a connection that is silent for a minute.
_PING_SECONDS = 20.0
_POLL_MILLISECONDS = 1000
_Result = TypeVar("_Result")


class Stream:
    """`subresource` is `exec` or `attach`. Only the newer protocol `can_close_input`."""

    def __init__(self, container: "Container", subresource: str, query: dict[str, Any]) -> None:
        self._pod = container.pod
        try:
            link: Any = container.connect(subresource, query, PROTOCOLS)
        except (websocket.WebSocketException, OSError) as error:
            raise UnavailableError(f"cannot reach pod {self._pod}: {error}") from None
        self._link, self.can_close_input = link, link.getsubprotocol() == V5
        self._socket = link.sock = _SharedSocket(link.sock)
        self._closed = threading.Event()
        threading.Thread(target=self._ping, daemon=True).start()

    def receive(self) -> tuple[int, bytes]:
        """The next channel that has data, and that data."""
        try:
            while isinstance(message := self._link.recv(), bytes):
                if len(message) > 1 and message[0] in (STDOUT, STDERR, STATUS):
                    return message[0], message[1:]
            why = "it was closed before the command had ended"
        except (websocket.WebSocketException, OSError) as error:
            why = str(error)
        raise UnavailableError(f"lost the connection to pod {self._pod}: {why}")

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _FRAME_BYTES):
            self._send(STDIN, data[start : start + _FRAME_BYTES])

    def close_input(self) -> None:
        self._send(_CLOSE, bytes([STDIN]))

    def resize(self, rows: int, columns: int) -> None:
        self._send(_RESIZE, json.dumps({"Width": columns, "Height": rows}).encode())

    def close(self) -> None:
        self._closed.set()
        self._socket.close()

    def _send(self, channel: int, data: bytes) -> None:
        # The reader finds out whether the command has ended, or the connection is lost.
        with contextlib.suppress(websocket.WebSocketException, OSError):
            self._link.send_binary(bytes([channel]) + data)

    def _ping(self) -> None:
        with contextlib.suppress(websocket.WebSocketException, OSError):
            while not self._closed.wait(_PING_SECONDS):
                self._link.ping()


class _SharedSocket:
    """OpenSSL lets only one thread at a time use a connection, so they wait outside of it."""

    def __init__(self, link: socket.socket) -> None:
        self._link, self._lock = link, threading.Lock()
        link.setblocking(False)

    def gettimeout(self) -> None:
        return None

    def recv(self, size: int) -> bytes:
        return self._when_ready(lambda: self._link.recv(size), select.POLLIN)

    def send(self, data: bytes) -> int:
        return self._when_ready(lambda: self._link.send(data), select.POLLOUT)

    def close(self) -> None:
        with self._lock, self._link, contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def _when_ready(self, call: Callable[[], _Result], event: int) -> _Result:
        while True:
            waiting = select.poll()
            with self._lock:
                try:
                    return call()
                except ssl.SSLWantReadError:
                    waiting.register(self._link, select.POLLIN)
                except ssl.SSLWantWriteError:
                    waiting.register(self._link, select.POLLOUT)
                except BlockingIOError:
                    waiting.register(self._link, event)
            waiting.poll(_POLL_MILLISECONDS)
