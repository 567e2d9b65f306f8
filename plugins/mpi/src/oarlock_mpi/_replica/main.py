"""The entry of the programs `mpi-start`, `mpi-ssh`, `mpi-rank` and `mpi-hydra`."""

import os
import sys
from collections.abc import Sequence

from oarlock_mpi._replica.agent import run_agent
from oarlock_mpi._replica.hydra import run_hydra
from oarlock_mpi._replica.job import MPIError, read_json, shipped, verdict_text
from oarlock_mpi._replica.leader import Leader
from oarlock_mpi._replica.node import Node
from oarlock_mpi._replica.rank import RankParent
from oarlock_mpi.rsh._client import LOST, print_output
from oarlock_mpi.rsh._wire import RshError, own_name, servers


def main() -> None:
    program, called_as, *arguments = sys.argv[1:]
    code = 1
    try:
        if program == "start":
            code = _start(arguments)
        elif program == "ssh":
            code = run_agent(called_as, arguments)
        elif program == "rank":
            RankParent(arguments).run()
        else:
            run_hydra(called_as, arguments)
    except MPIError as error:
        print_output(2, verdict_text(str(error)))
    except RshError as error:
        print_output(2, os.fsencode(f"oarlock: {error}\n"))
        code = LOST
    os._exit(code)  # threads are still serving


def _start(command: "Sequence[str]") -> int:
    node, leader = Node(read_json(shipped("mpi.json"))), next(iter(servers()))
    try:
        if own_name() == leader:
            return Leader(node, command).run()
        return node.run_worker(command if leader == "launcher-0" else ())
    finally:
        node.close()
