"""What mpirun, or the job's own command, calls as ssh."""

import os
import re
import shutil
from collections.abc import Sequence

from oarlock_mpi._replica.hosts import replica_named
from oarlock_mpi._replica.job import LEADER_DIR, NESTED, NODE_DIR, RANK, read_json, write_text
from oarlock_mpi.rsh._ssh import parse_ssh, run_as_ssh
from oarlock_mpi.rsh._wire import RshError, own_name, servers

_NOT_PASSED_ON = re.compile(r"(OMPI|PMIX?|PRTE|ORTE|HYDRA|HYDI|OARLOCK)_.*|_|SHLVL|(OLD)?PWD")


def run_agent(called_as: str, arguments: "Sequence[str]") -> int:
    if RANK in os.environ:
        write_text(f"{os.environ[NODE_DIR]}/nested", "")  # the command may hide the error
        raise RshError(NESTED)
    leader = read_json(f"{os.environ[LEADER_DIR]}/leader.json")
    try:
        host, text, stdin = parse_ssh(arguments)
    except RshError:
        _leave_to_ssh(called_as, arguments)
        raise
    workers = {name: at for name, (at, _) in servers().items() if name != "launcher-0"}
    replica = replica_named(host, leader["names"]) or replica_named(host, workers)
    if not replica:
        _leave_to_ssh(called_as, arguments)
        raise RshError(f"this job has no host named {host}; use those in $OARLOCK_MPI_HOSTFILE")
    # The proxy calls back to the leader's host name, which a pod's peers cannot look up.
    text = re.sub(r"(--control-port )\S+:", rf"\g<1>{servers()[own_name()][0]}:", text)
    # Open MPI 4's daemon checks that the agent exists, though it never calls it.
    text = text.replace(f"{os.environ[LEADER_DIR]}/agent/ssh", "false")
    # What the command has exported reaches the ranks, as it would on one machine.
    exported = {
        name: value
        for name, value in os.environ.items()
        if leader["env"].get(name) != value and not _NOT_PASSED_ON.fullmatch(name)
    }
    if "PATH" in exported:
        text = f'PATH="${NODE_DIR}/rank:$PATH"; {text or "sh"}'
    return run_as_ssh(replica, text, stdin, exported)


def _leave_to_ssh(called_as: str, arguments: "Sequence[str]") -> None:
    """For a command that also uses the real one, as git does. mpirun never gets outside the job."""
    own = os.path.dirname(called_as)
    path = os.pathsep.join(folder for folder in os.get_exec_path() if folder != own)
    real = shutil.which("ssh", path=path)
    if real and own in os.get_exec_path():
        os.execv(real, [real, *arguments])
