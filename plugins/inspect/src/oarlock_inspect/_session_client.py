"""A command in a replica, reached through a `Client`, and so through a server if there is one."""

import base64
import contextlib
import os
import threading
from collections import deque
from typing import Any

from oarlock import Client, OarlockError, PodProcess

_BLOCK = 256 << 10
_KEEP_ALIVE_SECONDS = 15


class SessionProcess(PodProcess):
    """`arguments` are those of the verb `exec-open`. `name` says what it has reached."""

    def __init__(self, client: Client, job: str, **arguments: Any) -> None:
        self._client = client
        self._keys = {"job": job, "session": os.urandom(16).hex()}
        self._pieces: deque[tuple[int, bytes]] = deque()
        self._read = self._written = 0
        self._code: int | None = None
        self._closed = threading.Event()
        self.name: str = self._call("exec-open", **arguments)["name"]
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def read(self) -> tuple[int, bytes] | None:
        while not self._pieces and self._code is None:
            reply = self._call("exec-read", start=self._read)
            self._pieces += ((stream, base64.b64decode(data)) for stream, data in reply["output"])
            self._read += len(reply["output"])
            self._code = reply["exit_code"]
        if self._pieces:
            return self._pieces.popleft()
        self.exit_code = self._code
        return None

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _BLOCK):
            self._write(data=base64.b64encode(data[start : start + _BLOCK]).decode())

    def close_input(self) -> None:
        self._write(end=True)

    def resize(self, rows: int, columns: int) -> None:
        with contextlib.suppress(OarlockError):
            self._call("exec-write", terminal=(rows, columns))

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OarlockError):
            self._call("exec-close")

    def _write(self, **arguments: Any) -> None:
        self._written += 1
        while not self._call("exec-write", number=self._written, **arguments):
            pass  # the call itself has waited

    def _keep_alive(self) -> None:
        """While nobody reads, as when a pager holds up the output."""
        while not self._closed.wait(_KEEP_ALIVE_SECONDS):
            with contextlib.suppress(OarlockError):
                self._call("exec-write")

    def _call(self, verb: str, **arguments: Any) -> Any:
        return self._client.call(verb, **self._keys, **arguments)
