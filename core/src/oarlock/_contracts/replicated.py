"""The base class of frameworks: it builds their pods, and runs them on any runtime."""

import contextlib
import graphlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from oarlock._contracts.commands import only_reads_input, when_ready
from oarlock._contracts.error_lines import last_exception
from oarlock._contracts.gang import Gang
from oarlock._contracts.job import JobInterface
from oarlock._contracts.python_startup import as_sitecustomize
from oarlock._contracts.restarts import with_restart_plan
from oarlock._contracts.runtime import Manifest
from oarlock._contracts.variables import (
    FILES_DIR,
    INPUT_DIR,
    expand,
    gang_references,
    job_environment,
    replica_environment,
)
from oarlock._contracts.verdicts import INPUT_CUT_SHORT, NO_INPUT, blame
from oarlock._model.attempt import AttemptStatus, Failure, Job, RetryBudget
from oarlock._model.errors import InputError, UnavailableError, suggest
from oarlock._model.job import ReplicaState
from oarlock._model.log import LogPage, LogRequest
from oarlock._model.pod import Endpoint, Peers, Pod, Replica
from oarlock._model.spec import JobSpec

_FILE_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_MAX_FILE_BYTES = 256 << 10
_BROKEN_CONNECTION = re.compile(
    r"(?i)connection (reset|closed|refused|was likely closed)|broken ?pipe|connection\w*error"
)


@dataclass(frozen=True)
class Role:
    """A role that a framework knows.

    Others wait for the `ports` of a `service`; it does not count towards success, and is
    stopped at the end. `spare_ports` are allocated too, but never waited for.
    `multiprocess` allows `processes` above 1; the framework's `command` must start them.
    `grace_period` shortens the job's, for a role that has nothing to save.
    """

    ports: Sequence[str] = ()
    service: bool = False
    spare_ports: Sequence[str] = ()
    start_after: Sequence[str] = ()
    max_replicas: int | None = None
    multiprocess: bool = False
    grace_period: float | None = None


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
        self._check_roles(spec)
        # Stored with the job, so that it can still be judged if this plugin is uninstalled.
        roles = {
            name: role.model_copy(update={"service": role.service or self._role(name).service})
            for name, role in spec.roles.items()
        }
        spec = self.configure(spec.model_copy(update={"roles": roles}))
        if all(role.service for role in spec.roles.values()):
            message = "every role is a service, so the job could never end; add one that works"
            raise InputError(message, field="roles")
        try:
            order = {name: self._awaited_roles(spec, name) for name in spec.roles}
            graphlib.TopologicalSorter(order).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            message = f"{' -> '.join(cycle)} wait for each other; remove one start_after"
            raise InputError(message, field=f"roles.{cycle[0]}.start_after") from None
        return spec

    def render(self, job: Job) -> Sequence[Manifest]:
        pods = self._pods(job, dry_run=True)
        self._check_capabilities(job, pods)
        gang = self.gang.preview_gang(job, pods)
        rendered = self.runtime.render_pods(job, self._bind(job, pods, gang))
        return [gang.details["manifest"], *rendered] if "manifest" in gang.details else rendered

    def submit(self, job: Job) -> None:
        # A runtime that refused the pods may refuse addresses too, once they have gone.
        with self._dropping_empty_gang(job):
            pods: Sequence[Pod] = self._pods(job, dry_run=False)
        gang = self.gang.create_gang(job, pods)
        if gang.state == "waiting":
            raise UnavailableError(gang.reason)
        with self._dropping_empty_gang(job):
            if "restarts" in self.runtime.capabilities:
                later = partial(self._pods, dry_run=False, addresses_of=job)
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

    # Roles

    def _role(self, name: str) -> Role:
        return self.roles.get(name) or Role()

    def _check_roles(self, spec: JobSpec) -> None:
        for name, role in spec.roles.items():
            known, where = self._role(name), f"roles.{name}"
            if self.roles and name not in self.roles:
                hint = suggest(name, self.roles, "its roles")
                raise InputError(f"{self.framework} has no such role; {hint}", field=where)
            if known.max_replicas is not None and role.bounds[1] > known.max_replicas:
                message = f"{self.framework} allows at most {known.max_replicas} of this role"
                raise InputError(message, field=f"{where}.replicas")
            if role.processes > 1 and not known.multiprocess:
                # More replicas of a framework with no roles of its own would not be joined.
                other = "choose a framework that starts and joins several, such as pytorch"
                fix = "use more replicas" if self.roles else other
                message = f"{self.framework} runs one process per replica; {fix}"
                raise InputError(message, field=f"{where}.processes")
            for other in role.start_after:
                if other not in spec.roles:
                    message = f"no role is named {other}; {suggest(other, spec.roles, 'roles')}"
                elif not self._open_ports(spec, other):
                    message = f'{other} has no port to wait for; give it ports = ["main"]'
                else:
                    continue
                raise InputError(message, field=f"{where}.start_after")

    def _open_ports(self, spec: JobSpec, role: str) -> list[str]:
        return list(dict.fromkeys([*self._role(role).ports, *spec.roles[role].ports]))

    def _awaited_roles(self, spec: JobSpec, name: str) -> list[str]:
        role = spec.roles[name]
        named = {*role.start_after, *self._role(name).start_after}
        return [
            other
            for other, candidate in spec.roles.items()
            if other in named or (candidate.service and not role.service)
        ]

    # Pods

    def _peers(self, job: Job, addresses_of: Job, *, dry_run: bool) -> Peers:
        ports = {
            role: [*self._open_ports(job.spec, role), *self._role(role).spare_ports] or ["main"]
            for role in job.sizes
        }
        addresses = self.runtime.allot(addresses_of, ports, dry_run=dry_run)
        peers: dict[str, list[Replica]] = {role: [] for role in (*self.roles, *job.sizes)}
        members = [(role, index) for role in peers for index in range(job.sizes.get(role, 0))]
        for rank, (role, index) in enumerate(members):
            host, numbers = addresses[f"{role}-{index}"]
            ordered = {port: numbers[port] for port in ports[role]}
            peers[role].append(
                Replica(
                    role=role,
                    index=index,
                    rank=rank,
                    host=host,
                    ports=ordered,
                    job=job,
                    peers=peers,
                )
            )
        return peers

    def _pods(self, job: Job, *, dry_run: bool, addresses_of: Job | None = None) -> list[Pod]:
        peers = self._peers(job, addresses_of or job, dry_run=dry_run)
        shared = job_environment(job, peers)
        if job.dependencies and (input_dir := self.runtime.input_dir(job)):
            shared[INPUT_DIR] = input_dir
        references = gang_references(peers) if job.spec.expand else {}
        pods = []
        for role in filter(peers.get, peers):
            wait_for = tuple(
                Endpoint(peer.name, peer.host, peer.ports[port])
                for other in self._awaited_roles(job.spec, role)
                for peer in peers[other]
                for port in self._open_ports(job.spec, other)
            )
            for replica in peers[role]:
                pod = self._pod(replica, peers, shared, wait_for)
                pod = expand(pod, replica, references) if job.spec.expand else pod
                pods.append(when_ready(pod, self.ready_command(replica)))
        return pods

    def _pod(
        self,
        replica: Replica,
        peers: Peers,
        shared: Mapping[str, str],
        wait_for: tuple[Endpoint, ...],
    ) -> Pod:
        spec, role = replica.job.spec, replica.spec
        given = {**self.environment(replica, peers), **shared, **replica_environment(replica)}
        if files := dict(self.replica_files(replica)):
            given[FILES_DIR] = replica.job.placeholder("files")
        for name, value in given.items():
            if not isinstance(value, str):
                raise TypeError(f"{self.framework} gave {name} the value {value!r}, not a string")
        for where, env in (("env", spec.env), (f"roles.{replica.role}.env", role.env)):
            for name in env.keys() & given.keys():
                message = f"is set for each replica of a {self.framework} job; remove it"
                raise InputError(message, field=f"{where}.{name}")
        grace_period = self._role(replica.role).grace_period
        return Pod(
            role=replica.role,
            index=replica.index,
            command=tuple(self.command(replica)),
            env={**spec.env, **role.env, **given},
            default_env={"PYTHONUNBUFFERED": "1", **self.default_environment(replica, peers)},
            resources=role.resources,
            image=role.image or spec.image,
            ports=replica.ports,
            wait_for=wait_for,
            labels={**spec.labels, **self.labels(replica)},
            annotations=spec.annotations,
            sitecustomize=as_sitecustomize(
                replica.job.python_startup, self.python_startup(replica)
            ),
            files=files,
            grace_period=None if grace_period is None else min(grace_period, spec.grace_period),
        )

    def _check_capabilities(self, job: Job, pods: Sequence[Pod]) -> None:
        secret = job.placeholder("secret")
        for pod in pods:
            if any(secret in word for word in pod.command):
                raise TypeError("it put the secret in a command, where other users can read it")
            if secret in pod.sitecustomize:
                raise TypeError("it put the secret in start-up code, which is kept and shown")
            if wrong := [name for name in pod.files if not _FILE_NAME.fullmatch(name)]:
                raise TypeError(f"it named a file {wrong[0]!r}; use letters, digits, dots, - and _")
            if sum(len(text.encode()) for text in pod.files.values()) > _MAX_FILE_BYTES:
                raise InputError(f"the files of {pod.name} are over 256 KiB", field="roles")
            for name, needed in (("files", pod.files), ("secret", pod.mentions(secret))):
                if needed and name not in self.runtime.capabilities:
                    message = f"a {self.runtime.name} runtime cannot give replicas the {name}"
                    raise InputError(f"{message} that {self.framework} needs", field="runtime")

    def _bind(self, job: Job, pods: Sequence[Pod], gang: Gang) -> list[Pod]:
        return [self.gang.bind_pod_to_gang(job, pod, gang) for pod in pods]

    # Verdicts

    def _while_pending(
        self, job: Job, status: AttemptStatus, pending: Sequence[ReplicaState]
    ) -> AttemptStatus:
        waiting = {replica.role for replica in pending}
        awaited = {other for role in waiting for other in self._awaited_roles(job.spec, role)}
        for peer in status.replicas:
            has_ports = peer.role in awaited and self._open_ports(job.spec, peer.role)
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
