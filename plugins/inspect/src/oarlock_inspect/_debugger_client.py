"""The side of `oarlock attach` that talks to a waiting debugger."""

import threading

from oarlock import Client
from oarlock_inspect._session_client import SessionProcess

# No UTF-8 text holds this byte. The debugger sends it when asked, and when it lets the rank go.
_ANSWERED = b"\xff"
_ASK = rb'!__import__("os").write(__import__("sys").stdout.fileno(), b"\xff") and None' + b"\n"


class DebuggerSession(SessionProcess):
    """If the commands are `piped`, their end waits until the debugger has answered them."""

    def __init__(
        self, client: Client, job: str, *, replica: str | None, rank: int | None, piped: bool
    ) -> None:
        super().__init__(client, job, kind="debugger", replica=replica, rank=rank)
        self._piped = piped
        self._line_ended = True
        self._answered = threading.Event()

    def read(self) -> tuple[int, bytes] | None:
        found = super().read()
        if found and _ANSWERED in found[1]:
            self._answered.set()
            return found[0], found[1].replace(_ANSWERED, b"")
        return found

    def write(self, data: bytes) -> None:
        self._line_ended = data.endswith(b"\n")
        super().write(data)

    def close_input(self) -> None:
        if not self._line_ended:  # an empty line would repeat the last command
            self.write(b"\n")
        if self._piped:
            self.write(_ASK)
            self._answered.wait()
        super().close_input()
