"""The host's end of the small process from which supervisors are forked.

Starting an interpreter for each gang would cost more than a short job itself.
"""

import contextlib
import marshal
import os
import select
import subprocess
import sys
import threading
from typing import Any

from oarlock._model.errors import UnavailableError

# Imported rather than run as a script, so that its bytecode is cached.
_MAIN = "import sys; sys.path.append(sys.argv[1]); from standalone import forking; forking.main()"
_TIMEOUT_MS = 120_000


class Launcher:
    """Its process starts on first use, and exits with its standard input."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def launch(self, plan: dict[str, Any]) -> None:
        """Returns once every replica is claimed and has its supervisor."""
        with self._lock:
            try:
                reply = self._ask(marshal.dumps(plan))
            except OSError as error:
                reply = str(error)
            if reply != "ok":
                self._end()
                raise UnavailableError(f"cannot start the replicas' supervisors: {reply}")

    def close(self) -> None:
        with self._lock:
            self._end()

    def _ask(self, plan: bytes) -> str:
        if self._process is None or self._process.poll() is not None:
            self._end()
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _MAIN, os.path.dirname(__file__)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                cwd="/",
            )
        plans, replies = self._process.stdin, self._process.stdout
        assert plans
        assert replies
        plans.write(len(plan).to_bytes(8) + plan)
        plans.flush()
        poll = select.poll()
        poll.register(replies, select.POLLIN)
        reply = os.read(replies.fileno(), 1 << 16) if poll.poll(_TIMEOUT_MS) else b""
        return reply.decode(errors="replace").strip() or "their launcher did not answer"

    def _end(self) -> None:
        if self._process:
            with contextlib.suppress(OSError), self._process:
                self._process.kill()
        self._process = None
