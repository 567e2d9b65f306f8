"""Runs commands in other replicas, and asks things of their servers."""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from oarlock_mpi.rsh._wire import (
    ASK,
    CHUNK,
    EXIT,
    HANDSHAKE_SECONDS,
    RUN,
    SIGNAL,
    STDERR,
    STDIN,
    STDOUT,
    TAKEN,
    Channel,
    RshError,
    in_background,
    servers,
    to_wire,
    wait_until_ready,
    write_all,
)

LOST = 255  # as with ssh
FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_printing = threading.Lock()


def _call(replica: str, patience: float) -> Channel:
    known, deadline = servers(), time.monotonic() + patience
    if replica not in known:
        raise RshError(f"this job has no host named {replica}")
    while True:
        try:
            connection = socket.create_connection(known[replica], HANDSHAKE_SECONDS)
            break
        except OSError as error:
            if time.monotonic() >= deadline:
                raise RshError(f"cannot reach {replica}: {error}") from None
            time.sleep(0.05)
    try:
        return Channel(connection, replica, calling=True)
    except OSError as error:
        connection.close()
        raise RshError(f"{replica} did not accept this attempt's secret: {error}") from None


def ask(replica: str, request: str, *, patience: float = 0, **arguments: Any) -> Any:
    """The result of one of a `Server`'s `requests`.

    Args:
        patience: For how many seconds to try again, while the replica is not listening.

    Raises:
        RshError: There was no answer.
    """
    with contextlib.closing(_call(replica, patience)) as channel:
        try:
            channel.send_json(ASK, [request, arguments])
            return json.loads(channel.receive()[1].decode())
        except OSError as error:
            raise RshError(f"lost the connection to {replica}: {error}") from None


def print_output(fd: int, data: bytes) -> None:
    with _printing:
        write_all(fd, data)


class Command:
    """A command that is started in a replica. Threads serve it, so many can run at once.

    If this process ends first, the command is killed with all that it has started.

    Args:
        replica: A name from `servers`, such as `worker-1`.
        argv: The program and its arguments. No shell reads them.
        env: Variables to add to the replica's own. None removes one.
        cwd: Its folder; by default the replica's.
        stdin: A file descriptor to feed it from; by default it reads nothing.
        output: Called with 1 or 2 and each piece of that stream, from a thread. By default they
            go to this process's own. With None they go to the log of the replica that it runs in.
        patience: For how many seconds to try again, while the replica is not listening.

    Raises:
        RshError: The replica cannot be reached, or does not accept the secret.
    """

    def __init__(
        self,
        replica: str,
        argv: "Sequence[str]",
        *,
        env: "Mapping[str, str | None] | None" = None,
        cwd: "str | None" = None,
        stdin: "int | None" = None,
        output: "Callable[[int, bytes], object] | None" = print_output,
        patience: float = HANDSHAKE_SECONDS,
    ) -> None:
        self.replica = replica
        self.returncode: int | None = None
        """None while it runs, and then as from `wait`."""
        self._output = output or print_output
        self._taken = threading.Semaphore(0)
        self._channel = _call(replica, patience)
        request = {
            "argv": [to_wire(word) for word in argv],
            "env": {to_wire(name): value and to_wire(value) for name, value in (env or {}).items()},
            "cwd": cwd and to_wire(cwd),
            "output": output is not None,
        }
        with contextlib.suppress(OSError):  # the receiver reports it
            self._channel.send_json(RUN, request)
        self._receiver = in_background(self._receive)
        in_background(self._feed, stdin)

    def wait(self) -> int:
        """Its exit status as a shell gives it, after all its output. 255 if the replica is lost."""
        while self.returncode is None:
            self._receiver.join(0.2)  # a signal that lands on another thread would not wake us
        return self.returncode

    def send_signal(self, number: int) -> None:
        """To the command's process group. It returns at once, and a signal handler may call it."""
        in_background(self._send_signal, signal.Signals(number).name)

    def kill(self) -> None:
        """Hang up, which kills the command and all that it has started."""
        self._output = lambda fd, data: None
        self._channel.hang_up()

    def _send_signal(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(SIGNAL, name.encode())

    def _receive(self) -> None:
        code = LOST
        try:
            while True:
                kind, data = self._channel.receive()
                if kind == EXIT:
                    code = int(data)
                    break
                if kind == TAKEN:
                    self._taken.release()
                elif kind in (STDOUT, STDERR):
                    self._output(1 if kind == STDOUT else 2, data)
        except OSError as error:
            with contextlib.suppress(OSError):
                message = f"oarlock: lost the connection to {self.replica}: {error}\n"
                self._output(2, message.encode())
        finally:
            self._channel.close()
            self.returncode = code
            self._taken.release()

    def _feed(self, fd: "int | None") -> None:
        """A piece at a time, so that input which is not read never holds a signal up."""
        with contextlib.suppress(OSError):
            while fd is not None:
                wait_until_ready(fd)
                data = os.read(fd, CHUNK) if self.returncode is None else b""
                if not data:
                    break
                self._channel.send(STDIN, data)
                self._taken.acquire()
        with contextlib.suppress(OSError):
            self._channel.send(STDIN)


def forward_signals(commands: "Iterable[Command]", numbers: "Iterable[int]" = FORWARDED) -> None:
    """From now on, pass these signals on to the commands. Call it from the main thread."""

    def forward(number: int, _: object) -> None:
        for command in commands:
            command.send_signal(number)

    for number in numbers:
        signal.signal(number, forward)
