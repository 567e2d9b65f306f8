"""What a runtime needs to run replicas as processes."""

import contextlib
import io
import os
import select
import shutil
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from oarlock._contracts.pod_process import PodProcess
from oarlock._contracts.runtime import RuntimeClient
from oarlock._files import accounts
from oarlock._files.as_account import run_as
from oarlock._files.logs import LogFile
from oarlock._model.attempt import Job
from oarlock._model.errors import OarlockError, UnavailableError
from oarlock._model.job import ReplicaState
from oarlock._model.pod import Pod
from oarlock._supervisor import environment, plans
from oarlock._supervisor.launcher import Launcher
from oarlock._supervisor.replica import LocalReplica
from oarlock._supervisor.standalone import cgroups, temporary
from oarlock._supervisor.standalone.files import open_fifo

_ENTER = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from standalone import entering; entering.main(*sys.argv[2:])"
)
_REMOTE_ATTACH_SECONDS = 60
_MAX_REPORT = 16 << 20


class ReplicaSupervisor:
    """Runs a runtime's replicas as processes, each under a supervisor that outlives the controller.

    A supervisor waits for its pod's `wait_for` ports, writes the pod's files, and runs its command
    in the job's snapshot or working directory. It keeps the log and the report in
    `job.replica_folder`, where the runtime's default `read_log` and `read_report` find them.
    It ends the whole process tree when the command exits, when it is asked to, or at the job's
    timeout. All state is on disk, so every method can be repeated, by a later process too.

    Make one in the runtime's constructor; that does no I/O. Most methods are for replicas on this
    machine. `archive` and `plan` are for machines that have no Oarlock.
    """

    capabilities: ClassVar[Collection[str]] = (
        *("files", "secret", "timeout", "grace_period", "usage", "warn_signal"),
    )
    """What a runtime that starts its replicas this way can claim.

    It can claim `exec` and `attach` too, if it passes on those three methods.
    """

    def __init__(self, runtime: RuntimeClient) -> None:
        self._runtime = runtime
        self._context = runtime.context
        self._launcher = Launcher()

    @staticmethod
    def capture_environment() -> Mapping[str, str]:
        """For `capture_environment`: this process's variables, umask, niceness, CPUs and limits.

        `start` gives them to the replicas, which otherwise inherit no variables at all.
        """
        return environment.capture()

    def start(
        self,
        job: Job,
        pods: Sequence[Pod],
        *,
        hosts: Mapping[str, str] | None = None,
        unset: Collection[str] = (),
        cgroup: str | None = None,
    ) -> None:
        """For `create_pods`: start each pod that was never started, without waiting for it.

        It fetches the job's input, so `input_dir` can give `job.dependencies[0].folder()`.

        Args:
            pods: To wrap a command or add variables, pass copies from `dataclasses.replace`.
            hosts: By replica name, the real hosts, if `allot` gave placeholders.
            unset: Variables of the submitting shell that the replicas must not inherit.
            cgroup: One with the memory controller, in which each pod that requests memory gets
                its own, with that limit.

        Raises:
            UnavailableError: The supervisors could not be started, as on a full disk.
            OarlockError: The job's snapshot is missing or damaged.
        """
        values = {job.placeholder(name): host for name, host in (hosts or {}).items()}
        secret = job.placeholder("secret")
        if any(pod.mentions(secret) for pod in pods):
            values[secret] = self._runtime.attempt_secret(job)
        filled = [pod.fill(values) for pod in pods] if values else pods
        plan = plans.launcher_plan(self._context, job, filled, unset)
        for pod, replica in zip(pods, plan["replicas"], strict=True) if cgroup else ():
            if limit := int(pod.resources.get("memory", 0)):
                replica["cgroup"] = [f"{cgroup}/oarlock-{job.id}.{job.attempt}.{pod.name}", limit]
        self._launcher.launch(plan)

    def observe(self, job: Job) -> Sequence[ReplicaState]:
        """For `list_pods`: the replicas that were started. A lost one has failed, `disrupted`."""
        return [state for replica in self._replicas(job) if (state := replica.observe())]

    def last_output_at(self, job: Job) -> float | None:
        """For `last_output_at`: when any replica last printed."""
        folders = (job.replica_folder(f"{role}-{index}") for role, index in job.members())
        return max(filter(None, map(_last_output_at, folders)), default=None)

    def stop(self, job: Job, *, force: bool = False) -> None:
        """For `stop_pods`: begin to end every replica. One that has not started never will.

        Args:
            force: Send KILL now. Otherwise send TERM, and KILL after the pod's grace period.
        """
        warn = job.interrupted and bool(job.spec.warn_signal)
        if lost := [one for one in self._replicas(job) if not one.stop(force=force, warn=warn)]:
            from oarlock._supervisor.survivors import end_survivors

            end_survivors(lost, plans.home_marker(self._context))

    def keep_outputs(self, job: Job) -> Sequence[str]:
        """For `keep_outputs`: copy the job's `outputs` to `job.output_folder`."""
        states = self.observe(job) if job.spec.outputs else ()
        if not any(state.started_at for state in states):
            return ()
        from oarlock._supervisor.outputs import keep

        return keep(job, failed=any(_went_wrong(job, state) for state in states))

    def release(self, job: Job) -> None:
        """For `release`: remove the pods' files and the attempt's secret. Logs and reports stay.

        Unless the job is `restarting`, it ends the process that the replicas shared for `preload`.
        """
        if job.spec.preload and not job.restarting:
            from oarlock._supervisor.survivors import end_marked

            end_marked([plans.shared_marker(job)], home=plans.home_marker(self._context))
        replicas = self._replicas(job)
        left = [path for replica in replicas for path in temporary.recorded(replica.folder)]
        left += [f"{plans.own_folder(job, f'{role}-{n}')}/files" for role, n in job.members()]
        with contextlib.suppress(OarlockError):  # as when the account has been removed
            run_as(job.account, _remove_folders, left)
        for replica in replicas:
            Path(replica.control).unlink(missing_ok=True)  # a supervisor that was killed left it
            cgroups.remove_recorded(replica.folder)
            Path(replica.folder, "environ").unlink(missing_ok=True)
        job.replica_folder("secret").unlink(missing_ok=True)

    def read_report(self, job: Job, replica: str) -> str:
        """For `read_report`, if the runtime has an `accounts_folder`."""
        report = _read_report(job.replica_folder(replica))
        if job.account:
            with contextlib.suppress(OarlockError, OSError):  # the job can put anything there
                report = run_as(job.account, _read_report, plans.own_folder(job, replica)) + report
        return report

    def exec_in_pod(
        self,
        job: Job,
        replica: str,
        command: Sequence[str],
        terminal: tuple[int, int] | None = None,
    ) -> PodProcess:
        """For `exec_in_pod`. What the command leaves running is ended with it."""
        program = [sys.executable, "-IS", "-c", _ENTER, os.path.dirname(__file__)]
        where = [str(job.replica_folder(replica)), *map(str, _credentials(job))]
        return self.connect([*program, *where], command, terminal)

    def attach_to_pod(self, job: Job, terminal: tuple[int, int] | None = None) -> PodProcess:
        """Does the work of `RuntimeClient.attach_to_pod`."""
        return self.exec_in_pod(job, "{}-{}".format(*job.members()[0]), (), terminal)

    def run_in_pods(
        self, job: Job, replicas: Sequence[str], script: str, timeout: float
    ) -> Mapping[str, str | OarlockError]:
        """Does the work of `RuntimeClient.run_in_pods`."""
        from concurrent.futures import ThreadPoolExecutor

        from oarlock._supervisor.standalone.running import NotRunningError, RunningReplica

        account = _credentials(job)

        def run(replica: str) -> str | OarlockError:
            try:
                running = RunningReplica(str(job.replica_folder(replica)), account)
                return running.run_script(script, timeout)
            except (NotRunningError, OSError) as error:
                return UnavailableError(str(error))

        with ThreadPoolExecutor(64) as pool:
            return dict(zip(replicas, pool.map(run, replicas), strict=True))

    def listen(self, stop: threading.Event) -> None:
        """For `start_listener("task", stop)`: `notify` when a replica starts or ends.

        Returns at once. While nobody listens, a supervisor that ends starts the controller.
        """
        self._context.folder.mkdir(parents=True, exist_ok=True)
        events = open_fifo(str(self._context.folder / "events"))
        threading.Thread(target=self._listen, args=(events, stop), daemon=True).start()

    def close(self) -> None:
        """For `close`: end the process that forks supervisors. Replicas keep running."""
        self._launcher.close()

    @staticmethod
    def archive() -> bytes:
        """The supervisor as a zip file, which Python 3.6 or later runs with nothing installed.

        `python3 ARCHIVE PLAN VALUES` runs one replica in the foreground. Both arguments are JSON
        files. PLAN is from `plan`. VALUES has a text for each name that was given to
        `Job.placeholder`, as in `{"worker-0": "node17", "secret": "..."}`, except `files`.

        The replica inherits that process's variables, and TERM stops it gracefully. The exit status
        is the command's, or 128 plus its signal. It is 127 if the program could not be run, and 126
        if its files or working directory were the obstacle; the log says why. It is 125 if the
        command was never tried, or if it was stopped or timed out and then exited with 0.
        A folder's replica never runs twice. QUIT stops it at once. The FIFO `control` in its folder
        takes N, to send the job's warning signal, and P, for a stop that begins with that signal.

        On the replica's machine, `python3 ARCHIVE --script FOLDER SECONDS` runs its standard input
        as `run_in_pods` asks, or exits with 1 and the obstacle. For `--enter`, see `connect`.
        """
        import zipfile

        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            sources = sorted(Path(__file__).with_name("standalone").glob("*.py"))
            texts = {f"standalone/{path.name}": path.read_bytes() for path in sources}
            texts["__main__.py"] = b"from standalone.foreground import main\n\nmain()\n"
            for name, text in texts.items():
                archive.writestr(zipfile.ZipInfo(name), text)  # undated, so always the same bytes
        return data.getvalue()

    @staticmethod
    def connect(
        program: Sequence[str], command: Sequence[str], terminal: tuple[int, int] | None = None
    ) -> PodProcess:
        """For `exec_in_pod` on another machine; with an empty `command`, for `attach_to_pod`.

        Args:
            program: Runs `python3 ARCHIVE --enter FOLDER` where the replica is, as through ssh.

        Raises:
            UnavailableError: The program failed, or the replica is not running.
        """
        from oarlock._supervisor.entered import Entered

        return Entered(program, command, terminal)

    def plan(self, job: Job, pod: Pod, *, folder: str, cwd: str) -> dict[str, Any]:
        """Offline: what `archive` needs to run the pod, in JSON's types. It holds no secret.

        Args:
            folder: The full path, on that machine, for the replica's log (see `LogFile`), its
                `report` and its records. It may hold placeholders, as may `cwd`.
            cwd: Where the command runs. Unpack the job's snapshot there first.
        """
        return {
            **plans.job_plan(self._context, job, cwd),
            **plans.replica_plan(pod, folder),
            "default_env": dict(pod.default_env),
            "sitecustomize": pod.sitecustomize,
            "stdin": plans.stdin_of(job, pod),
            "attach_seconds": _REMOTE_ATTACH_SECONDS,
        }

    def _replicas(self, job: Job) -> list[LocalReplica]:
        return [LocalReplica(self._context.folder, job, *member) for member in job.members()]

    def _listen(self, events: int, stop: threading.Event) -> None:
        poll = select.poll()
        poll.register(events, select.POLLIN)
        while not stop.is_set():
            if poll.poll(1000):
                with contextlib.suppress(BlockingIOError):
                    for job_id in dict.fromkeys(os.read(events, 1 << 20).decode().split()):
                        self._runtime.notify("task", job_id)
        os.close(events)


def _credentials(job: Job) -> list[int]:
    return accounts.credentials(job.account) if job.account else []


def _remove_folders(folders: Sequence[str]) -> None:
    for folder in folders:
        with contextlib.suppress(RecursionError):
            shutil.rmtree(folder, ignore_errors=True)


def _read_report(folder: Path) -> str:
    try:
        with open(os.open(folder / "report", os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return (file.read(_MAX_REPORT) or b"").decode(errors="replace")
    except FileNotFoundError:
        return ""


def _went_wrong(job: Job, state: ReplicaState) -> bool:
    stopped = state.status == "terminated" and not job.spec.roles[state.role].service
    return stopped or state.status == "failed"


def _last_output_at(folder: Path) -> float | None:
    """A deleted log may have been written until its folder last changed."""
    try:
        return LogFile(folder).last_written() or folder.stat().st_mtime
    except FileNotFoundError:
        return time.time()
