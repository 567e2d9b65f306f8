"""A job as the replica specs of one of Kubeflow's resources. Pure."""

import re
from collections.abc import Mapping

from oarlock import Endpoint, Job, Pod, RoleSpec

# The operator's defaults, which its Services expose.
PORTS = {"pytorch": 23456, "paddle": 36543}
REPLICA_TYPES = {
    "pytorch": {"master": "Master", "worker": "Worker"},
    "paddle": {"pserver": "Master", "trainer": "Worker", "worker": "Worker"},
}
INDEX = "$(OARLOCK_INDEX)"
FIXED_NODES = re.compile(r"--nnodes[= ]([0-9]{1,9}+)(?![0-9:])")
_TORCHRUN = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)\b")
_LAUNCHER = re.compile(r"paddle\.distributed\.(fleet\.)?launch\b|\bfleetrun\b")


def resource_name(job: Job) -> str:
    return f"{job.id}-{job.attempt}"


def pod_name(job: Job, role: str, index: int | str) -> str:
    """Also the name of the pod's Service."""
    return f"{resource_name(job)}-{REPLICA_TYPES[job.spec.framework][role].lower()}-{index}"


def hosts(job: Job, role: str) -> list[str]:
    return [pod_name(job, role, index) for index in range(job.sizes.get(role, 0))]


def fixed_nodes(role: RoleSpec) -> int | None:
    command = role.command if isinstance(role.command, str) else " ".join(role.command or ())
    return int(found[1]) if (found := FIXED_NODES.search(command)) else None


def sample_pod(job: Job, role: str) -> Pod:
    """What all of a role's pods have in common. The kubelet fills in $(OARLOCK_INDEX)."""
    spec, own = job.spec, job.spec.roles[role]
    written = {**spec.env, **own.env}
    if not spec.expand:
        written = {name: _literal(value) for name, value in written.items()}
    command = ("/bin/sh", "-c", own.command) if isinstance(own.command, str) else own.command or ()
    if spec.framework == "pytorch":
        given = _pytorch_variables(job, role)
        if _needs_torchrun(job) and not _TORCHRUN.search(" ".join(command)):
            command = ("torchrun", "--no-python", "--", *command)
    else:
        given = _paddle_variables(job, role, " ".join(command))
    named = " ".join([*command, *written.values()])
    given |= {name: value for name, value in _references(job).items() if f"$({name})" in named}
    env = _variables(job, role) | given
    env |= {name: value for name, value in written.items() if name not in env}
    servers = hosts(job, "pserver") if role != "pserver" else ()
    return Pod(
        role=role,
        index=0,
        command=command,
        written_command=command if spec.expand else (),
        env=env,
        written_env=env,
        resources=own.resources,
        image=own.image or spec.image,
        wait_for=tuple(Endpoint(host, host, PORTS["paddle"]) for host in servers),
        labels=spec.labels,
        annotations=spec.annotations,
    )


def _literal(text: str) -> str:
    return re.sub(r"\$(?=[$(])", "$$", text)


def _addresses(job: Job, role: str) -> str:
    return ",".join(f"{host}:{PORTS[job.spec.framework]}" for host in hosts(job, role))


def _variables(job: Job, role: str) -> dict[str, str]:
    return {
        "OARLOCK_JOB_ID": job.id,
        "OARLOCK_ATTEMPT": str(job.attempt),
        "OARLOCK_ROLE": role,
        "OARLOCK_REPLICAS": str(job.sizes[role]),
        "OARLOCK_HOST": pod_name(job, role, INDEX),
        "OARLOCK_PORT": str(PORTS[job.spec.framework]),
        **({"OARLOCK_OUTPUT_DIR": job.output_dir} if job.output_dir else {}),
        **{f"OARLOCK_PEERS_{other.upper()}": _addresses(job, other) for other in job.sizes},
    }


def _references(job: Job) -> Mapping[str, str]:
    known = {"OARLOCK_GANG_SIZE": str(sum(job.sizes.values()))}
    for role, size in job.sizes.items():
        known[f"OARLOCK_REPLICAS_{role.upper()}"] = str(size)
        known[f"OARLOCK_HOSTS_{role.upper()}"] = ",".join(hosts(job, role))
        for index, host in enumerate(hosts(job, role)):
            known[f"OARLOCK_HOST_{role.upper()}_{index}"] = host
            known[f"OARLOCK_PORT_{role.upper()}_{index}"] = str(PORTS[job.spec.framework])
    return known


def _needs_torchrun(job: Job) -> bool:
    automatic = job.spec.options.get("pytorch", {}).get("launcher", "auto") == "auto"
    return automatic and any(role.processes > 1 for role in job.spec.roles.values())


def _pytorch_variables(job: Job, role: str) -> dict[str, str]:
    first = pod_name(job, "master" if "master" in job.sizes else "worker", 0)
    port, processes = str(PORTS["pytorch"]), job.spec.roles[role].processes
    env = {"PET_RDZV_ENDPOINT": f"{first}:{port}", "PET_RDZV_ID": job.id}
    if processes == 1:
        env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    if "master" not in job.sizes:  # the operator numbers the replicas only under a Master
        env |= {"MASTER_ADDR": first, "MASTER_PORT": port, "RANK": INDEX}
        env |= {"PET_MASTER_ADDR": first, "PET_MASTER_PORT": port, "PET_NODE_RANK": INDEX}
        env["WORLD_SIZE"] = str(job.sizes[role] * processes)
    return env


def _paddle_variables(job: Job, role: str, command: str) -> dict[str, str]:
    """The operator sets only the launcher's inputs, which these would outrank."""
    hidden = "python" not in command and job.spec.options.get("paddle", {}).get("launcher")
    if hidden or _LAUNCHER.search(command):
        return {}
    trainers = "trainer" if "trainer" in job.sizes else "worker"
    host, port = pod_name(job, role, INDEX), str(PORTS["paddle"])
    env = {
        "PADDLE_TRAINERS_NUM": str(job.sizes[trainers]),
        "PADDLE_TRAINER_ENDPOINTS": _addresses(job, trainers),
    }
    if role == trainers:
        env |= {"PADDLE_TRAINER_ID": INDEX, "PADDLE_CURRENT_ENDPOINT": f"{host}:{port}"}
    gpus = job.spec.roles[role].resources.gpu
    if "pserver" in job.sizes:
        env |= {
            "PADDLE_PSERVERS_IP_PORT_LIST": _addresses(job, "pserver"),
            "TRAINING_ROLE": "PSERVER" if role == "pserver" else "TRAINER",
            "POD_IP": host,
            "PADDLE_PORT": port,
            "FLAGS_enable_pir_api": "0",
        }
    elif not gpus:
        env["PADDLE_DISTRI_BACKEND"] = "gloo"
    return env | ({"FLAGS_selected_gpus": "0"} if gpus else {})
