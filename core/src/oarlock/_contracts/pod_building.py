"""Builds an attempt's pods from what its framework supplies."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol

from oarlock._contracts.commands import when_ready
from oarlock._contracts.python_startup import as_sitecustomize
from oarlock._contracts.roles import Role, awaited_roles, known_role, open_ports
from oarlock._contracts.runtime import RuntimeClient
from oarlock._contracts.variables import (
    FILES_DIR,
    INPUT_DIR,
    expand,
    gang_references,
    job_environment,
    replica_environment,
)
from oarlock._model.attempt import Job
from oarlock._model.errors import InputError
from oarlock._model.pod import Endpoint, Peers, Pod, Replica

_FILE_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_MAX_FILE_BYTES = 256 << 10


class Framework(Protocol):
    """What is asked of a `ReplicatedJob`."""

    framework: ClassVar[str]
    roles: ClassVar[Mapping[str, Role]]
    runtime: RuntimeClient

    def environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]: ...
    def default_environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]: ...
    def command(self, replica: Replica) -> Sequence[str]: ...
    def replica_files(self, replica: Replica) -> Mapping[str, str]: ...
    def ready_command(self, replica: Replica) -> Sequence[str]: ...
    def labels(self, replica: Replica) -> Mapping[str, str]: ...
    def python_startup(self, replica: Replica) -> str: ...


def _peers(handler: Framework, job: Job, addresses_of: Job, *, dry_run: bool) -> Peers:
    ports = {
        role: [
            *open_ports(handler.roles, job.spec, role),
            *known_role(handler.roles, role).spare_ports,
        ]
        or ["main"]
        for role in job.sizes
    }
    addresses = handler.runtime.allot(addresses_of, ports, dry_run=dry_run)
    peers: dict[str, list[Replica]] = {role: [] for role in (*handler.roles, *job.sizes)}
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


def build_pods(
    handler: Framework, job: Job, *, dry_run: bool, addresses_of: Job | None = None
) -> list[Pod]:
    peers = _peers(handler, job, addresses_of or job, dry_run=dry_run)
    shared = job_environment(job, peers)
    if job.dependencies and (input_dir := handler.runtime.input_dir(job)):
        shared[INPUT_DIR] = input_dir
    references = gang_references(peers) if job.spec.expand else {}
    pods = []
    for role in filter(peers.get, peers):
        wait_for = tuple(
            Endpoint(peer.name, peer.host, peer.ports[port])
            for other in awaited_roles(handler.roles, job.spec, role)
            for peer in peers[other]
            for port in open_ports(handler.roles, job.spec, other)
        )
        for replica in peers[role]:
            pod = _pod(handler, replica, peers, shared, wait_for)
            pod = expand(pod, replica, references) if job.spec.expand else pod
            pods.append(when_ready(pod, handler.ready_command(replica)))
    return pods


def _pod(
    handler: Framework,
    replica: Replica,
    peers: Peers,
    shared: Mapping[str, str],
    wait_for: tuple[Endpoint, ...],
) -> Pod:
    spec, role = replica.job.spec, replica.spec
    given = {**handler.environment(replica, peers), **shared, **replica_environment(replica)}
    if files := dict(handler.replica_files(replica)):
        given[FILES_DIR] = replica.job.placeholder("files")
    for name, value in given.items():
        if not isinstance(value, str):
            raise TypeError(f"{handler.framework} gave {name} the value {value!r}, not a string")
    for where, env in (("env", spec.env), (f"roles.{replica.role}.env", role.env)):
        for name in env.keys() & given.keys():
            message = f"is set for each replica of a {handler.framework} job; remove it"
            raise InputError(message, field=f"{where}.{name}")
    grace_period = known_role(handler.roles, replica.role).grace_period
    return Pod(
        role=replica.role,
        index=replica.index,
        command=tuple(handler.command(replica)),
        env={**spec.env, **role.env, **given},
        default_env={"PYTHONUNBUFFERED": "1", **handler.default_environment(replica, peers)},
        resources=role.resources,
        image=role.image or spec.image,
        ports=replica.ports,
        wait_for=wait_for,
        labels={**spec.labels, **handler.labels(replica)},
        annotations=spec.annotations,
        sitecustomize=as_sitecustomize(replica.job.python_startup, handler.python_startup(replica)),
        files=files,
        grace_period=None if grace_period is None else min(grace_period, spec.grace_period),
    )


def check_pods(handler: Framework, job: Job, pods: Sequence[Pod]) -> None:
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
            if needed and name not in handler.runtime.capabilities:
                message = f"a {handler.runtime.name} runtime cannot give replicas the {name}"
                raise InputError(f"{message} that {handler.framework} needs", field="runtime")
