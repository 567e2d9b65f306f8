"""One replica: it serves the leader, and looks after its own ranks."""

import contextlib
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock_mpi._replica.hosts import host_file
from oarlock_mpi._replica.job import NODE_DIR, MPIError, shipped, verdict_text, write_text
from oarlock_mpi._replica.processes import terminate
from oarlock_mpi._replica.ranks import Ranks
from oarlock_mpi._replica.variables import RANK_PROGRAM, node_variables, without_scheduler
from oarlock_mpi.rsh._client import print_output
from oarlock_mpi.rsh._server import Server
from oarlock_mpi.rsh._tree import shell_status
from oarlock_mpi.rsh._wire import in_background, own_name, servers

TERMINATED = 128 + signal.SIGTERM


class Node:
    """Its threads report to the main one through `events`, as a kind and a value."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.events: queue.Queue[tuple[str, Any]] = queue.Queue()
        self.terminated = False
        self.env = {**without_scheduler(os.environ), "OARLOCK_RSH_PYTHON": sys.executable}
        self.folder = _scratch_folder()
        self._server: Server | None = None
        self.ranks = Ranks(self.folder, settings)
        self.link(f"rank/{RANK_PROGRAM}", "mpi-rank")
        self.link("agent/ssh", "mpi-ssh")
        self.write_hosts("no-hosts", {"inside-a-rank": 4096})
        self.env["PATH"] = os.pathsep.join([f"{self.folder}/rank", *os.get_exec_path()])
        write_text(f"{self.folder}/node.json", json.dumps([os.getpid(), self.env]))
        signal.signal(signal.SIGTERM, self._on_term)
        signal.signal(signal.SIGINT, lambda *_: None)  # a terminal sends it to the command too
        if settings["warn_signal"]:
            # Or a replica whose ranks are another's descendants would get TERM at once.
            signal.signal(getattr(signal, f"SIG{settings['warn_signal']}"), lambda *_: None)

    def link(self, path: str, program: str) -> None:
        """A link, since the scratch folder's own files may not be allowed to run."""
        os.makedirs(os.path.dirname(f"{self.folder}/{path}"), exist_ok=True)
        os.symlink(shipped(program), f"{self.folder}/{path}")

    def write_hosts(self, name: str, slots: "Mapping[str, int]") -> None:
        for implementation in ("openmpi", "mpich"):
            write_text(f"{self.folder}/{name}.{implementation}", host_file(slots, implementation))

    def serve(self) -> None:
        hosts = [host for host, _ in servers().values()]
        shared = hosts.count(servers()[own_name()][0]) > 1
        env = {**self.env, **node_variables(self.folder, shared_host=shared)}
        requests: dict[str, Any] = {
            "prepare": self._prepare,
            "share": lambda slots: write_text(f"{self.folder}/slots.json", json.dumps(slots)),
            "await_failure": self.ranks.failed.wait,
            "report": self._report,
            "stop_ranks": self.ranks.stop,
            "explain": lambda message, output: print_output(2, verdict_text(message, output)),
        }
        server = self._server = Server({**env, NODE_DIR: self.folder}, requests)
        in_background(lambda: self.events.put(("exit", server.wait())))

    def start(self, command: "Sequence[str]", env: "Mapping[str, str]") -> "subprocess.Popen[Any]":
        try:
            process = subprocess.Popen(command, env=env)
        except OSError as error:
            raise MPIError(f"cannot run {command[0]}: {error.strerror}") from None
        in_background(lambda: self.events.put(("ended", shell_status(process.wait()))))
        return process

    def next_event(self, timeout: float = float("inf")) -> "tuple[str, Any]":
        deadline = time.monotonic() + timeout
        while not self.terminated:
            with contextlib.suppress(queue.Empty):
                return self.events.get(timeout=0.1)
            if time.monotonic() >= deadline:
                return "timeout", None
        return "terminated", None

    def run_worker(self, command: "Sequence[str]") -> int:
        """`command` is the worker's own, in a job with a launcher."""
        process = self.start(command, self.env) if command else None
        if not process or self.settings["worker_command"] == "beside":
            self.serve()
        while True:
            kind, code = self.next_event()
            if kind == "terminated":
                self._stop(process)
                return TERMINATED
            if kind == "exit" or code:
                return int(code)
            if not self._server:
                self.serve()

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _stop(self, process: "subprocess.Popen[Any] | None") -> None:
        deadline = time.monotonic() + self.settings["grace_period"]
        if process and process.returncode is None:
            terminate(process.pid)
        self.ranks.stop()
        if process:
            process.wait()
        # If mpirun saw this replica go, it would kill the others' ranks while they save.
        while self._in_use() and time.monotonic() < deadline:
            time.sleep(0.02)

    def _in_use(self) -> bool:
        return bool(self.ranks.connected or (self._server and self._server.busy))

    def _on_term(self, *_: object) -> None:
        self.terminated = True

    def _prepare(self, as_ranks: bool, gpus: "Mapping[str, str]") -> "dict[str, str]":
        write_text(f"{self.folder}/leader-gpus.json", json.dumps(gpus))
        self.ranks.as_ranks = as_ranks
        return {"folder": self.folder, "hostname": os.uname()[1]}

    def _report(self) -> "dict[str, Any]":
        self.ranks.settle()
        used = self.ranks.started or (self._server and self._server.started)
        return {"used": bool(used), "ends": [*self.ranks.ends.values()]}


def _scratch_folder() -> str:
    """mpirun splits paths at spaces and colons, and a socket's path must be short."""
    own = os.environ.get("OARLOCK_TEMP_DIR", "")  # it is removed even after KILL
    with contextlib.suppress(OSError):
        os.mkdir(own, 0o700)
    for parent in (own, os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm"):
        if re.fullmatch(r"/[\w/.-]{0,40}", parent, re.ASCII):
            with contextlib.suppress(OSError):
                return tempfile.mkdtemp(prefix="mpi-", dir=parent)
    raise MPIError("there is no temporary folder to write in; set TMPDIR to a short path")
