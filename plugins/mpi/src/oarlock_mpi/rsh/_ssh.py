"""The programs `rsh`, which takes ssh's command line, and `rshd`."""

import getopt
import signal
import sys
from collections.abc import Mapping, Sequence

from oarlock_mpi.rsh._client import FORWARDED, LOST, Command, forward_signals
from oarlock_mpi.rsh._server import Server
from oarlock_mpi.rsh._wire import RshError

_SSH_OPTIONS = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"


def parse_ssh(arguments: "Sequence[str]") -> "tuple[str, str, bool]":
    """The host, the text for its shell, and whether that gets our input. Options are ignored."""
    try:
        before, words = getopt.getopt(list(arguments), _SSH_OPTIONS)
        after, command = getopt.getopt(words[1:], _SSH_OPTIONS)
    except getopt.GetoptError as error:
        raise RshError(str(error)) from None
    if not words:
        raise RshError("give a host and a command")
    return words[0].rpartition("@")[2], " ".join(command), ("-n", "") not in before + after


def run_as_ssh(
    replica: str, text: str, stdin: bool, env: "Mapping[str, str | None] | None" = None
) -> int:
    argv = ["/bin/sh", "-c", text] if text else ["/bin/sh"]
    early: list[int] = []  # the command may be running before its constructor has returned
    for number in FORWARDED:
        signal.signal(number, lambda received, _: early.append(received))
    command = Command(replica, argv, env=env, stdin=0 if stdin else None)
    forward_signals([command])
    for received in early:
        command.send_signal(received)
    return command.wait()


def rsh_main() -> None:
    if sys.argv[1] == "serve":
        server = Server()
        signal.signal(signal.SIGTERM, lambda *_: server.stop())
        sys.exit(server.wait())
    try:
        sys.exit(run_as_ssh(*parse_ssh(sys.argv[2:])))
    except RshError as error:
        sys.stderr.write(f"oarlock: {error}\n")
        sys.exit(LOST)
