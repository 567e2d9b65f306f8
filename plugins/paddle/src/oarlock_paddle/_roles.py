"""The roles of a Paddle job, and the labels of their pods."""

from oarlock import JobSpec, Role

MASTER = "master"
PSERVER = "pserver"
TRAINER = "trainer"
WORKER = "worker"  # a trainer, under the name that `oarlock run -- COMMAND` gives it

ROLES = {
    MASTER: Role(ports=["main"], service=True, max_replicas=1),
    # Only pserver 0 opens the gloo port, so nobody may wait for it.
    PSERVER: Role(ports=["main"], service=True, spare_ports=["gloo"]),
    TRAINER: Role(ports=["main"]),
    WORKER: Role(ports=["main"]),
}
LABELS = {
    MASTER: "paddle-job-master",
    PSERVER: "paddle-job-pserver",
    TRAINER: "paddle-job",
    WORKER: "paddle-job",
}


def trainer_role(spec: JobSpec) -> str:
    """The name that this job gives its trainers."""
    return TRAINER if TRAINER in spec.roles else WORKER
