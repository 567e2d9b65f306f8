"""The replica that runs mpirun, or the command that calls it, and decides the attempt."""

import contextlib
import os
import subprocess
from collections.abc import Iterable, Sequence
from typing import Any

from oarlock_mpi._replica.job import MPIError, verdict_text
from oarlock_mpi._replica.launch import Launch
from oarlock_mpi._replica.node import TERMINATED, Node
from oarlock_mpi._replica.processes import terminate
from oarlock_mpi.rsh._client import ask, print_output
from oarlock_mpi.rsh._wire import RshError, in_background, own_name

# After a rank has failed or a worker has gone, mpirun has this long to end by itself.
_MPIRUN_NOTICES_SECONDS = 3
_QUIET_TRIES = 300
_KILLED = 137


class Leader:
    def __init__(self, node: Node, command: "Sequence[str]") -> None:
        self._node, self._launch = node, Launch(node, command)
        self._slots, self._as_ranks = self._launch.slots, self._launch.as_ranks

    def run(self) -> int:
        self._node.serve()
        workers = self._await_workers()
        if workers is None:
            return TERMINATED
        process = self._node.start(*self._launch.prepare(workers))
        code = self._await_end(process)
        if code is None:
            self._ask_each(self._slots, "stop_ranks")
            if process.returncode is None:
                terminate(process.pid)
            process.wait()
            return TERMINATED
        return self._conclude(code)

    def _await_workers(self) -> "dict[str, Any] | None":
        """Their answers, however long it takes: a pod may be pulling its image."""
        workers: dict[str, Any] = {}
        gpus = {k: v for k, v in self._node.env.items() if k.endswith("_VISIBLE_DEVICES")}
        tries = 0
        for name in self._slots:
            while name not in workers:
                try:
                    workers[name] = ask(name, "prepare", as_ranks=self._as_ranks, gpus=gpus)
                except RshError as error:
                    tries += 1
                    if tries == _QUIET_TRIES:
                        print_output(2, f"oarlock: still waiting: {error}\n".encode())
                    if self._node.next_event(0)[0] == "terminated":
                        return None
        return workers

    def _await_end(self, process: "subprocess.Popen[Any]") -> "int | None":
        """None if the replica is told to stop first."""
        for name in self._slots if self._as_ranks else ():
            in_background(self._await_failure, name)
        timeout = float("inf")
        while True:
            kind, code = self._node.next_event(timeout)
            if kind == "terminated":
                return None
            if kind == "ended":
                return int(code)
            if kind == "timeout":
                process.terminate()
            timeout = _MPIRUN_NOTICES_SECONDS

    def _await_failure(self, replica: str) -> None:
        with contextlib.suppress(RshError):
            ask(replica, "await_failure")
        self._node.events.put(("failed", None))

    def _conclude(self, code: int) -> int:
        reports = self._ask_each(self._slots, "report")
        lost = [str(report) for report in reports.values() if isinstance(report, RshError)]
        if lost:
            raise MPIError(lost[0])
        ends = [end for report in reports.values() for end in report["ends"]]
        failures = [end for end in ends if end["code"] != 0]
        if failures and (code or self._as_ranks):
            return self._blame(min(failures, key=lambda end: end["order"]), code)
        if code and self._as_ranks and ends:
            return self._blame(min(ends, key=lambda end: end["order"]), code)
        if code:
            return code
        if failures:
            first = min(failures, key=lambda end: end["order"])
            _warn(f"the command exited with 0, but {first['message']}")
        self._check_use([name for name, report in reports.items() if not report["used"]])
        if own_name() != "launcher-0":  # a launcher's workers are services, which Oarlock stops
            self._ask_each(set(self._slots) - {own_name()}, "exit", code=0)
        return 0

    def _blame(self, failure: Any, code: int) -> int:
        """A rank's own replica fails, unless a command stands between, which has the last word."""
        culprit, message, output = failure["replica"], failure["message"], failure["output"]
        code = (failure["code"] or code or 1) if self._as_ranks else code
        if code == _KILLED:  # its verdict is just the log's last lines, which must name the rank
            output = []
        if self._as_ranks and culprit != own_name():
            with contextlib.suppress(RshError):
                ask(culprit, "explain", message=message, output=output)
                ask(culprit, "exit", code=code)
                while self._node.next_event()[0] != "terminated":
                    pass
                return TERMINATED
        print_output(2, verdict_text(message, output))
        return code

    def _check_use(self, idle: "list[str]") -> None:
        me = own_name()
        if me in idle and self._launch.may_hide_own_ranks:
            if len(self._slots) == 1:
                return
            idle = idle if len(idle) == len(self._slots) else [n for n in idle if n != me]
        if len(idle) == len(self._slots):
            if self._node.settings["run"] == "auto":
                raise MPIError(
                    "the command was run once, as it seems to call mpirun, but it started no rank; "
                    'in [options.mpi], set run = "ranks" to run it as the ranks, or run = "once"'
                )
            _warn("the command started no rank; it runs once, and must call mpirun itself")
        elif idle:
            more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
            _warn(f"no rank ran on {', '.join(idle[:3])}{more}; check mpirun's -n and its hosts")

    def _ask_each(self, replicas: "Iterable[str]", request: str, **arguments: Any) -> Any:
        """Each replica's answer or `RshError`."""
        answers: dict[str, Any] = dict.fromkeys(replicas)

        def one(replica: str) -> None:
            try:
                answers[replica] = ask(replica, request, **arguments)
            except RshError as error:
                answers[replica] = error

        for thread in [in_background(one, replica) for replica in answers]:
            thread.join()
        return answers


def _warn(message: str) -> None:
    print_output(2, f"oarlock: {message}\n".encode())
    report = os.environ.get("OARLOCK_REPORT_FILE", os.devnull)
    with contextlib.suppress(OSError), open(report, "a") as file:
        file.write(f"{os.environ['OARLOCK_ATTEMPT']} mpi warning: {message}\n")
