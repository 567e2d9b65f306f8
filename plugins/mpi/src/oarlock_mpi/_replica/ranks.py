"""A replica's ranks, as its node sees them: their output, their failures, and their stop."""

import array
import contextlib
import json
import os
import re
import signal
import socket
import threading
import time
from typing import Any

from oarlock_mpi._replica.job import NESTED
from oarlock_mpi._replica.output import Output, copy_outputs
from oarlock_mpi._replica.processes import terminate
from oarlock_mpi.rsh._tree import kill_tree, shell_status
from oarlock_mpi.rsh._wire import in_background, own_name

_TAIL_LINES = 40
_ABORT = re.compile(r"MPI_ABORT was invoked on|application called MPI_Abort")
_PEER_HAS_GONE = re.compile(
    r"(?i)connection (reset|closed|refused)|broken pipe|MPI\.Exception|MPI_ERR_|Fatal error in"
    r"|MPI_ERRORS_ARE_FATAL"
)
# Rules, and the stack that Open MPI prints at a signal.
_NOISE = re.compile(r"-{20}|\[\S+:\d+\] (\[ ?\d+\] |\*\*\* (Process rec|End of)|Signal|Failing at)")


class Ranks:
    """Each rank's parent connects to a socket in `folder`, which only this user can enter."""

    def __init__(self, folder: str, settings: Any) -> None:
        self.as_ranks = False
        self.started = 0
        self.ends: dict[int, dict[str, Any]] = {}
        self.failed = threading.Event()
        self._folder, self._settings = folder, settings
        self._running: set[int] = set()
        self.connected = 0
        self._stopping = False
        self._changed = threading.Condition()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{folder}/ranks")
        self._listener.listen(socket.SOMAXCONN)
        in_background(self._accept)

    def stop(self) -> None:
        """Give each rank TERM once, and return when all have ended."""
        with self._changed:
            if not self._stopping:
                self._stopping = True
                for pid in self._running:
                    terminate(pid)
            self._changed.wait_for(lambda: not self._running)

    def settle(self) -> None:
        """Wait for the last words of ranks that mpirun has killed."""
        with self._changed:
            self._changed.wait_for(lambda: not self.connected, 10)

    def _accept(self) -> None:
        while True:
            connection = self._listener.accept()[0]
            with self._changed:
                self.connected += 1
                self.started += 1
            in_background(self._serve, connection)

    def _serve(self, connection: socket.socket) -> None:
        fds = array.array("i")
        try:
            with connection, contextlib.suppress(OSError, ValueError):
                for _, _, data in connection.recvmsg(1, socket.CMSG_SPACE(4 * fds.itemsize))[1]:
                    fds.frombytes(data)
                answer = {"as_ranks": self.as_ranks, "warn_signal": self._settings["warn_signal"]}
                connection.sendall(json.dumps(answer).encode() + b"\n")
                self._watch(connection, *fds)
        finally:
            for fd in fds:
                os.close(fd)
            with self._changed:
                self.connected -= 1
                self._changed.notify_all()

    def _watch(self, connection: socket.socket, *fds: int) -> None:
        """`fds` are the rank's errors and where mpirun takes them, and the same for its output."""
        with connection.makefile("rb", 0) as messages:
            facts = json.loads(messages.readline().decode())
            pid, tag = facts["pid"], facts["rank"] if self._settings["tag_output"] else None
            if self.as_ranks:
                outputs = [Output(fds[0], 1, tag)]
            else:
                outputs = [Output(fds[0], fds[1]), Output(fds[2], fds[3])]
            with self._changed:
                self._running.add(pid)
                # A command may call mpirun again, after a failure that it has dealt with.
                self.ends.pop(facts["rank"], None)
                if self._stopping and pid:
                    terminate(pid)
            try:
                copy_outputs(outputs, until=connection.fileno())
                facts.update(json.loads(messages.readline().decode() or "{}"))
                facts["time"] = time.time()
            finally:
                if pid:
                    kill_tree(pid)  # as mpirun does
                for output in outputs:
                    output.drain()
                self._judge(facts, outputs[0].tail())
                with self._changed:
                    self._running.discard(pid)
                    self._changed.notify_all()
            if self._stopping:
                # If mpirun learnt of this end, it would kill the ranks that are still saving.
                messages.readline()

    def _judge(self, facts: Any, output: "list[str]") -> None:
        """`doubt` is higher the likelier it is that another rank's failure caused this end."""
        code, text = facts.get("code"), "\n".join(output)
        doubt = int(bool(_PEER_HAS_GONE.search("\n".join(output[-8:]))))
        if os.path.exists(f"{self._folder}/nested") or "support recursive calls" in text:
            how, code, doubt, output = f"failed: {NESTED}", code or 1, 0, []
        elif "singletons will be started" in text:
            how, code, doubt = "belongs to another MPI than mpirun, so it ran alone", code or 1, 0
        elif _ABORT.search(text) and code != 0:
            how, doubt = "called MPI_Abort", 0
            output = _ABORT.split(text)[0].split("\n")[:-1]
        elif code is None or (facts["stopped"] and shell_status(code) in (0, 130, 137, 143)):
            return
        elif code:
            doubt += 2 * facts["stopped"]
            how = f"exited with code {code}" if code > 0 else f"was killed by {_signal_name(-code)}"
        else:  # it is told only if mpirun fails, and no rank has
            how = "exited first, with code 0, perhaps without calling MPI_Finalize"
        self.ends[facts["rank"]] = {
            "replica": own_name(),
            "message": f"rank {facts['rank']} on {own_name()} {how}",
            "code": code and shell_status(code),
            "output": [line for line in output if not _NOISE.match(line)][-_TAIL_LINES:],
            "order": [doubt, facts.get("time", 0)],
        }
        if code != 0:
            self.failed.set()


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
