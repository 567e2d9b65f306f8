"""What a caller and a server say to each other, and how each proves that it knows the secret."""

import contextlib
import hashlib
import hmac
import json
import os
import socket
import struct
import threading
from typing import Any

SECRET_FILE = "rsh-secret"
SERVERS_FILE = "rsh-servers"
HANDSHAKE_SECONDS = 60
CHUNK = 1 << 16
# Each frame is of one of these kinds.
RUN, ASK, ANSWER, STDIN, TAKEN, STDOUT, STDERR, SIGNAL, EXIT = range(9)
_HEADER = struct.Struct("!BI")
_DIGEST_BYTES = 32
_MAX_FRAME = 16 << 20


class RshError(Exception):
    """A replica cannot be reached, or does not know the secret."""


def _read_file(name: str) -> bytes:
    with open(os.path.join(os.environ["OARLOCK_FILES_DIR"], name), "rb") as file:
        return file.read()


def servers() -> "dict[str, tuple[str, int]]":
    """The host and port of each replica that serves, by its name, in the framework's order."""
    rows = map(str.split, _read_file(SERVERS_FILE).decode().splitlines())
    return {name: (host, int(port)) for name, host, port in rows}


def own_name() -> str:
    return f"{os.environ['OARLOCK_ROLE']}-{os.environ['OARLOCK_INDEX']}"


def to_wire(text: str) -> str:
    """Keeps the bytes of an argument or a variable, though the two ends' locales differ."""
    return os.fsencode(text).decode("latin-1")


def from_wire(text: str) -> str:
    return os.fsdecode(text.encode("latin-1"))


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # a launcher may have made a shared pipe non-blocking
            wait_until_ready(fd, writing=True)


def wait_until_ready(fd: int, *, writing: bool = False) -> None:
    import select

    poll = select.poll()
    poll.register(fd, select.POLLOUT if writing else select.POLLIN)
    poll.poll()


def in_background(function: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _sign(key: bytes, message: bytes) -> bytes:
    return hmac.new(key, message, hashlib.sha256).digest()


class Channel:
    """A connection whose ends have both answered a challenge. Each frame is signed and counted.

    The server's name is part of the key, so an answer cannot be passed on to another replica.
    """

    def __init__(self, connection: socket.socket, server: str, *, calling: bool) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._sent = self._received = 0
        connection.settimeout(HANDSHAKE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        mine = os.urandom(_DIGEST_BYTES)
        connection.sendall(mine)
        theirs = self._read(_DIGEST_BYTES)
        challenges = mine + theirs if calling else theirs + mine
        key = _sign(_read_file(SECRET_FILE), challenges + server.encode())
        keys = [_sign(key, b"caller"), _sign(key, b"server")]
        self._own_key, self._their_key = keys if calling else reversed(keys)
        if calling:
            connection.sendall(_sign(self._own_key, b""))
        if not hmac.compare_digest(self._read(_DIGEST_BYTES), _sign(self._their_key, b"")):
            raise ConnectionError("it does not know this attempt's secret")
        if not calling:
            connection.sendall(_sign(self._own_key, b""))
        connection.settimeout(None)

    def send(self, kind: int, data: bytes = b"") -> None:
        frame = _HEADER.pack(kind, len(data)) + data
        with self._lock:
            self._sent += 1
            self._connection.sendall(frame + _sign(self._own_key, b"%d " % self._sent + frame))

    def send_json(self, kind: int, value: Any) -> None:
        self.send(kind, json.dumps(value).encode())

    def receive(self) -> "tuple[int, bytes]":
        header = self._read(_HEADER.size)
        kind, size = _HEADER.unpack(header)
        if size > _MAX_FRAME:
            raise ConnectionError("a message is over 16 MiB")
        data = self._read(size)
        self._received += 1
        expected = _sign(self._their_key, b"%d " % self._received + header + data)
        if not hmac.compare_digest(self._read(_DIGEST_BYTES), expected):
            raise ConnectionError("a message was changed on its way")
        return kind, data

    def hang_up(self) -> None:
        """Unlike `close`, it wakes the threads that use the connection."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._lock:  # or a late `send` could write to the descriptor's next owner
            self._connection.close()

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            more = self._connection.recv(size - len(data))
            if not more:
                raise ConnectionError("it closed the connection")
            data += more
        return bytes(data)
