"""Calls `_remote.server` on the login node, which it sends there and starts when needed."""

import base64
import contextlib
import itertools
import json
import logging
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self

from oarlock import OarlockError, UnavailableError
from oarlock_slurm._plan import agent_archive
from oarlock_slurm._remote.records import MARK
from oarlock_slurm._ssh import Ssh

_log = logging.getLogger(__name__)
_ANSWER_SECONDS = 55
_TRANSFER_SECONDS = 120
_RETRY_SECONDS = 2.0
# Any login shell can run this. It speaks first, as start-up files may read standard input.
_FIRST = f'import sys; print("{MARK.decode()}{{}}", flush=True); exec(sys.stdin.buffer.readline())'
_SECOND = (
    "import base64, tempfile; assert sys.version_info >= (3, 6), 'Python 3.6 or later is needed'; "
    "f = tempfile.NamedTemporaryFile(); f.write(base64.b64decode({!r})); f.flush(); "
    "sys.path.insert(0, f.name); from remote import server; f.close(); server.{}()\n"
)


class LoginNode:
    """Calls may overlap. Each raises `UnavailableError` if it is worth repeating."""

    def __init__(self, ssh: Ssh | None, python: str) -> None:
        self._ssh, self._python = ssh, python
        self._lock = threading.Lock()
        self._session: _Session | None = None
        self._problem, self._retry_at = "", 0.0

    def call(self, method: str, **arguments: object) -> Any:
        with self._lock:
            if not (self._session and self._session.open):
                self._session = self._start()
            session = self._session
        if method not in ("read", "run_script"):
            _log.debug("asking the login node: %s", method)
        return _result(session.ask(method, arguments))

    def transfer(
        self, method: str, pieces: Iterable[bytes] | None = None, **arguments: object
    ) -> Iterator[bytes]:
        """A call that sends or yields much data. It has its own channel, so others go on."""
        command, host = self._command()
        with _Transfer(command, host) as transfer:
            transfer.reply()
            transfer.write(_bootstrap("transfer") + _request(0, method, arguments))
            if pieces is not None:
                for piece in itertools.chain(filter(None, pieces), [b""]):
                    if not transfer.write(b"%d\n%b" % (len(piece), piece)):
                        break
            while "size" in (reply := transfer.reply()):
                yield transfer.read(reply["size"])
            _result(reply)

    def python(self, *arguments: str) -> list[str]:
        """The command that runs the login node's Python, on a channel of its own."""
        if not self._ssh:
            return [sys.executable, "-IS", *arguments]
        self._ssh.connect()
        return self._ssh.command(shlex.join([self._python, "-IS", *arguments]))

    def _command(self) -> tuple[list[str], str]:
        return self.python("-c", _FIRST), self._ssh.host if self._ssh else "this machine"

    def _start(self) -> "_Session":
        if time.monotonic() < self._retry_at:  # or each job would wait for its own timeout
            raise UnavailableError(self._problem)
        try:
            return _Session(*self._command())
        except UnavailableError as error:
            self._problem, self._retry_at = str(error), time.monotonic() + _RETRY_SECONDS
            raise

    def close(self) -> None:
        if self._session:
            self._session.close()


def _bootstrap(function: str) -> bytes:
    return _SECOND.format(base64.b64encode(agent_archive()), function).encode()


def _request(number: int, method: str, arguments: dict[str, object]) -> bytes:
    line = json.dumps({"id": number, "method": method, "arguments": arguments}, ensure_ascii=False)
    return f"{line}\n".encode("utf-8", "surrogateescape")


def _reply(line: bytes) -> dict[str, Any]:
    return dict(json.loads(line.partition(MARK)[2].decode("utf-8", "surrogateescape")))


def _result(reply: dict[str, Any]) -> Any:
    if "unavailable" in reply:
        raise UnavailableError(reply["unavailable"])
    if "refused" in reply:
        raise OarlockError(reply["refused"])
    return reply["result"]


class _Transfer:
    """Its pipes are sockets, which have a time limit and can be cut off.

    ssh hands them to the shared connection, where they would outlast the ssh that we can kill.
    """

    def __init__(self, command: list[str], host: str) -> None:
        self._cut = f"the copy was cut short, as the connection to {host} was lost; try again"
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_TRANSFER_SECONDS)
        self._reader = self._socket.makefile("rb")
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)  # it clears up after a copy that was cut short
        self._process.kill()
        self._process.wait()

    def write(self, data: bytes) -> bool:
        """False if the other end has stopped reading. Its reply may say why."""
        with contextlib.suppress(OSError):
            self._socket.sendall(data)
            return True
        return False

    def reply(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            for line in self._reader:
                if MARK in line:
                    return _reply(line)
        raise UnavailableError(self._cut)

    def read(self, size: int) -> bytes:
        with contextlib.suppress(OSError):
            if len(data := self._reader.read(size)) == size:
                return data
        raise UnavailableError(self._cut)


class _Session:
    def __init__(self, command: list[str], host: str) -> None:
        self.open = True
        self._host = host
        self._ids = itertools.count()
        self._writing = threading.Lock()
        greeting = Future[dict[str, Any]]()
        self._waiting: dict[int | None, Future[dict[str, Any]]] = {None: greeting}
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        threading.Thread(target=self._listen, daemon=True).start()
        self._exchange(b"", greeting)
        self._send(_bootstrap("main"))

    def ask(self, method: str, arguments: dict[str, object]) -> dict[str, Any]:
        number, future = next(self._ids), Future[dict[str, Any]]()
        self._waiting[number] = future
        return self._exchange(_request(number, method, arguments), future)

    def _exchange(self, data: bytes, future: "Future[dict[str, Any]]") -> dict[str, Any]:
        # A write to a silent host blocks too, so the time limit ends the process.
        watchdog = threading.Timer(_ANSWER_SECONDS, self._process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            self._send(data)
            if not self.open and not future.done():
                raise UnavailableError(f"the connection to {self._host} was lost")
            return future.result(_ANSWER_SECONDS + 1)
        except TimeoutError:
            self.open = False
            raise UnavailableError(f"{self._host} does not answer") from None
        finally:
            watchdog.cancel()

    def _send(self, data: bytes) -> None:
        assert self._process.stdin
        with self._writing, contextlib.suppress(OSError, ValueError):  # `_listen` says why
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._errors, self._process.stdout:
            for line in self._process.stdout:
                with contextlib.suppress(ValueError, KeyError):  # a banner, or a line cut short
                    reply = _reply(line)
                    self._waiting.pop(reply.get("id")).set_result(reply)
            self.open = False
            code = self._process.wait()
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        problem = f"the connection to {self._host} was lost"
        if code in (1, 126, 127):
            problem = f"cannot run Python on {self._host}: {said}; see the runtime's option python"
        for future in [*self._waiting.values()]:
            future.set_exception(UnavailableError(problem))
        self.close()

    def close(self) -> None:
        self.open = False
        self._process.kill()
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
