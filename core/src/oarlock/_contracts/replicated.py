"""The base class of frameworks: it builds their pods, and runs them on any runtime."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from oarlock._contracts.commands import only_reads_input
from oarlock._contracts.error_lines import last_exception
from oarlock._contracts.gang import Gang
from oarlock._contracts.job import JobInterface
from oarlock._contracts.pod_building import build_pods, check_pods
from oarlock._contracts.restarts import with_restart_plan
from oarlock._contracts.roles import (
    Role,
    awaited_roles,
    check_order,
    check_roles,
    known_role,
    open_ports,
)
from oarlock._contracts.runtime import Manifest
from oarlock._contracts.verdicts import INPUT_CUT_SHORT, NO_INPUT, blame
from oarlock._model.attempt import AttemptStatus, Failure, Job, RetryBudget
from oarlock._model.errors import UnavailableError
from oarlock._model.job import ReplicaState
from oarlock._model.log import LogPage, LogRequest
from oarlock._model.pod import Peers, Pod, Replica
from oarlock._model.spec import JobSpec

_BROKEN_CONNECTION = re.compile(
    r"(?i)connection (reset|closed|refused|was likely closed)|broken ?pipe|connection\w*error"
)


class ReplicatedJob(JobInterface):
    """A framework. Set `framework` and `roles`, and override `environment`.

    The methods to override are pure: no I/O, no hosts or ports of their own, and the same
    answer every time. With no `roles`, a job may name any.
    """

    roles: ClassVar[Mapping[str, Role]] = {}

    # What a framework supplies

    def configure(self, spec: JobSpec) -> JobSpec:
        """At submission: add the framework's defaults. The job's roles are already checked.

        Raises:
            InputError: The job is wrong for this framework, and nothing is stored.
        """
        return spec

    def environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        """The variables that join this replica to the others. A job may not set them.

        It is called for each replica, at submission and for each attempt, as are the next six.

        Args:
            peers: The whole gang by role, with each replica's host and ports. Also `replica.peers`.
        """
        return {}

    def default_environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        """Variables that the job, or the submitting shell, may override."""
        return {}

    def command(self, replica: Replica) -> Sequence[str]:
        """The program and its arguments; empty for the image's own."""
        command = replica.spec.command or ()
        return ("/bin/sh", "-c", command) if isinstance(command, str) else command

    def replica_files(self, replica: Replica) -> Mapping[str, str]:
        """The text of small files by name, such as a host file. At most 256 KiB in all.

        `replica.file(name)` gives a file's path, and `$OARLOCK_FILES_DIR` is their folder. A file
        that starts with `#!` is executable. The text may hold `replica.secret`.
        """
        return {}

    def ready_command(self, replica: Replica) -> Sequence[str]:
        """A program and its arguments that must succeed before the replica's command starts.

        It runs in the replica once the ports that it waits for are open, and again every second
        until it exits with 0. Use it where an open port does not mean ready. The command then
        starts through `/bin/sh`, which may drop variables whose names a shell cannot use.
        """
        return ()

    def labels(self, replica: Replica) -> Mapping[str, str]:
        """Labels for the replica's pod."""
        return {}

    def python_startup(self, replica: Replica) -> str:
        """Source that each Python process of the replica runs as it starts.

        It may call `report(text)` to add a line to the replica's report, of which a pod keeps the
        last 2 KB. It must be quick, print and raise nothing, and run on Python 3.6.
        It does not run where PYTHONPATH is replaced or ignored, nor on every runtime.
        """
        return ""

    def attempt_warnings(
        self, job: Job, replicas: Sequence[ReplicaState], reports: Mapping[str, Sequence[str]]
    ) -> Sequence[str]:
        """What is doubtful about an attempt that has succeeded or failed. Its verdict stands.

        `reports` has each replica's lines, by its name, from all attempts so far, oldest first.
        """
        return ()

    def succeeded(self, job: Job, replicas: Sequence[ReplicaState]) -> bool:
        """Whether the attempt has succeeded. Asked whenever its replicas are looked at.

        Args:
            replicas: Those that are not services, finished or not.
        """
        return all(replica.status == "succeeded" for replica in replicas)

    def tolerates(self, job: Job, failed: ReplicaState, replicas: Sequence[ReplicaState]) -> bool:
        """Whether the attempt goes on without `failed`. Otherwise the whole gang is stopped."""
        return False

    def retry_budget(self, job: Job, failed: ReplicaState) -> RetryBudget | None:
        """What a restart after this failure counts against; None for `max_restarts`."""
        return None

    def find_error(self, lines: Sequence[str]) -> str | None:
        """The exception in the last lines of a replica's log, if there is one."""
        return last_exception(lines)

    def inner_exit_codes(self, lines: Sequence[str]) -> Collection[int]:
        """Exit codes that a launcher reports in the log, for `fatal_exit_codes`."""
        return ()

    def is_collateral(self, error: str) -> bool:
        """Whether `error` is what a replica says when a peer has died.

        Such a failure is secondary: the host waits a moment for the original one, and reports that.
        """
        return bool(_BROKEN_CONNECTION.search(error))

    # The job verbs

    def prepare(self, spec: JobSpec) -> JobSpec:
        check_roles(self.framework, self.roles, spec)
        # Stored with the job, so that it can still be judged if this plugin is uninstalled.
        roles = {
            name: role.model_copy(
                update={"service": role.service or known_role(self.roles, name).service}
            )
            for name, role in spec.roles.items()
        }
        spec = self.configure(spec.model_copy(update={"roles": roles}))
        check_order(self.roles, spec)
        return spec

    def render(self, job: Job) -> Sequence[Manifest]:
        pods = build_pods(self, job, dry_run=True)
        check_pods(self, job, pods)
        gang = self.gang.preview_gang(job, pods)
        rendered = self.runtime.render_pods(job, self._bind(job, pods, gang))
        return [gang.details["manifest"], *rendered] if "manifest" in gang.details else rendered

    def submit(self, job: Job) -> None:
        # A runtime that refused the pods may refuse addresses too, once they have gone.
        with self._dropping_empty_gang(job):
            pods: Sequence[Pod] = build_pods(self, job, dry_run=False)
        gang = self.gang.create_gang(job, pods)
        if gang.state == "waiting":
            raise UnavailableError(gang.reason)
        with self._dropping_empty_gang(job):
            if "restarts" in self.runtime.capabilities:
                later = partial(build_pods, self, dry_run=False, addresses_of=job)
                job, pods = with_restart_plan(self, job, pods, later)
            self.runtime.create_pods(job, self._bind(job, pods, gang))

    @contextlib.contextmanager
    def _dropping_empty_gang(self, job: Job) -> Iterator[None]:
        """A gang with no pods to show for it would hold resources that others are waiting for."""
        try:
            yield
        except UnavailableError:
            with contextlib.suppress(UnavailableError):
                if self._may_exist(job) and not any(r.live for r in self.runtime.list_pods(job)):
                    self.gang.delete_gang(job)
            raise

    def get_status(self, job: Job) -> AttemptStatus:
        found = self.runtime.list_pods(job) if self._may_exist(job) else ()
        seen = {(state.role, state.index): state for state in found}
        replicas = tuple(seen.get(member) or _absent(job, *member) for member in job.members())
        status = AttemptStatus(
            phase="running", live=any(state.live for state in seen.values()), replicas=replicas
        )
        if whole := self.runtime.attempt_failure(job):
            return replace(status, phase="failed", failure=whole)
        failed = [replica for replica in replicas if replica.status == "failed"]
        fatal = [replica for replica in failed if not self.tolerates(job, replica, replicas)]
        pending = [replica for replica in replicas if replica.status == "pending"]

        def serves(replica: ReplicaState) -> bool:
            return job.spec.roles[replica.role].service

        workers = [replica for replica in replicas if not serves(replica)]
        # A success rule that forgives lost workers must not forgive what took them all down.
        taken_down = any(map(serves, fatal)) and not all(map(serves, failed))
        if self.succeeded(job, workers) and not taken_down:
            return replace(status, phase="succeeded", warnings=self._warnings(job, replicas))
        if fatal:
            failure, warnings = blame(self, job, fatal, replicas), self._warnings(job, replicas)
            return replace(status, phase="failed", failure=failure, warnings=warnings)
        going_on = pending or any(replica.status == "running" for replica in replicas)
        if "restarts" in self.runtime.capabilities and not going_on:
            # The runtime has ended the attempt, by rules that only approximate the framework's.
            early = Failure(message=f"its replicas ended before {self.framework} had succeeded")
            failure = blame(self, job, failed, replicas) if failed else early
            return replace(status, phase="failed", failure=failure)
        if job.spec.stall_timeout:
            status = replace(status, last_output_at=self.runtime.last_output_at(job))
        if pending:
            return self._while_pending(job, status, pending)
        if failed:
            status = replace(status, reason=f"going on without {', '.join(r.name for r in failed)}")
        elif said := next((r for r in replicas if r.status == "running" and r.reason), None):
            status = replace(status, reason=f"{said.name}: {said.reason}")
        return status

    def update(self, job: Job) -> None:
        self.runtime.update_pods(job)

    def stop(self, job: Job, *, force: bool = False) -> None:
        if self._may_exist(job):
            self.runtime.stop_pods(job, force=force)

    def delete(self, job: Job) -> None:
        if self._may_exist(job):
            self.gang.delete_gang(job)
            self.runtime.release(job)

    def get_log(self, job: Job, request: LogRequest) -> LogPage:
        return self.runtime.read_log(job, request)

    def _may_exist(self, job: Job) -> bool:
        return job.launched or self.runtime.has_allocated(job)

    def _bind(self, job: Job, pods: Sequence[Pod], gang: Gang) -> list[Pod]:
        return [self.gang.bind_pod_to_gang(job, pod, gang) for pod in pods]

    # Verdicts

    def _while_pending(
        self, job: Job, status: AttemptStatus, pending: Sequence[ReplicaState]
    ) -> AttemptStatus:
        waiting = {replica.role for replica in pending}
        awaited = {other for role in waiting for other in awaited_roles(self.roles, job.spec, role)}
        for peer in status.replicas:
            has_ports = peer.role in awaited and open_ports(self.roles, job.spec, peer.role)
            if peer.status == "succeeded" and has_ports:
                failure = Failure(
                    message=f"{peer.name} exited while {pending[0].name} waited for its ports",
                    collateral=True,  # the waiting replica may just be about to start
                )
                return replace(status, phase="failed", failure=failure)
        gang = self.gang.get_gang(job) if job.launched else None
        if gang and gang.state == "withdrawn":
            failure = Failure(message=gang.reason, requeue=True)
            return replace(status, phase="failed", failure=failure)
        own = next((f"{r.name}: {r.reason}" for r in pending if r.reason), "")
        reason = "; ".join(filter(None, [own, gang.reason if gang else ""]))
        return replace(status, phase="pending", reason=reason)

    def _warnings(self, job: Job, replicas: Sequence[ReplicaState]) -> tuple[str, ...]:
        commands = [role.command for role in job.spec.roles.values()]
        if not job.stdin and any(map(only_reads_input, commands)):
            return (f"the command had nothing to run: {NO_INPUT}",)
        first = replicas[0].name
        if job.stdin and "input cut short" in self.runtime.read_report(job, first).splitlines():
            return (INPUT_CUT_SHORT,)
        if type(self).attempt_warnings is ReplicatedJob.attempt_warnings:
            return ()
        attempts = [replace(job, attempt=number) for number in range(1, job.attempt + 1)]
        reports = {
            replica.name: [
                line
                for attempt in attempts
                for line in self.runtime.read_report(attempt, replica.name).splitlines()
            ]
            for replica in replicas
        }
        return tuple(self.attempt_warnings(job, replicas, reports))


def _absent(job: Job, role: str, index: int) -> ReplicaState:
    if not job.launched:
        return ReplicaState(role=role, index=index)
    return ReplicaState(role=role, index=index, status="failed", disrupted=True, reason="vanished")
