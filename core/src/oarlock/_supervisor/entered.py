"""The host's end of `standalone.entering`."""

import contextlib
import json
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence

from oarlock._contracts.pod_process import PodProcess
from oarlock._model.errors import UnavailableError
from oarlock._supervisor.standalone import frames

_START_SECONDS = 60
_BLOCK = 48 << 10


class Entered(PodProcess):
    """Its pipes are a socket, which can be cut off even if ssh has handed it to another process."""

    def __init__(
        self, program: Sequence[str], command: Sequence[str], terminal: tuple[int, int] | None
    ) -> None:
        self._writing = threading.Lock()
        self._socket, theirs = socket.socketpair()
        self._reader = self._socket.makefile("rb")
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                program,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )
        try:
            self._socket.settimeout(_START_SECONDS)
            self._next()
            self._send(frames.START, json.dumps([[*command], terminal or []]).encode())
            self._next()
            self._socket.settimeout(None)
        except BaseException:
            self.close()
            raise

    def read(self) -> tuple[int, bytes] | None:
        while self.exit_code is None:
            kind, data = self._next()
            if kind == frames.EXIT:
                self.exit_code = int(data)
            elif data:
                return int(kind), data
        return None

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _BLOCK):
            self._send(frames.INPUT, data[start : start + _BLOCK])

    def close_input(self) -> None:
        self._send(frames.CLOSE)

    def resize(self, rows: int, columns: int) -> None:
        self._send(frames.RESIZE, b"%d %d" % (rows, columns))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3)  # it ends what the command left behind
        self._process.kill()
        self._process.wait()
        for resource in (self._reader, self._socket, self._errors):
            resource.close()

    def _send(self, kind: bytes, data: bytes = b"") -> None:
        with self._writing, contextlib.suppress(OSError):  # `read` says why
            self._socket.sendall(frames.encode(kind, data))

    def _next(self) -> tuple[bytes, bytes]:
        said = ""
        with contextlib.suppress(OSError, ValueError):
            for kind, data in map(frames.decode, self._reader):
                if kind == frames.REFUSED:
                    raise UnavailableError(data.decode(errors="replace"))
                if kind:
                    return kind, data
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise UnavailableError(f"the connection to the replica was lost{said and ': '}{said}")
