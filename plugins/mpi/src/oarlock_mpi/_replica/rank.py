"""The parent of one rank. It tells the replica's node how the rank ended, which mpirun does not."""

import array
import contextlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import termios
import time
from collections.abc import Sequence

from oarlock_mpi._replica.job import ESCAPE, LEADER_DIR, NODE_DIR, RANK, read_json
from oarlock_mpi._replica.variables import host_variables
from oarlock_mpi.rsh._tree import shell_status, signal_group

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_HYDRA_SECONDS = 5
_LOCAL_RANK = "OMPI_COMM_WORLD_LOCAL_RANK"
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU)


class RankParent:
    def __init__(self, command: "Sequence[str]") -> None:
        self._command = [re.sub(f"^{ESCAPE}", "", word) for word in command]
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False
        self._node = socket.socket(socket.AF_UNIX)
        self._answers = self._node.makefile("rb")

    def run(self) -> None:
        rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK")
        rank = rank or os.environ.get("PMIX_RANK") or os.environ["PMI_ID"]
        env = _keep_identity(_join_replica())
        folder = env[NODE_DIR]
        errors, stderr = os.pipe()
        output, stdout = _like_stdout()
        self._node.connect(f"{folder}/ranks")
        fds = array.array("i", [errors, 2, output, 1])
        self._node.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)])
        settings = json.loads(self._answers.readline().decode())
        if settings["as_ranks"]:
            env.update({RANK: rank, **host_variables(folder, "no-hosts")})
        warning = getattr(signal, f"SIG{settings['warn_signal']}", None)
        try:
            # In a session of its own, it gets only the signals that are passed on.
            self._process = subprocess.Popen(
                self._command,
                env=env,
                stdout=stderr if settings["as_ranks"] else stdout,
                stderr=stderr,
                close_fds=False,  # MPICH's ranks inherit their connection
                start_new_session=True,
            )
        except OSError as error:
            os.write(stderr, os.fsencode(f"cannot run {self._command[0]}: {error.strerror}\n"))
        for fd in (errors, stderr, output, stdout):
            os.close(fd)
        for number in (*_STOPPING, *_PASSED_ON):
            # Oarlock warns the rank itself, and mpirun would repeat that.
            signal.signal(number, signal.SIG_IGN if number == warning else self._pass_on)
        self._tell(rank=int(rank), pid=self._process.pid if self._process else 0)
        code = self._process.wait() if self._process else 127
        self._tell(code=code, stopped=self._stopped)
        for number in _STOPPING:
            signal.signal(number, signal.SIG_DFL)
        with contextlib.suppress(OSError):
            self._answers.readline()
        if "PMI_FD" in env:
            _tell_hydra(int(env["PMI_FD"]), shell_status(code))
        os._exit(shell_status(code))

    def _tell(self, **facts: object) -> None:
        with contextlib.suppress(OSError):
            self._node.sendall(json.dumps(facts).encode() + b"\n")

    def _pass_on(self, number: int, _: object) -> None:
        if self._process and not _has_ended(self._process.pid):
            self._stopped |= number in _STOPPING
            signal_group(self._process.pid, number)


def _has_ended(pid: int) -> bool:
    """mpirun may learn of a crash first, and its TERM must not pass for the cause."""
    try:
        return bool(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    except ChildProcessError:
        return True
    except AttributeError:  # macOS
        return False


def _like_stdout() -> "tuple[int, int]":
    """Open MPI gives a rank a terminal, so that a compiled program prints each line at once."""
    with contextlib.suppress(OSError, termios.error):
        modes = termios.tcgetattr(1)
        reader, writer = os.openpty()
        termios.tcsetattr(writer, termios.TCSANOW, modes)
        return reader, writer
    return os.pipe()


def _tell_hydra(fd: int, code: int) -> None:
    """If it reaps a rank before it sees the connection close, it leaves the others waiting."""
    with contextlib.suppress(OSError):
        connection = socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_STREAM)
        connection.settimeout(_HYDRA_SECONDS)
        if code:
            connection.sendall(b"cmd=abort exitcode=%d\n" % code)
            connection.recv(1)
        elif not _has_hung_up(fd):  # as it does when the rank calls MPI_Finalize
            connection.shutdown(socket.SHUT_WR)
            # It hangs up and then sends KILL. Only a death by signal makes it end the others.
            time.sleep(_HYDRA_SECONDS)


def _has_hung_up(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLHUP)
    return bool(poll.poll(0))


def _join_replica() -> "dict[str, str]":
    """The rank's variables. Under a daemon that replicas share, it takes on its own replica's."""
    env = dict(os.environ)
    parent = env.setdefault(NODE_DIR, env.get(LEADER_DIR, ""))
    if _LOCAL_RANK not in env or not os.path.exists(f"{parent}/slots.json"):
        return env
    slots = read_json(f"{parent}/slots.json")
    # Open MPI numbers local ranks by core, which is not always the order of their ranks.
    all_here = env["OMPI_COMM_WORLD_LOCAL_SIZE"] == env["OMPI_COMM_WORLD_SIZE"]
    number = int(env["OMPI_COMM_WORLD_RANK" if all_here else _LOCAL_RANK])
    folder, local_rank, local_size = slots[number % len(slots)]
    (_, inherited), (node, own) = (read_json(f"{path}/node.json") for path in (parent, folder))
    for name in {*inherited, *own}:
        if env.get(name) == inherited.get(name):  # or else the command has set it
            env.pop(name, None)
            env.update({name: own[name]} if name in own else {})
    with contextlib.suppress(OSError, AttributeError):
        os.sched_setaffinity(0, os.sched_getaffinity(node))
    env.update({_LOCAL_RANK: str(local_rank), "OMPI_COMM_WORLD_LOCAL_SIZE": str(local_size)})
    return {**env, NODE_DIR: folder}


def _keep_identity(env: "dict[str, str]") -> "dict[str, str]":
    """`-x` and `-genvall` hand every rank the leader's GPUs and index, in place of its own."""
    own = read_json(f"{env[NODE_DIR]}/node.json")[1]
    for name, value in read_json(f"{env[NODE_DIR]}/leader-gpus.json").items():
        if env.get(name) == value:
            del env[name]
            env.update({name: own[name]} if name in own else {})
    return {**env, **{name: value for name, value in own.items() if name.startswith("OARLOCK_")}}
