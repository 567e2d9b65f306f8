"""The OARLOCK_* variables that every replica gets."""

from oarlock._model.errors import InputError
from oarlock._model.job import Job
from oarlock._model.pod import Peers, Replica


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
