"""The OARLOCK_* variables that every replica gets."""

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
        env[_variable("PEERS", role)] = ",".join(peer.address() for peer in members)
        for port in list(members[0].ports)[1:]:
            env[_variable("PEERS", role, port)] = ",".join(peer.address(port) for peer in members)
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
