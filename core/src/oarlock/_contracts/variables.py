"""The OARLOCK_* variables that every replica gets, and the expansion of $(NAME)."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import translate

from oarlock._model.attempt import Job
from oarlock._model.errors import InputError
from oarlock._model.pod import Peers, Pod, Replica

FILES_DIR = "OARLOCK_FILES_DIR"
INPUT_DIR = "OARLOCK_INPUT_DIR"
_REFERENCE = re.compile(r"\$(?:\$|\(([^)]*)\))")
# Linux starts no program with a longer argument or variable, and references can nest.
_MAX_LENGTH = 128 << 10
_IDENTITY = (
    "OARLOCK_(JOB_ID|ATTEMPT|REPORT_FILE|(INPUT|OUTPUT|STARTUP|FILES|TEMP)_DIR|ROLE|INDEX|RANK"
    "|GANG_SIZE|REPLICA_ID|EARLIER_ATTEMPTS|(PEERS|REPLICAS|HOSTS?|PORT)(_.*)?)"
)


def _variable(*words: str) -> str:
    return "_".join(("OARLOCK", *words)).upper().replace("-", "_")


def job_environment(job: Job, peers: Peers) -> dict[str, str]:
    env = {"OARLOCK_JOB_ID": job.id, "OARLOCK_ATTEMPT": str(job.attempt)}
    if job.output_dir:
        env["OARLOCK_OUTPUT_DIR"] = job.output_dir
    for role in job.sizes:
        members = peers[role]
        for number, port in enumerate(members[0].ports):
            name = _variable("PEERS", role, port) if number else _variable("PEERS", role)
            if name in env:
                message = f"{name} would also stand for another role or port; rename one"
                raise InputError(message, field=f"roles.{role}")
            env[name] = ",".join(peer.address(port) for peer in members)
    return env


def replica_environment(replica: Replica) -> dict[str, str]:
    return {
        "OARLOCK_ROLE": replica.role,
        "OARLOCK_INDEX": str(replica.index),
        "OARLOCK_REPLICAS": str(replica.job.sizes[replica.role]),
        "OARLOCK_HOST": replica.host,
        "OARLOCK_PORT": str(next(iter(replica.ports.values()))),
        **{_variable("PORT", name): str(number) for name, number in replica.ports.items()},
    }


def without_identity(shell: Mapping[str, str], patterns: Iterable[str]) -> Mapping[str, str]:
    """For a job that a replica submits: without what tells that replica who it is."""
    if "OARLOCK_JOB_ID" not in shell:
        return shell
    identity = re.compile("|".join([_IDENTITY, *map(translate, patterns)]))
    return {name: value for name, value in shell.items() if not identity.fullmatch(name)}


def gang_references(peers: Peers) -> dict[str, str]:
    """What `expand` knows of the gang. These become variables only where a job names them."""
    known = {"OARLOCK_GANG_SIZE": str(sum(map(len, peers.values())))}
    for role, members in peers.items():
        known[_variable("REPLICAS", role)] = str(len(members))
        known[_variable("HOSTS", role)] = ",".join(peer.host for peer in members)
        for peer in members:
            known["OARLOCK_EARLIER_ATTEMPTS"] = str(peer.job.attempt - 1)
            known[_variable("HOST", peer.name)] = peer.host
            known[_variable("PORT", peer.name)] = str(next(iter(peer.ports.values())))
    return known


def expand(pod: Pod, replica: Replica, references: Mapping[str, str]) -> Pod:
    """As Kubernetes does: $$ is $, an unknown $(NAME) stays, and a variable sees earlier ones."""
    written = {**replica.job.spec.env, **replica.spec.env}
    given = {name: value for name, value in pod.env.items() if name not in written}
    known = {name: value for name, value in pod.default_env.items() if name not in written} | given

    def value_of(match: re.Match[str]) -> str:
        name = match[1]
        if name is None:
            return "$"
        if name not in known and (name in references or name == "OARLOCK_RANK"):
            given[name] = known[name] = references.get(name, str(replica.rank))
        return known.get(name, match[0])

    def expanded(text: str, field: str) -> str:
        growth = sum(len(value_of(match)) for match in _REFERENCE.finditer(text))
        if growth > _MAX_LENGTH:
            message = "expands to over 128 KiB, which no program can receive"
            raise InputError(message, field=f"roles.{pod.role}.{field}")
        return _REFERENCE.sub(value_of, text)

    for name, text in written.items():
        known[name] = expanded(text, f"env.{name}")
    command = tuple(expanded(word, "command") for word in pod.command)
    return replace(
        pod,
        command=command,
        env={name: known[name] for name in written} | given,
        written_command=pod.command,
        written_env=written,
    )
