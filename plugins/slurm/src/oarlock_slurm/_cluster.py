"""Starts, follows, stops and releases attempts on one cluster."""

import base64
import contextlib
import hashlib
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from oarlock import (
    Check,
    FileEntry,
    Job,
    JobStatus,
    OarlockError,
    Pod,
    PodProcess,
    QuotaSummary,
    ReplicaSupervisor,
    RuntimeContext,
    UnavailableError,
)
from oarlock_slurm import _files, _inside, _nodes, _plan, _record, _script
from oarlock_slurm._dependencies import Dependencies
from oarlock_slurm._login_node import LoginNode
from oarlock_slurm._options import SlurmOptions, check_joinable, flags_of
from oarlock_slurm._queue import FINAL, Queue
from oarlock_slurm._record import Record
from oarlock_slurm._remote.scripts import NOT_RUNNING
from oarlock_slurm._slots import Slots
from oarlock_slurm._ssh import Ssh
from oarlock_slurm._watcher import Watcher

_PIECE = 1 << 20
# An agent that has not ended this long after its grace period is cancelled, and again so often.
_PATIENCE_SECONDS = 15.0
# How long the site's limit is remembered, and a login that failed.
_MEMORY_SECONDS = 600.0


class Cluster:
    def __init__(
        self, context: RuntimeContext, options: SlurmOptions, notify: Callable[[str], None]
    ) -> None:
        self._context, self._options = context, options
        self.ssh_config = options.ssh_config and (
            context.config_dir / os.path.expanduser(options.ssh_config)
        )
        self._ssh = options.ssh and Ssh(options.ssh, self.ssh_config or None, context.home_id)
        self._login = LoginNode(self._ssh or None, options.python)
        self._suffix = f".{context.home_id[:6]}"
        self._uploading = threading.Lock()
        self._logged_in_at = -_PATIENCE_SECONDS
        self._prompt_at = self._limit_until = 0.0
        self._limit: int | None = None
        self._slots = Slots()
        self.dependencies = Dependencies(self._login, context.name, options.ssh or "", notify)
        self.watcher = Watcher(self._login, Queue(self._login), self._folder, notify)

    def close(self) -> None:
        self.watcher.close()
        self._login.close()

    def log_in(self) -> None:
        """For a command in the foreground, where ssh may ask for a password or a code."""
        if self._ssh and time.monotonic() > self._logged_in_at + _PATIENCE_SECONDS:
            self._ssh.connect(may_prompt=True)
            self._logged_in_at = time.monotonic()

    def _log_in_if_in_foreground(self) -> None:
        """The controller must not repeat a refused login, nor a command do so for each point."""
        in_foreground = threading.current_thread() is threading.main_thread()
        if in_foreground and time.monotonic() > self._prompt_at:
            self._prompt_at = time.monotonic() + _MEMORY_SECONDS
            self.log_in()
            self._prompt_at = 0.0

    # Names and places

    def root(self, *, offline: bool = False) -> str:
        """The runtime's folder. Offline, it may begin with ~."""
        folder = self._options.folder.removeprefix("~/")
        if not folder.startswith("/"):
            folder = posixpath.join(self._home(offline=offline), "" if folder == "~" else folder)
        return posixpath.normpath(folder)

    def _home(self, *, offline: bool) -> str:
        """Remembered, so that jobs can be submitted while the cluster is out of reach."""
        if not self._ssh:
            return str(Path.home())
        key = hashlib.sha256(f"{self._options.ssh} {self.ssh_config}".encode()).hexdigest()[:12]
        path = self._context.folder / f"home-{key}"
        if not (offline or path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            home, partial = self._login.call("home"), path.with_suffix(f".{os.urandom(4).hex()}")
            partial.write_text(home, "utf-8")
            partial.rename(path)
        return path.read_text("utf-8") if path.exists() else "~"

    def name(self, job: Job, first: int) -> str:
        return f"{job.id}.{first}{self._suffix}"

    def output(self, job: Job) -> str:
        return f"{self.root(offline=True)}/jobs/{job.output_of or job.id}/output"

    def _folder(self, job: Job, record: Record) -> str:
        root = self.root()
        return f"{root}/jobs/{job.id}/allocation-{record.first}{self._suffix}"

    # Attempts

    def start(self, job: Job, pods: Sequence[Pod], supervisor: ReplicaSupervisor) -> None:
        record = _record.load(job)
        if not (record and (record.slurm_id or record.ended)):
            root = self.root()
            waits = self.dependencies.plan(job, root)
            with _record.changing(job) as record:
                record.login = self._options.ssh or ""
                record.held = record.held or bool(waits["awaited"])
            options, folder = self._options.for_job(job.spec), self._folder(job, record)
            name, slot = self.name(job, record.first), self._slots.take(job)
            shared = slot and f"{slot}{self._suffix}"
            if shared or waits["awaited"]:
                check_joinable(options.sbatch or ())
            request = _plan.request(
                job, pods, options, supervisor, name=name, shared_name=shared, folder=folder
            )
            request["plan"] |= {**waits, "root": root, "output": self.output(job)}
            request["snapshot"] = job.snapshot and _digest(job.snapshot)
            request["sends_input"] = self.dependencies.sends_input(job, root)
            answer = self._submit(job, request)
            with _record.changing(job) as record:
                record.slurm_id = record.slurm_id or answer["id"]
                record.warnings = answer["warnings"]
        with _record.changing(job):  # it may have inherited its allocation
            pass
        if all(dependency.met for dependency in job.dependencies):  # or nobody asks about it yet
            self.watcher.watch(job)
            self.watcher.expect_news()

    def _submit(self, job: Job, request: dict[str, Any]) -> Any:
        """Sends what the cluster lacks, which for most points of a sweep is nothing."""
        plan = request["plan"]
        request["programs"], files = _plan.programs()

        def submit() -> Any:
            where = {"folder": plan["folder"], "root": plan["root"]}
            return self._login.call("submit", **where, request=request)

        for _ in range(5):
            match (answer := submit()).get("lacks"):
                case None:
                    return answer
                case "programs":
                    request["files"] = files
                case "input":
                    self.dependencies.upload(job, plan["input"])
                case "snapshot":
                    assert job.snapshot
                    with self._uploading:  # another job may have just sent the same code
                        if submit().get("lacks") == "snapshot":
                            self._upload(job.snapshot, request["snapshot"])
        raise UnavailableError(f"the cluster still lacks its {answer['lacks']}")

    def _upload(self, snapshot: Path, digest: str) -> None:
        where = {"root": self.root(), "digest": digest, "token": os.urandom(4).hex()}
        with snapshot.open("rb") as file:
            while data := file.read(_PIECE):
                text = base64.b64encode(data).decode()
                self._login.call("upload", **where, data=text, last=not file.peek(1))

    def stop(self, job: Job, *, force: bool) -> None:
        record = _record.load(job)
        if record is None or record.ended or (job.restarting and record.over):
            return
        now = time.time()
        overdue = now > (record.stopped_at or now) + job.spec.grace_period + _PATIENCE_SECONDS
        request = {"attempt": job.attempt, "final": not job.restarting, "force": force}
        request["interrupted"] = job.interrupted
        if not job.restarting:
            # Noted first, so that the cancellation is never taken for someone else's.
            with _record.changing(job) as record:
                record.stopped_at = record.stopped_at or now
        where = {"folder": self._folder(job, record), "name": self.name(job, record.first)}
        if now < record.cancelled_at + _PATIENCE_SECONDS:
            return
        where["slurm_id"] = record.slurm_id
        if self._login.call("stop", **where, request=request, cancel=overdue):
            with _record.changing(job) as record:
                record.cancelled_at = now
        self.watcher.expect_news()

    def release(self, job: Job) -> None:
        record = _record.load(job)
        if record is None or record.released:
            return
        handed_on = job.restarting and record.goes_on
        if not handed_on:
            requeued = record.slurm_id if record.slurm_state not in ("", *FINAL) else None
            how = {"requeued": requeued, "ran": record.claimed, "last": _last(job, record)}
            self._login.call("release", folder=self._folder(job, record), **how)
            self._slots.free(job)
        with _record.changing(job) as record:
            record.handed_on, record.released = handed_on, not handed_on
            record.ended = record.ended or not handed_on

    # Files

    def keep_outputs(self, job: Job) -> Sequence[str]:
        record = _record.load(job)
        if record is None or (job.restarting and record.goes_on):
            return ()
        if record.kept is None and not record.released:
            kept = _files.keep(self._login, job, record, self._folder(job, record))
            with _record.changing(job) as record:
                record.kept = kept
        if record.kept and record.kept["problem"]:
            raise OarlockError(record.kept["problem"])
        return [*record.kept["warnings"]] if record.kept else ()

    def read_files(self, job: Job, path: str) -> Iterator[bytes]:
        self._log_in_if_in_foreground()
        return _files.read(self._login, job, path, self.output(job), self._unreleased(job))

    def list_files(self, job: Job, path: str, limit: int) -> Sequence[FileEntry]:
        self._log_in_if_in_foreground()
        allocation = self._unreleased(job)
        return _files.entries(self._login, job, path, self.output(job), allocation, limit)

    def _unreleased(self, job: Job) -> str | None:
        record = _record.load(job)
        return self._folder(job, record) if record and not record.released else None

    # Inside replicas

    def enter(
        self, job: Job, replica: str, command: Sequence[str], terminal: tuple[int, int] | None
    ) -> PodProcess:
        return _inside.enter(self._login, job, self._live_folder(job), replica, command, terminal)

    def run_script(
        self, job: Job, replicas: Sequence[str], script: str, timeout: float
    ) -> dict[str, str | OarlockError]:
        try:
            folder = self._live_folder(job)
            return _inside.run_script(self._login, job, folder, replicas, script, timeout)
        except OarlockError as error:
            return dict.fromkeys(replicas, error)

    def _live_folder(self, job: Job) -> str:
        record = _record.load(job)
        if record is None or record.over or record.ended:
            raise UnavailableError(NOT_RUNNING)
        self._log_in_if_in_foreground()
        return self._folder(job, record)

    # The cluster

    def submit_limit(self) -> int | None:
        """None if the site has none, or cannot be asked."""
        if time.monotonic() > self._limit_until:
            self._limit_until = time.monotonic() + _MEMORY_SECONDS
            asked = self._options.model_dump(include={"account", "qos", "partition"})
            with contextlib.suppress(OarlockError):
                self._limit = self._login.call("submit_limit", **asked)
        return self._limit

    def nodes(self) -> QuotaSummary:
        self.log_in()
        return _nodes.summary(self._login.call("nodes"), self._options.partition)

    def diagnose(self, trial: Job) -> Iterator[Check]:
        try:
            self.log_in()
            found = self._login.call("inspect", root=(root := self.root()))
        except OarlockError as error:
            yield Check("login", False, str(error))
            return
        yield Check(
            "login", True, f"{self._options.ssh or 'this machine'}, Python {found['python']}"
        )
        yield Check(
            "folder", not found["unwritable"], ": ".join(filter(None, [root, found["unwritable"]]))
        )
        if missing := ", ".join(found["missing"]):
            where = "in a shell that is not interactive" if self._ssh else "here; is ssh left out?"
            yield Check("commands", False, f"{missing}: not on the PATH {where}")
            return
        words = _script.arguments(trial, self._options, "oarlock-doctor")
        script = _script.batch_script(words, self._options.python)
        try:
            self._login.call("try_script", script=script, flags=[*flags_of(words)])
            yield Check("sbatch", True, "it would accept a job with these options")
        except OarlockError as error:
            yield Check("sbatch", False, str(error))
            if isinstance(error, UnavailableError):
                return
        quota = self.nodes()
        yield Check("nodes", bool(quota.nodes), f"{len(quota.nodes)}, with {quota.total}")
        tools = ", ".join(self._login.call("container_tools"))
        yield Check("containers", True, tools or "no Apptainer or Pyxis, so images are ignored")


def _last(job: Job, record: Record) -> dict[str, Any] | None:
    """What the cluster is told of a job that ends with this attempt."""
    if not job.verdict:
        return None
    lost = bool(record.kept and record.kept["problem"])
    succeeded = record.state.get("cause") == "succeeded"
    # Where the host may yet change its verdict, held jobs are left to wait for it.
    certain = not lost and succeeded == (job.verdict == JobStatus.SUCCEEDED)
    return {
        "status": job.verdict if certain else None,
        "duration": _record.span(job)[1],
        "is_point": bool(job.point),
        "outputs": job.spec.outputs,
    }


def _digest(snapshot: Path) -> str:
    try:
        status = snapshot.stat()
        return _hash(snapshot, status.st_ino, status.st_mtime_ns)
    except FileNotFoundError:
        raise OarlockError(f"its snapshot, {snapshot}, has been deleted") from None


@lru_cache(16)
def _hash(snapshot: Path, *_stamp: int) -> str:
    """Once for all the points of a sweep."""
    with snapshot.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
