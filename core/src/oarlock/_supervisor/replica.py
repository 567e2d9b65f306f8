"""A replica's folder, as the host reads and acts on it. Liveness is the lock, never a PID."""

import contextlib
import fcntl
import os
import re
import signal
import time
from dataclasses import replace
from pathlib import Path

from oarlock._model.attempt import Job
from oarlock._model.job import ReplicaState
from oarlock._supervisor.standalone import files

_LOST = "was lost: its supervisor was killed, or the machine restarted"
_RECORDS = {
    "exit": r"(-|\d+) [a-z]+ \d+\.\d+ [01]",
    "process": r"\d+ \d+\.\d+( [\w/-]*)?",
    "waiting": r"[ -~]*",
}


class LocalReplica:
    def __init__(self, runtime_folder: Path, job: Job, role: str, index: int) -> None:
        self._launched = job.launched
        self._blank = ReplicaState(role=role, index=index)
        self.folder = str(job.replica_folder(self._blank.name))
        self.marker = f"{job.id}/{job.attempt}/{self._blank.name}"
        self.control = f"{runtime_folder}/supervisors/{self.marker.replace('/', '.')}"

    def observe(self) -> ReplicaState | None:
        """Its state, or None if it was never started."""
        record = self._read("exit")
        kept = not _gone(record) and self._locked() and self._claimed()
        if not kept and not _gone(record):
            # Its folder may have been deleted, or it may have finished since the first read.
            kept, record = files.send(self.control, b"R"), self._read("exit")
            if not (kept or record or self._launched or self._claimed()):
                return None
        process = self._read("process")
        state = replace(
            self._blank, live=not _gone(record), started_at=float(process[1]) if process else None
        )
        if record:
            return _finished(state, record)
        if not kept:
            reason = _LOST if self._claimed() else "was lost: its folder was deleted"
            return replace(state, status="failed", disrupted=True, reason=reason)
        if process:
            return replace(state, status="running")
        return replace(state, reason=" ".join(self._read("waiting")))

    def stop(self, *, force: bool, warn: bool = False) -> bool:
        """Ask its supervisor to stop it. False if it has none and may have survivors."""
        if _gone(self._read("exit")):
            return True
        os.makedirs(self.folder, exist_ok=True)
        request = b"K" if force else b"P" if warn else b"T"
        if files.send(self.control, request):
            return True
        # If it was launched, a missing claim has been deleted, and its processes may live on.
        if files.take_claim(self.folder) and not self._launched:
            files.write_record(f"{self.folder}/exit", "-", "stopped", time.time(), 1)
            return True
        files.send(f"{self.folder}/control", request)
        return self._locked() or _gone(self._read("exit"))

    def started(self) -> tuple[int, float, str] | None:
        """The pid, start time and `processes.birth` of its command."""
        process = self._read("process")
        return (int(process[0]), float(process[1]), "".join(process[2:])) if process else None

    def record_gone(self) -> None:
        """Write the record that a lost supervisor could not."""
        status, cause, when, _ = self._read("exit") or ("-", "lost", time.time(), 0)
        files.write_record(f"{self.folder}/exit", status, cause, when, 1)

    def _claimed(self) -> bool:
        return os.path.exists(f"{self.folder}/claim")

    def _read(self, name: str) -> list[str]:
        try:
            with open(f"{self.folder}/{name}", "rb", buffering=0) as file:
                text = file.read(4096).decode(errors="replace")
        except FileNotFoundError:
            return []
        # Records are not synced, so a power cut can leave anything in one.
        return text.split() if re.fullmatch(_RECORDS[name], text) else []

    def _locked(self) -> bool:
        try:
            with open(f"{self.folder}/lock", "rb", buffering=0) as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.flock(lock, fcntl.LOCK_UN)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


def _gone(record: list[str]) -> bool:
    return bool(record) and record[3] == "1"


def _finished(state: ReplicaState, record: list[str]) -> ReplicaState:
    status, cause, when, _ = record
    state = replace(state, finished_at=float(when))
    if status != "-":
        code = os.waitstatus_to_exitcode(int(status))
        state = replace(state, exit_code=code if code >= 0 else 128 - code)
        with contextlib.suppress(ValueError):
            state = replace(state, signal=signal.Signals(-code).name)
    if cause == "stopped":
        return replace(state, status="terminated")
    if cause == "lost":
        return replace(state, status="failed", disrupted=True, reason=_LOST)
    if cause == "memory":  # whatever a script did after one of its processes was killed
        state = replace(state, exit_code=128 + signal.SIGKILL, signal="SIGKILL")
        return replace(state, status="failed", reason="out of memory; ask for more")
    if cause == "deadline":
        return replace(state, status="failed", reason="at the job's timeout")
    return replace(state, status="succeeded" if state.exit_code == 0 else "failed")
