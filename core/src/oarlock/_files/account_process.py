"""The processes of `as_account`. They are forked from one parent, as starting Python is slow."""

import builtins
import contextlib
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from oarlock._files import accounts
from oarlock._model.errors import OarlockError, UnavailableError, describe

_SILENT_SECONDS = 1800
_MAIN = "from oarlock._files.account_process import main; main()"


def replies(
    account: str, function: Callable[..., Any], arguments: tuple[object, ...], *, streams: bool
) -> Iterator[Any]:
    request = pickle.dumps((accounts.credentials(account), function, arguments, streams))
    try:
        with _PARENT.fork(function.__module__) as connection:
            connection.send_bytes(request)
            while True:
                if not connection.poll(_SILENT_SECONDS):
                    raise EOFError
                kind, value = connection.recv()
                if kind != "item":
                    break
                yield value
    except (EOFError, ConnectionError):
        raise UnavailableError(f"the process that reads {account}'s files did not answer") from None
    if kind == "error":
        raise value


class _Parent:
    """It starts on first use, and exits when this process does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def fork(self, module: str) -> Connection:
        ours, theirs = socket.socketpair()
        with self._lock, ours, theirs:
            if self._process is None or self._process.poll() is not None:
                self._start()
            socket.send_fds(self._requests, [module.encode().ljust(256)], [theirs.fileno()])
            return Connection(ours.detach())

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                cwd="/",
            )


_PARENT = _Parent()


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while True:
        module, fds, _, _ = socket.recv_fds(requests, 256, 1)
        if not fds:
            return
        with contextlib.suppress(Exception):  # the child reports it
            importlib.import_module(module.decode().strip())
        if not os.fork():
            try:
                requests.close()
                _serve(Connection(fds[0]))
            finally:
                os._exit(0)
        os.close(fds[0])


def _serve(connection: Connection) -> None:
    try:
        (user, group, *groups), function, arguments, streams = connection.recv()
        os.setgroups(groups)
        os.setegid(group)
        # The real id stays root's, so the account can neither stop nor trace this process.
        os.seteuid(user)
        _import_as_root()
        result = function(*arguments)
        for item in result if streams else [result]:
            connection.send(("item", item))
        connection.send(("end", None))
    except (OarlockError, OSError) as error:
        connection.send(("error", error))
    except Exception as error:
        connection.send(("error", OarlockError(describe(error))))


def _import_as_root() -> None:
    """Oarlock may be installed where the account cannot read it."""
    original = builtins.__import__

    def privileged(*arguments: Any, **keys: Any) -> Any:
        before = os.geteuid()
        os.seteuid(0)
        try:
            return original(*arguments, **keys)
        finally:
            os.seteuid(before)

    builtins.__import__ = privileged
