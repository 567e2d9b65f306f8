"""A job as the replica specs of one of Kubeflow's resources. Pure."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from oarlock import Endpoint, Job, Pod, ReplicatedJob, RoleSpec
from oarlock_manifests._installed import peers_of
from oarlock_manifests._template import FIXED_NODES

# The operator's defaults, which its Services expose.
PORTS = {"pytorch": 23456, "paddle": 36543}
REPLICA_TYPES = {
    "pytorch": {"master": "Master", "worker": "Worker"},
    "paddle": {"pserver": "Master", "trainer": "Worker", "worker": "Worker"},
}
_Env = dict[str, str]
INDEX = "$(OARLOCK_INDEX)"
# What a framework's plugin offers that would be wrong under the operator.
_LEFT_OUT = (
    *("PET_NPROC_PER_NODE", "PADDLE_MASTER", "PADDLE_NNODES", "PADDLE_JOB_ID"),  # it sets these
    "*_GLOO*",  # barriers need a second port, which its Services lack
    *("PL_*", "LT_*"),  # Lightning's sizes need start-up code, which its pods lack
)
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


def sample_pods(job: Job, framework: ReplicatedJob) -> list[Pod]:
    """What all of each role's pods have in common. The kubelet fills in $(OARLOCK_INDEX)."""
    required, defaults = _framework_variables(job, framework)
    return [_sample_pod(job, role, required[role], defaults[role]) for role in job.sizes]


def _sample_pod(job: Job, role: str, given: _Env, defaults: _Env) -> Pod:
    spec, own = job.spec, job.spec.roles[role]
    written = {**spec.env, **own.env}
    if not spec.expand:
        written = {name: _literal(value) for name, value in written.items()}
    command = ("/bin/sh", "-c", own.command) if isinstance(own.command, str) else own.command or ()
    if spec.framework == "pytorch":
        if _needs_torchrun(job) and not _TORCHRUN.search(" ".join(command)):
            command = ("torchrun", "--no-python", "--", *command)
    elif _may_run_paddles_launcher(job, " ".join(command)):
        given, defaults = {}, {}  # they would outrank the operator's, which are the launcher's
    named = " ".join([*command, *written.values()])
    given |= {name: value for name, value in _references(job).items() if f"$({name})" in named}
    env = _variables(job, role) | given
    env |= {name: value for name, value in defaults.items() if name not in {*env, *written}}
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


def _may_run_paddles_launcher(job: Job, command: str) -> bool:
    hidden = "python" not in command and job.spec.options.get("paddle", {}).get("launcher")
    return bool(hidden or _LAUNCHER.search(command))


def _framework_variables(job: Job, framework: ReplicatedJob) -> list[dict[str, _Env]]:
    """By role: the variables that its plugin requires, and then its defaults."""
    name = job.spec.framework
    # Asked as for a converted manifest, so that its answers agree with the operator's.
    as_operator = {name: {"launcher": "kubeflow"}} if name == "pytorch" else {}
    spec = job.spec.model_copy(update={"options": {**job.spec.options, **as_operator}})
    peers = peers_of(framework, replace(job, spec=spec), partial(pod_name, job), PORTS[name])
    return [
        _usable({r: _for_all(job, r, [ask(each, peers) for each in peers[r]]) for r in job.sizes})
        for ask in (framework.environment, framework.default_environment)
    ]


def _usable(by_role: Mapping[str, Mapping[str, str | None]]) -> dict[str, _Env]:
    """What one role's template cannot say, no role gets: the operator numbers those replicas."""
    unsaid = [name for env in by_role.values() for name, value in env.items() if value is None]

    def wanted(name: str) -> bool:
        return not any(fnmatchcase(name, pattern) for pattern in (*_LEFT_OUT, *unsaid))

    return {
        role: {name: value for name, value in env.items() if value is not None and wanted(name)}
        for role, env in by_role.items()
    }


def _for_all(job: Job, role: str, envs: Sequence[Mapping[str, str]]) -> dict[str, str | None]:
    """For each variable, a text that gives every replica of the role its own value, or None."""

    def text(name: str) -> str | None:
        values = [env.get(name) for env in envs]
        first = _literal(values[0] or "")
        if len(set(values)) == 1:
            return first
        for form in (INDEX, first.replace(pod_name(job, role, 0), pod_name(job, role, INDEX))):
            if all(form.replace(INDEX, str(n)) == value for n, value in enumerate(values)):
                return form
        return None

    return {name: text(name) for name in envs[0]}
