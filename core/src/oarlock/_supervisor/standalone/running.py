"""A running replica, as another process on its machine finds it."""

import os
import signal
import subprocess
import sys
import tempfile
from typing import Any

from . import processes

_MAX_OUTPUT = 16 << 20


class NotRunningError(Exception):
    pass


class RunningReplica:
    """`account` is as for `become`: whatever is run beside the replica runs as that."""

    def __init__(self, folder: str, account: "list[int] | None" = None) -> None:
        self.account = account or []
        try:
            with open(f"{folder}/process") as record, open(f"{folder}/environ", "rb") as variables:
                pid, _, *birth = record.read().split()
                entries = os.fsdecode(variables.read()).split("\0")
        except (OSError, ValueError):
            raise NotRunningError("it is not running") from None
        self.folder, self.pid, self._birth = folder, int(pid), "".join(birth)
        self.env = {name: value for name, _, value in (e.partition("=") for e in entries) if name}
        self.env.pop("OARLOCK_REPORT_FILE", None)  # a guest must not speak for the replica
        if not self.runs():
            raise NotRunningError("it is not running")

    def runs(self) -> bool:
        return processes.birth(self.pid) == self._birth and processes.send_signal(self.pid, 0)

    def _adopted(self) -> "list[int]":
        try:
            with open(f"{self.folder}/adopted") as record:
                entries = [entry.partition(":") for entry in record.read().split()]
        except OSError:
            return []
        return [int(pid) for pid, _, birth in entries if processes.birth(int(pid)) == birth]

    def run_script(self, script: str, timeout: float) -> str:
        """What the shell script prints. `$OARLOCK_PIDS` has the replica's processes."""
        supervisor = processes.stat(self.pid)[1:2]
        pids = processes.descendants(int(supervisor[0]), *self._adopted()) if supervisor else []
        if sys.platform == "linux" and not self.runs():
            raise NotRunningError("it is not running")
        env = {**self.env, "OARLOCK_PIDS": " ".join(map(str, pids))}
        env["PATH"] = f"{env.get('PATH') or os.defpath}:{os.defpath}"
        with tempfile.TemporaryFile() as output:  # a pipe would be held by a tool that hangs
            shell = subprocess.Popen(
                ["/bin/sh", "-c", script],
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                **self._as_account(),
            )
            try:
                shell.wait(timeout)
            except subprocess.TimeoutExpired:
                processes.send_signal(-shell.pid, signal.SIGKILL)
                shell.wait()
                raise NotRunningError(f"no answer came within {timeout:g} seconds") from None
            output.seek(0)
            return output.read(_MAX_OUTPUT).decode("utf-8", "replace")

    def _as_account(self) -> "dict[str, Any]":
        if not self.account:
            return {}
        return {"user": self.account[0], "group": self.account[1], "extra_groups": self.account[2:]}
