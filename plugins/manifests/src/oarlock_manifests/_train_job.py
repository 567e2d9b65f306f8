"""Kubeflow's TrainJob: the JobSet of its runtime, and what that runtime's `mlPolicy` adds."""

import math
import re

from oarlock import InputError, Resources
from oarlock_manifests._draft import MAX_REPLICAS, Draft
from oarlock_manifests._fields import Fields
from oarlock_manifests._frameworks import use_framework, use_pytorch
from oarlock_manifests._job_set import ReplicatedJob, read_job_set
from oarlock_manifests._mpi import use_mpi
from oarlock_manifests._runtime_patches import JobSetTemplate
from oarlock_manifests._template import Template, given
from oarlock_manifests._torchtune import complete_command
from oarlock_manifests._training_runtimes import STEP, find_runtime

_NODE = "node"
_POLICIES = ("torch", "mpi", "jax", "xgboost", "flux")
_HOST, _PORT = "$(OARLOCK_HOST_WORKER_0)", "$(OARLOCK_PORT_WORKER_0)"
# A launcher's own flag, which comes before its script.
_OWN_COUNT = re.compile(
    r"\b(?:torchrun|torch\.distributed\.(?:run|launch)|accelerate[ -]launch|deepspeed|tune run)"
    r"(?:(?:[ \t]|\\\n)++(?!\S*\.py\b|-m\s)[^\s;&|\\]++){0,60}?(?:[ \t]|\\\n)++"
    r"--(?:nproc[\w-]*|num[_-]processes|num[_-]gpus)[= ]+[\"']?[0-9]"
)


def train_job(draft: Draft, spec: Fields) -> None:
    runtime_name = Fields(spec.rest.get("runtimeRef"), spec.at("runtimeRef")).text("name")
    runtime, trainer = find_runtime(draft, spec.table("runtimeRef")), spec.table("trainer")
    job_set = JobSetTemplate(runtime.take("template"), runtime.at("template"))
    ml = runtime.table("mlPolicy")
    kind = next((name for name in _POLICIES if name in ml), "")
    policy = ml.table(kind)
    # Early runtimes have no label for the step.
    main = job_set.steps.get("trainer", "launcher" if kind == "mpi" else _NODE)
    nodes = [each.number("numNodes", 1, MAX_REPLICAS) for each in (trainer, ml)]
    own_command = job_set.container(main, _NODE).texts("command")
    job_set.read_patches(spec)
    _initializers(job_set, spec.table("initializer"))
    launcher_trains = kind == "mpi" and policy.flag("runLauncherAsNode")
    _trainer(job_set, trainer, [main, _NODE] if launcher_trains and _NODE in job_set else [main])
    roles = {main: "worker"} if kind or "worker" not in job_set else {}
    if kind == "mpi" and _NODE not in job_set and not launcher_trains:
        draft.warn(policy.path, "has no job named node, so its Jobs run as they are")
        kind, roles, nodes = "", {}, [None, None]
        policy.hand_over()
    if kind == "mpi":
        roles = {_NODE: "worker", main: "launcher"}
        _size_mpi(job_set, main, (nodes[0] or nodes[1] or 1) - launcher_trains)
    elif size := nodes[0] or nodes[1] or int(bool(kind)):
        job_set.resize(main, size)
    jobs = _read(draft, spec, job_set, roles, keeps_order=kind != "mpi")
    if main not in jobs:
        raise InputError(f"its job {main} has no pods", field=job_set.path)
    job = jobs[main]
    count = _processes(trainer, policy, job.templates[0], kind)
    if kind == "torch":
        _torch(job, count)
        complete_command(job.templates[0], count, runtime_name, own_command)
    elif kind in ("mpi", "flux"):
        _mpi(job, count, policy, kind, launcher_trains=launcher_trains)
    elif kind:
        _provide(job, _variables(kind, job.templates[0]))
    if runtime.take("podGroupPolicy"):
        draft.warn(runtime.at("podGroupPolicy"), "the runtime's gang_scheduler is used instead")
    draft.warn_of_unread(runtime)


def _initializers(job_set: JobSetTemplate, initializer: Fields) -> None:
    for what in [what for what in ("dataset", "model") if what in initializer]:
        fields, step = initializer.table(what), f"{what}-initializer"
        if (job := job_set.steps.get(step, step)) not in job_set:
            message = f"the runtime has no {step} job to fetch it; choose one that has"
            raise InputError(message, field=fields.path)
        uri, secret = fields.text("storageUri"), fields.table("secretRef").text("name")
        env = [*([{"name": "STORAGE_URI", "value": uri}] if uri else []), *fields.items("env")]
        sources = job_set.container(job, step).items("envFrom")
        sources = [*sources, {"secretRef": {"name": secret}}] if secret else sources
        job_set.patch_container(job, step, given({"env": env, "envFrom": sources}), fields.path)


def _trainer(job_set: JobSetTemplate, trainer: Fields, jobs: list[str]) -> None:
    """The first of the jobs runs the command."""
    resources = trainer.take("resourcesPerNode")
    # Read here too, so that an error names the TrainJob's own field.
    Template("").read_resources(Fields(resources, trainer.at("resourcesPerNode")))
    shared = given(
        {"image": trainer.text("image"), "env": trainer.items("env"), "resources": resources}
    )
    command = {key: trainer.texts(key) for key in ("command", "args") if key in trainer}
    for job in jobs:
        changes = shared | (command if job == jobs[0] else {})
        job_set.patch_container(job, _NODE, changes, trainer.path)


def _size_mpi(job_set: JobSetTemplate, launcher: str, workers: int) -> None:
    if launcher == _NODE or (workers and _NODE not in job_set):
        raise InputError("MPI needs the jobs launcher and node; add them", field=job_set.path)
    job_set.resize(launcher, 1)
    if _NODE in job_set:
        job_set.resize(_NODE, workers)


def _read(
    draft: Draft, spec: Fields, job_set: JobSetTemplate, roles: dict[str, str], *, keeps_order: bool
) -> dict[str, ReplicatedJob]:
    whole = Fields(job_set.table, job_set.path)
    draft.read_labels(whole.table("metadata"))
    draft.read_lifetime(spec)
    if spec.rest.get("managedBy") == "trainer.kubeflow.org/trainjob-controller":
        spec.discard("managedBy")
    inner = whole.table("spec")
    if not keeps_order:
        _leave_order_to_mpi(inner)
    jobs = read_job_set(draft, inner, roles, _NODE)
    for each in (*draft.earlier, draft):
        each.keys["labels"].pop(STEP, None)
    if draft.earlier and "timeout" in draft.keys:
        draft.warn(spec.at("activeDeadlineSeconds"), "holds for each job of the pipeline alone")
    draft.warn_of_unread(whole)
    return jobs


def _leave_order_to_mpi(job_set: Fields) -> None:
    """The framework starts the launcher once the nodes are ready, and lets it decide."""
    job_set.discard("successPolicy")
    jobs = [Fields(job, job_set.path) for job in job_set.items("replicatedJobs")]
    pair = [job for job in jobs if job.rest.get("name") in (_NODE, "launcher")]
    needs = [need for job in pair for need in job.items("dependsOn")]
    needs = [need for need in needs if Fields(need, job_set.path).text("status") == "Complete"]
    for job in pair:
        job.rest["dependsOn"] = needs
    others = [job.rest for job in jobs if job not in pair]
    used = [job.rest for job in pair if job.rest["template"]["spec"].get("completions") != 0]
    job_set.rest["replicatedJobs"] = [*others, *used]


def _gpus(template: Template) -> int:
    return next((int(n) for name, n in Resources(template.requests).items() if "gpu" in name), 0)


def _processes(trainer: Fields, policy: Fields, template: Template, kind: str) -> int:
    """On each node."""
    if kind not in ("torch", "mpi", "flux"):
        return 1
    key, counts = "numProcPerNode", list[int | str | None]()
    for fields in (trainer, policy):
        is_word = fields.rest.get(key) in ("auto", "cpu", "gpu")
        counts.append(fields.text(key) if is_word else fields.number(key, 1, 1024))
    # An MPI runtime's 1 is only a default.
    count = counts[0] or (None if kind != "torch" and counts[1] == 1 else counts[1])
    if isinstance(count, int):
        return count
    cpus = math.ceil(Resources(template.requests).cpu) if kind == "torch" else 1
    return min(1024, (0 if count == "cpu" else _gpus(template)) or cpus or 1)


def _torch(job: ReplicatedJob, count: int) -> None:
    draft, [template] = job.draft, job.templates
    if len(draft.roles) > 1:  # the framework has no roles for the others
        variables = {"NNODES": str(template.replicas), "NPROC_PER_NODE": str(count)}
        variables |= {"NODE_RANK": "$(OARLOCK_INDEX)", "MASTER_ADDR": _HOST, "MASTER_PORT": _PORT}
        _provide(job, {f"PET_{name}": value for name, value in variables.items()})
        return
    gpus = Resources(template.requests).gpu
    # The framework's own default is one for each GPU, and a flag of the command outranks both.
    if count != (gpus or 1) and not _OWN_COUNT.search(template.words):
        template.keys["processes"] = count
    use_pytorch(draft, "none" if template.keys.get("processes") == 1 else "torchrun")


def _mpi(
    job: ReplicatedJob, count: int, policy: Fields, kind: str, *, launcher_trains: bool
) -> None:
    draft, template = job.draft, job.templates[0]
    for role in draft.roles.keys() - {"launcher", "worker"}:
        message = f"its job {role} cannot run beside MPI; have the others depend on its completion"
        raise InputError(message, field=policy.path)
    if kind == "mpi":
        policy.discard("sshAuthMountPath")
        implementation = policy.choice("mpiImplementation", ("OpenMPI", "MPICH", "Intel"))
        use_mpi(draft, count, implementation, launcher_trains=launcher_trains)
        return
    if re.search(r"(?<![\w/.-])flux +(run|submit|batch|exec|start)\b", template.words):
        raise InputError("Flux is not started, so the command cannot call it", field=policy.path)
    draft.warn(policy.path, "Flux is not started: mpirun starts the command's ranks")
    template.keys |= {"processes": count} if count > 1 else {}
    draft.options["mpi"] = {"run": "ranks"}
    use_framework(draft, "mpi")


def _variables(kind: str, template: Template) -> dict[str, str]:
    if kind == "jax":
        return {
            "JAX_NUM_PROCESSES": "$(OARLOCK_REPLICAS)",
            "JAX_PROCESS_ID": "$(OARLOCK_INDEX)",
            "JAX_COORDINATOR_ADDRESS": f"{_HOST}:{_PORT}",
        }
    gpus = _gpus(template)
    return {
        "DMLC_TRACKER_URI": _HOST,
        "DMLC_TRACKER_PORT": _PORT,
        "DMLC_TASK_ID": "$(OARLOCK_INDEX)",
        "DMLC_NUM_WORKER": str(template.replicas * gpus) if gpus > 1 else "$(OARLOCK_REPLICAS)",
    }


def _provide(job: ReplicatedJob, variables: dict[str, str]) -> None:
    if len(job.draft.roles) == 1:
        job.draft.provide(variables)
        return
    for template in job.templates:
        template.env = variables | template.env | variables
