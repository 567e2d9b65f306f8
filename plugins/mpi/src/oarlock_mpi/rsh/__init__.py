"""A stand-in for ssh and sshd among the replicas of one attempt, for any framework.

A `Server` runs commands in its replica, but only for a caller that proves that it knows the
attempt's secret. The secret stays in a file: it is in no command, variable or message.
Traffic is signed, but not encrypted.

In the framework, give each role that serves the port `PORT`, and ship `files`:

    roles = {"node": Role(ports=[rsh.PORT])}

    def replica_files(self, replica):
        return {**rsh.files(replica, replica.peers["node"]), "mine.py": ...}

The replicas then find these in `$OARLOCK_FILES_DIR`. They need Python 3.6 or later.

- `rshd`, a program that serves until it gets TERM, or a caller asks it to `exit`.
- `rsh [SSH OPTIONS] REPLICA WORDS...`, a program that behaves as ssh does.
- `oarlock_rsh.py`, a module with the names below, less `files`. Code beside it can use it so:

    if TYPE_CHECKING:
        from oarlock_mpi import rsh
    else:
        import oarlock_rsh as rsh

    server = rsh.Server()  # listens, and serves from threads
    tasks = [
        rsh.Command(name, ["python", "x.py"], env={"TASK": str(n)}, cwd="/data")
        for n, name in enumerate(rsh.servers())
    ]
    rsh.forward_signals(tasks)
    codes = [task.wait() for task in tasks]
    for name in rsh.servers():
        rsh.ask(name, "exit", code=0)
    sys.exit(server.wait())
"""

from collections.abc import Sequence

from oarlock import Replica
from oarlock_mpi._bundle import RSH, bundle, python_script
from oarlock_mpi.rsh._client import Command, ask, forward_signals
from oarlock_mpi.rsh._server import Server
from oarlock_mpi.rsh._wire import SECRET_FILE, SERVERS_FILE, RshError, servers

__all__ = ["PORT", "Command", "RshError", "Server", "ask", "files", "forward_signals", "servers"]

PORT = "rsh"
"""The name of the port that a replica needs in order to run a `Server`."""
_MAIN = '\nif __name__ == "__main__":\n    rsh_main()\n'


def files(replica: Replica, serving: Sequence[Replica]) -> dict[str, str]:
    """For `replica_files`, of each replica that serves or calls. `serving` have the port `PORT`."""
    return {
        "oarlock_rsh.py": bundle(*RSH) + _MAIN,
        "rsh": python_script("oarlock_rsh.py", "ssh"),
        "rshd": python_script("oarlock_rsh.py", "serve"),
        SECRET_FILE: replica.secret,
        SERVERS_FILE: "".join(f"{s.name} {s.host} {s.ports[PORT]}\n" for s in serving),
    }
