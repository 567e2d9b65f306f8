"""Commands in a running pod, and the two ways to give its own command input."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from oarlock import OarlockError, PodProcess, UnavailableError
from oarlock_kubernetes import _inside_scripts as scripts
from oarlock_kubernetes import _states as states
from oarlock_kubernetes._exec import CommandError, Container, check_status
from oarlock_kubernetes._logs import LogCopy
from oarlock_kubernetes._names import POD
from oarlock_kubernetes._streams import STATUS, STDERR, STDOUT, Stream

_SHELL = "/bin/sh"
_END_OF_FILE = b"\x04"
_KILLED = 128 + 9
_PIECE_BYTES = 1 << 20
_PATIENCE_SECONDS = 5.0
_CANNOT_RUN = {
    "executable file not found": (127, "No such file or directory"),
    "no such file or directory": (127, "No such file or directory"),
    "permission denied": (126, "Permission denied"),
}


class Command(PodProcess):
    """With a `shell`, it runs under `scripts.ENTER`, and so can be hung up on."""

    def __init__(
        self,
        container: Container,
        words: Sequence[str],
        terminal: tuple[int, int] | None,
        *,
        shell: bool,
    ) -> None:
        self._container, self._terminal = container, terminal
        self._mark = os.urandom(8).hex() if shell else ""
        if shell:
            size = "rows {} cols {}".format(*terminal) if terminal else ""
            words = [_SHELL, "-c", scripts.ENTER, "oarlock", self._mark, size, *words]
        self._program = words[0]
        self._ended, self._closing = threading.Event(), threading.Lock()
        self._problem = ""
        last = "tty" if terminal else "stderr"
        query = {"command": words, **dict.fromkeys(("stdin", "stdout", last), "true")}
        self._stream = Stream(container, "exec", query)
        self._framed = shell and not (terminal or self._stream.can_close_input)
        if terminal:
            self._stream.resize(*terminal)
        elif shell:
            self._stream.write(b"framed\n" if self._framed else b"\n")

    def read(self) -> tuple[int, bytes] | None:
        if self.exit_code is not None:
            return None
        try:
            channel, data = self._stream.receive()
        except OarlockError as error:
            raise OarlockError(self._problem) if self._problem else error from None
        if channel != STATUS:
            return channel, data
        self._ended.set()
        if self._problem:
            raise OarlockError(self._problem)
        try:
            check_status(json.loads(data), "")
        except CommandError as error:
            if error.code is None:
                return self._never_started(error.stderr)
            self.exit_code = error.code
        else:
            self.exit_code = 0
        return None

    def write(self, data: bytes) -> None:
        self._stream.write(_framed(data) if self._framed else data)

    def close_input(self) -> None:
        if self._terminal:
            self._stream.write(_END_OF_FILE)
        elif self._framed:
            self._stream.write(b"0\n")
        elif self._stream.can_close_input:
            self._stream.close_input()
        elif not self._ended.wait(_PATIENCE_SECONDS):
            self._problem = (
                "before Kubernetes 1.30, a command in an image with no shell cannot be told that "
                "its input has ended; run it from a terminal"
            )
            self.close()

    def resize(self, rows: int, columns: int) -> None:
        if self._terminal:
            self._stream.resize(rows, columns)

    def close(self) -> None:
        if not self._closing.acquire(blocking=False):
            return
        if not self._ended.is_set():
            self._problem = self._problem or "the command was hung up on"
            if self._mark:  # first, or it would take the input so far for all
                with contextlib.suppress(OarlockError):
                    container = replace(self._container, silence=_PATIENCE_SECONDS)
                    container.sh(scripts.HANG_UP, self._mark)
        self._ended.set()
        self._stream.close()

    def _never_started(self, why: str) -> tuple[int, bytes]:
        pod = self._container.pod
        for words, (code, said) in _CANNOT_RUN.items():
            if words in why and 'exec: "' in why:
                if self._program == _SHELL:
                    raise OarlockError(f"the image of pod {pod} has no {_SHELL}")
                self.exit_code = code
                return STDERR, f"oarlock: cannot run {self._program}: {said}\n".encode()
        raise UnavailableError(f"cannot run a command in pod {pod}: {why[-300:]}")


class Pipe(PodProcess):
    """Feeds the supervisor's FIFO. Input comes in pieces, so that the pod knows if it is whole."""

    def __init__(self, container: Container) -> None:
        words = [_SHELL, "-c", f'export OARLOCK_EXEC=input; exec {_SHELL} -c "$0"', scripts.FEED]
        query = {"command": words, "stdin": "true", "stdout": "true"}
        self._stream = Stream(container, "exec", query)

    def read(self) -> None:
        while self.exit_code is None:
            channel, data = self._stream.receive()
            try:
                if channel == STATUS:
                    check_status(json.loads(data), "")
                    self.exit_code = 0
            except CommandError as error:
                if error.code == scripts.TAKEN_CODE:
                    raise OarlockError("its input has been closed already") from None
                if error.code != _KILLED:  # as all is when the container ends
                    raise UnavailableError(f"cannot write to its input: {error}") from None
                self.exit_code = 0

    def write(self, data: bytes) -> None:
        self._stream.write(_framed(data))

    def close_input(self) -> None:
        self._stream.write(b"0\n")

    def resize(self, rows: int, columns: int) -> None:
        """It has no terminal."""

    def close(self) -> None:
        self._stream.close()


class Terminal(PodProcess):
    """The container's own. Meanwhile this writes its log, as the cluster's has no partial lines."""

    def __init__(self, container: Container, size: tuple[int, int], log: LogCopy) -> None:
        self._container, self._log = container, log
        self._held = contextlib.ExitStack()
        log.mark("started")
        with contextlib.ExitStack() as held:
            if not held.enter_context(log.writing(_PATIENCE_SECONDS)):
                raise UnavailableError("its terminal is in use")
            log.copy(container.api, follow=None)
            query = dict.fromkeys(("stdin", "stdout", "tty"), "true")
            self._stream = Stream(container, "attach", query)
            self._held = held.pop_all()
        greeting = "{} {}\n".format(*size).encode()
        self._echo = greeting.replace(b"\n", b"\r\n")
        self._stream.write(greeting)

    def read(self) -> None:
        if self.exit_code is not None:
            return
        with self._held:
            while (found := self._stream.receive())[0] == STDOUT:
                if self._echo.startswith(data := found[1]):
                    self._echo = self._echo.removeprefix(data)
                    continue
                data, self._echo = data.removeprefix(self._echo), b""
                try:
                    self._log.append(data)
                except OSError as error:
                    raise OarlockError(f"cannot save its log: {error}") from None
            check_status(json.loads(found[1]), "")
            self._await_exit()
            self._log.mark("complete")
            self.exit_code = 0

    def write(self, data: bytes) -> None:
        self._stream.write(data)

    def close_input(self) -> None:
        self._stream.write(_END_OF_FILE)

    def resize(self, rows: int, columns: int) -> None:
        self._stream.resize(rows, columns)

    def close(self) -> None:
        """A shell or debugger is told that nobody types any more, and does not linger."""
        typing = threading.Thread(target=self.close_input, daemon=True)
        typing.start()
        typing.join(1.0)
        self._stream.close()
        self._held.close()

    def _await_exit(self) -> None:
        """The stream ends in the same way when a kubelet tires of it."""
        api, name = self._container.api, self._container.pod
        deadline = time.monotonic() + 6 * _PATIENCE_SECONDS
        while pod := api.request("GET", api.path(POD, name), missing_ok=True):
            if states.has_exited(pod):
                return
            if time.monotonic() > deadline:
                raise UnavailableError(f"the cluster has closed the terminal of pod {name}")
            time.sleep(0.2)


def _framed(data: bytes) -> bytes:
    pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
    return b"".join(b"%d\n%s" % (len(piece), piece) for piece in pieces)
