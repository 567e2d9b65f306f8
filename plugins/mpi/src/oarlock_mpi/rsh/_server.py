"""The stand-in for sshd."""

import contextlib
import ipaddress
import json
import os
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from oarlock_mpi.rsh._tree import kill_tree, shell_status, signal_group
from oarlock_mpi.rsh._wire import (
    ANSWER,
    ASK,
    CHUNK,
    EXIT,
    RUN,
    SIGNAL,
    STDERR,
    STDIN,
    STDOUT,
    TAKEN,
    Channel,
    from_wire,
    in_background,
    own_name,
    servers,
    write_all,
)

_PIPE_CHUNKS = 16  # the most that a pipe holds


class Server:
    """Runs commands for callers that know the attempt's secret. It serves from the start.

    It listens on this replica's port: on loopback alone if that is the replica's host, as on a
    local runtime. A command runs in a session of its own, and all that it has started is killed
    if its caller goes away first. It gets TERM at most once.

    Args:
        env: What each command's variables are added to. By default, this process's own.
        requests: Functions by name, for `ask`. Their keyword arguments and results are JSON.
            `exit`, which takes a `code`, is always there; see `wait`.
    """

    def __init__(
        self,
        env: "Mapping[str, str] | None" = None,
        requests: "Mapping[str, Callable[..., Any]] | None" = None,
    ) -> None:
        self.started = 0
        """How many commands callers have asked for."""
        self._name = own_name()
        self._env = {**(os.environ if env is None else env), "OARLOCK_RSH_PYTHON": sys.executable}
        self._requests = {"exit": lambda code: None, **(requests or {})}
        self._sessions: set[_Session] = set()
        self._changed = threading.Condition()
        self._code: int | None = None
        self._listener = _listen(*servers()[self._name])
        in_background(self._accept)

    @property
    def busy(self) -> bool:
        """Whether a command is running."""
        return bool(self._sessions)

    def stop(self, code: int = 128 + signal.SIGTERM) -> None:
        """Take no more commands, and send TERM to those that run. A signal handler may call it."""
        with self._changed:
            self._code = code if self._code is None else self._code
            for session in self._sessions:
                session.signal(signal.SIGTERM)
            self._changed.notify_all()

    def wait(self) -> int:
        """The code of `stop` or of a caller's `exit`, once the last command has ended."""
        with self._changed:
            # In steps, since a signal that lands on another thread would not wake this one.
            while self._code is None or self._sessions:
                self._changed.wait(0.2)
            return self._code

    def _accept(self) -> None:
        while True:
            try:
                in_background(self._serve, self._listener.accept()[0])
            except (OSError, RuntimeError):  # out of files or threads, until a caller leaves
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            channel = Channel(connection, self._name, calling=False)
            with contextlib.closing(channel):
                self._answer(channel)

    def _answer(self, channel: Channel) -> None:
        kind, data = channel.receive()
        request = json.loads(data.decode())
        if kind == RUN:
            self._run(channel, request)
        elif kind == ASK:
            name, arguments = request
            channel.send_json(ANSWER, self._requests[name](**arguments))
            if name == "exit":
                self.stop(arguments["code"])

    def _run(self, channel: Channel, request: Any) -> None:
        with self._changed:
            self.started += 1
            try:
                if self._code is not None:
                    raise ValueError("it is stopping")
                session = _Session(channel, request, self._env)
            except (OSError, ValueError) as error:
                what = from_wire(request["argv"][0])
                channel.send(
                    STDERR, os.fsencode(f"oarlock: cannot run {what} on {self._name}: {error}\n")
                )
                channel.send_json(EXIT, 127 if isinstance(error, FileNotFoundError) else 126)
                return
            self._sessions.add(session)
        try:
            session.run()
        finally:
            with self._changed:
                self._sessions.remove(session)
                self._changed.notify_all()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    if is_loopback(host):
        return _listen_at(host, port)
    try:
        return _listen_at("::", port)
    except OSError:  # no IPv6
        return _listen_at("", port)


def _listen_at(address: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if ":" in address:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    listener.bind((address, port))
    listener.listen(socket.SOMAXCONN)
    return listener


class _Session:
    """One command, and the caller that it runs for."""

    def __init__(self, channel: Channel, request: Any, base: "Mapping[str, str]") -> None:
        self._channel = channel
        self._ended = self._terminated = False
        self._input: queue.Queue[bytes] = queue.Queue()
        env = dict(base)
        for name, value in request["env"].items():
            env.pop(from_wire(name), None)
            env.update({} if value is None else {from_wire(name): from_wire(value)})
        cwd = request["cwd"] and from_wire(request["cwd"])
        if cwd:
            env["PWD"] = os.path.abspath(cwd)
        self._process = subprocess.Popen(
            [from_wire(word) for word in request["argv"]],
            env=env,
            cwd=cwd,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if request["output"] else None,
            stderr=subprocess.PIPE if request["output"] else None,
            start_new_session=True,
        )

    def signal(self, number: int) -> None:
        if not self._ended and not (self._terminated and number == signal.SIGTERM):
            self._terminated |= number == signal.SIGTERM
            signal_group(self._process.pid, number)

    def run(self) -> None:
        ended, ending = os.pipe()
        streams = {STDOUT: self._process.stdout, STDERR: self._process.stderr}
        copiers = [
            in_background(self._copy, kind, stream, ended)
            for kind, stream in streams.items()
            if stream
        ]
        in_background(self._feed)
        listener = in_background(self._obey)
        code = self._process.wait()
        self._ended = True
        os.close(ending)
        for copier in copiers:
            copier.join()
        os.close(ended)
        with contextlib.suppress(OSError):
            self._channel.send_json(EXIT, shell_status(code))
        # Closing first, with input unread, could reset the connection before the status arrives.
        listener.join()

    def _obey(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                kind, data = self._channel.receive()
                if kind == STDIN:
                    self._input.put(data)
                elif kind == SIGNAL:
                    self.signal(getattr(signal, data.decode()))
        self._input.put(b"")
        self._channel.hang_up()
        if not self._ended:
            kill_tree(self._process.pid)

    def _feed(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as stdin:
            for data in iter(self._input.get, b""):
                write_all(stdin.fileno(), data)
                self._channel.send(TAKEN)

    def _copy(self, kind: int, stream: Any, ended: int) -> None:
        """What the command left in the background may hold the pipe, so its end is not awaited."""
        poll, left = select.poll(), _PIPE_CHUNKS
        for fd in (stream.fileno(), ended):
            poll.register(fd, select.POLLIN)
        with contextlib.suppress(OSError), stream:
            while left:
                ready = dict(poll.poll())
                data = stream.read(CHUNK) if stream.fileno() in ready else b""
                if not data:
                    break
                self._channel.send(kind, data)
                left -= ended in ready
