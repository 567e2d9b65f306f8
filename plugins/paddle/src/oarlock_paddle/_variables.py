"""The environment of each replica."""

import math

from oarlock import Peers, Replica
from oarlock_paddle._barriers import has_barriers
from oarlock_paddle._launcher import TRIPWIRE, allows_launcher, meeting, runs_launcher
from oarlock_paddle._options import PaddleOptions
from oarlock_paddle._roles import MASTER, PSERVER, trainer_role


def required(replica: Replica, peers: Peers) -> dict[str, str]:
    """What Paddle 3 reads to find the other replicas."""
    role = trainer_role(replica.job.spec)
    if runs_launcher(replica.spec) and not PaddleOptions.of(replica.job.spec).launcher:
        # It is the only replica. These beat its flags, so it cannot wait for other machines.
        return {"PADDLE_NNODES": "1", "PADDLE_IPS": ""}
    env = {
        "PADDLE_TRAINERS_NUM": str(len(peers[role])),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(peer.address() for peer in peers[role]),
    }
    if replica.role == role:
        env["PADDLE_TRAINER_ID"] = str(replica.index)
        env["PADDLE_CURRENT_ENDPOINT"] = replica.address()
    if peers[PSERVER]:
        return env | _parameter_server(replica, peers)
    if PaddleOptions.of(replica.job.spec).launcher:
        env |= meeting(replica, peers[role])
    # This is also the default, but a value left in the submitting shell would win over that.
    return env | {"PADDLE_MASTER": peers[role][0].address()}


def _parameter_server(replica: Replica, peers: Peers) -> dict[str, str]:
    env = {"PADDLE_PSERVERS_IP_PORT_LIST": ",".join(peer.address() for peer in peers[PSERVER])}
    if replica.role == MASTER:
        return env
    env |= {
        "TRAINING_ROLE": "PSERVER" if replica.role == PSERVER else "TRAINER",
        # A pserver looks for POD_IP:PADDLE_PORT in the list, so this is a name if those are.
        "POD_IP": replica.host,
        "PADDLE_PORT": str(replica.ports["main"]),
    }
    if replica.role == PSERVER or not has_barriers(replica.job.spec):
        return env | {"PADDLE_WITH_GLOO": "0"}
    return env | {
        "PADDLE_WITH_GLOO": "1",
        "PADDLE_GLOO_RENDEZVOUS": "3",  # over HTTP, which needs no shared storage
        "PADDLE_GLOO_HTTP_ENDPOINT": peers[PSERVER][0].address("gloo"),
    }


def defaults(replica: Replica, peers: Peers) -> dict[str, str]:
    """Paddle's settings, and the TrainingJob variables that start scripts read."""
    spec = replica.job.spec
    role = trainer_role(spec)
    trainers, resources = str(len(peers[role])), spec.roles[role].resources
    env = {
        "PADDLE_JOB_NAME": spec.name,
        "TRAINERS": trainers,
        "PSERVERS": str(len(peers[PSERVER])),
        "PADDLE_INIT_NUM_GRADIENT_SERVERS": trainers,
        "PADDLE_INIT_NUM_PASSES": str(PaddleOptions.of(spec).passes),
        "PADDLE_INIT_USE_GPU": "1" if resources.gpu else "0",
        "PADDLE_INIT_TRAINER_COUNT": str(resources.gpu or math.ceil(resources.cpu) or 1),
    }
    if peers[PSERVER]:
        env["FLAGS_enable_pir_api"] = "0"  # parameter servers need the old program format
    if not allows_launcher(spec):
        env |= TRIPWIRE
    if PaddleOptions.of(spec).launcher:  # launchers that share a folder overwrite its files
        folder = f"{replica.job.output_dir}/log" if replica.job.output_dir else "log"
        env["PADDLE_LOG_DIR"] = f"{folder}/{replica.name}"
    if runs_launcher(replica.spec):
        if replica.job.output_dir:  # else it writes log/ among the user's code
            env.setdefault("PADDLE_LOG_DIR", f"{replica.job.output_dir}/log")
        return env
    env |= _as_launched(replica, peers)
    if replica.spec.resources.gpu:
        env["FLAGS_selected_gpus"] = "0"  # a replica sees only its own devices
    elif not peers[PSERVER]:
        env["PADDLE_DISTRI_BACKEND"] = "gloo"
    return env


def _as_launched(replica: Replica, peers: Peers) -> dict[str, str]:
    """The rest of what Paddle's launcher gives a process. PaddleNLP's trainer relies on it."""
    job, trainers = replica.job, peers[trainer_role(replica.job.spec)]
    if peers[PSERVER]:
        role = "PSERVER" if replica.role == PSERVER else "TRAINER"
        return {} if replica.role == MASTER else {"PADDLE_ROLE": role}
    env = {}
    if not allows_launcher(job.spec):  # a launcher would let these outrank its flags
        env["PADDLE_LOG_DIR"] = f"{job.output_dir}/log" if job.output_dir else "log"
        env["PADDLE_AUTO_CLUSTER"] = "0"
    return env | {
        "PADDLE_GLOBAL_RANK": str(replica.index),
        "PADDLE_GLOBAL_SIZE": str(len(trainers)),
        "PADDLE_LOCAL_RANK": "0",
        "PADDLE_LOCAL_SIZE": "1",
        "PADDLE_RANK_IN_NODE": "0",
        "PADDLE_NNODES": str(len(trainers)),
    }
