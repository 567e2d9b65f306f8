"""What the leader starts: its command line, its variables and its host files."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock_mpi._replica.calls import programs, shell_texts
from oarlock_mpi._replica.hosts import host_file, host_names, slots_by_machine
from oarlock_mpi._replica.hydra import is_hydra, with_rank_program
from oarlock_mpi._replica.job import ESCAPE, LEADER_DIR, MPIError, write_text
from oarlock_mpi._replica.mpirun import Mpirun, find_mpirun
from oarlock_mpi._replica.node import Node
from oarlock_mpi._replica.variables import default_variables, host_variables, launch_variables
from oarlock_mpi.rsh._client import ask
from oarlock_mpi.rsh._server import is_loopback
from oarlock_mpi.rsh._wire import own_name, servers

_HYDRA_NAMES = ("mpirun", "mpiexec", "mpiexec.hydra", "mpiexec.mpich", "mpirun.mpich")


class Launch:
    def __init__(self, node: Node, command: "Sequence[str]") -> None:
        settings = node.settings
        self._node, self._folder, self._command = node, node.folder, command
        self._hosts = {name: host for name, (host, _) in servers().items()}
        self._names = host_names(self._hosts)
        self._on_loopback = all(map(is_loopback, self._hosts.values()))
        slots = {name: settings["slots"][name.rpartition("-")[0]] for name in self._hosts}
        self.slots = {name: count for name, count in slots.items() if count}
        calls_mpirun, self._texts = shell_texts(command)
        self.as_ranks = (
            not calls_mpirun if settings["run"] == "auto" else settings["run"] == "ranks"
        )
        try:
            self._mpirun = find_mpirun(programs(command), settings["implementation"])
        except MPIError:
            if self.as_ranks:
                raise
            self._mpirun = Mpirun()
        named = self._mpirun.implementation or settings["implementation"]
        self._hostfile = f"{self._folder}/hosts.{'mpich' if named == 'mpich' else 'openmpi'}"

    @property
    def may_hide_own_ranks(self) -> bool:
        """Called by its full path, MPICH starts those of its own host, and nothing tells of it."""
        return self._names[own_name()] == self._hosts[own_name()]

    def prepare(self, workers: "Mapping[str, Any]") -> "tuple[list[str], dict[str, str]]":
        """The command and its variables. `workers` has each one's `folder` and `hostname`."""
        self._write_hosts()
        if not self._mpirun.is_open_mpi_4:
            self._share_daemons(workers)
        env = {name: self._with_our_paths(value) for name, value in self._variables().items()}
        if self.as_ranks:
            command = [self._mpirun.path, "-n", str(sum(self.slots.values())), *self._for_ranks()]
        else:
            command = [self._with_our_paths(word) for word in self._command]
            env["PATH"] = f"{self._link_programs()}{os.pathsep}{env['PATH']}"
        if os.sep in command[0] and is_hydra(command[0]):
            command[1:] = with_rank_program(command[1:])
        own = {name: env[name] for name in env.keys() - self._node.settings["passed_on"]}
        write_text(f"{self._folder}/leader.json", json.dumps({"names": self._names, "env": own}))
        return command, env

    def _for_ranks(self) -> "list[str]":
        """mpirun takes `:`, and some flags, for its own even after the program's name."""
        if self._mpirun.implementation == "openmpi" or is_hydra(self._mpirun.path):
            return [ESCAPE + word if word[:1] in (":", "-") else word for word in self._command]
        if ":" in self._command:
            raise MPIError("mpirun would take the argument : for its own; put it in a script")
        return list(self._command)

    def _write_hosts(self) -> None:
        slots = {self._names[name]: count for name, count in self.slots.items()}
        self._node.write_hosts("hosts", slots)
        script = f"{self._folder}/discover_hosts.sh"
        write_text(script, "".join(["#!/bin/sh\n", *(f"echo {name}\n" for name in slots)]))
        os.chmod(script, 0o700)

    def _share_daemons(self, workers: "Mapping[str, Any]") -> None:
        machines = slots_by_machine(self._hosts, self.slots)
        names = {workers[slots[0][0]]["hostname"] for slots in machines.values()}
        if len(names) < len(machines) and self._mpirun.implementation == "openmpi":
            raise MPIError(
                "Open MPI 5 cannot tell apart replicas that have one host name, as pods on a "
                "node's network do; give each a node of its own, or use processes"
            )
        for first, slots in machines.items():
            if any(name != first for name, _ in slots):
                placed = [(workers[name]["folder"], n, self.slots[name]) for name, n in slots]
                ask(first, "share", slots=placed)
        counts = {self._hosts[first]: len(slots) for first, slots in machines.items()}
        write_text(f"{self._folder}/hosts.openmpi", host_file(counts, "openmpi"))

    def _with_our_paths(self, text: str) -> str:
        """In place of those that an MPIJob's launcher has."""
        text = text.replace("/etc/mpi/discover_hosts.sh", f"{self._folder}/discover_hosts.sh")
        return text.replace("/etc/mpi/hostfile", self._hostfile)

    def _variables(self) -> "dict[str, str]":
        env, hosts = self._node.env, self._hosts.values()
        parts = ["btl", "oob"] if self._mpirun.is_open_mpi_4 else ["btl"]
        # Open MPI refuses a list of interfaces to use beside one of those to avoid.
        chosen = any("_if_exclude" in text for text in [*self._texts, *env])
        defaults = default_variables(
            shared_host=len(set(hosts)) < len(hosts),
            on_loopback=parts if self._on_loopback and not chosen else (),
        )
        return {
            **defaults,
            **env,
            **host_variables(self._folder, "hosts"),
            **launch_variables(len(hosts)),
            LEADER_DIR: self._folder,
            "OARLOCK_MPI_HOSTFILE": self._hostfile,
        }

    def _link_programs(self) -> str:
        self._node.link("bin/ssh", "mpi-ssh")
        for name in _HYDRA_NAMES:
            if is_hydra(shutil.which(name) or ""):
                self._node.link(f"bin/{name}", "mpi-hydra")
        return f"{self._folder}/bin"
