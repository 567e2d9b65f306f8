"""How a stub, a parent and a reaper talk. `socket` and `signal` would be slow to import."""

import _socket
import marshal
import os
from typing import Any

PARENT_VARIABLE = "OARLOCK_PRELOAD_PARENT"
MAX_DESCRIPTORS = 250
STACK_SIGNAL = 57  # makes a parent that is still importing print its stack, and die


def connect(name: str) -> "_socket.socket | None":
    """None if nobody listens there."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(f"\0oarlock-{name}")
    except ConnectionRefusedError:
        connection.close()
        return None
    if not is_own_user(connection):
        connection.close()
        raise PermissionError("another user holds its socket")
    return connection


def is_own_user(connection: _socket.socket) -> bool:
    peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return memoryview(peer).cast("I")[1] == os.geteuid()


def as_socket(fd: int) -> _socket.socket:
    return _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)


def send_descriptors(connection: _socket.socket, head: bytes, fds: "list[int]") -> None:
    rights = memoryview(bytearray(4 * len(fds))).cast("i")
    for index, fd in enumerate(fds):
        rights[index] = fd
    connection.sendmsg([head], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])


def send_request(connection: _socket.socket, request: Any, fds: "list[int]") -> None:
    data = marshal.dumps(request)
    send_descriptors(connection, len(data).to_bytes(4, "big"), fds)
    connection.sendall(data)


def receive_request(connection: _socket.socket) -> "tuple[Any, list[int]]":
    head, rights, _, _ = connection.recvmsg(4, _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS))
    size, data = int.from_bytes(head, "big"), b""
    while len(data) < size:
        data += connection.recv(size - len(data)) or _cut_short()
    return marshal.loads(data), [*memoryview(rights[0][2]).cast("i")]


def _cut_short() -> bytes:
    raise EOFError


def receive(connection: _socket.socket, size: int = 1 << 16) -> bytes:
    """Empty once the other side has gone, however it went."""
    try:
        return connection.recv(size)
    except ConnectionError:
        return b""


def tell(connection: _socket.socket, data: bytes) -> None:
    try:
        connection.sendall(data, _socket.MSG_NOSIGNAL)
    except OSError:
        pass


def say(text: str) -> None:
    try:
        os.write(2, f"{text}\n".encode("utf-8", "backslashreplace"))
    except OSError:
        pass


def name_process(name: bytes) -> None:
    """`oarlock stack` leaves out those whose names start with `oarlock`."""
    try:
        with open("/proc/self/comm", "wb", buffering=0) as file:
            file.write(name)
    except OSError:
        pass
