"""Decides who starts a replica's ranks: the runtime, the rank launcher, or another launcher."""

from collections.abc import Sequence

from oarlock import InputError, Job, JobSpec, Replica, RoleSpec
from oarlock_pytorch import _launchers
from oarlock_pytorch._calls import Call, calls, number
from oarlock_pytorch._options import launcher
from oarlock_pytorch._ranks.protocol import is_torchrun_setting


def configure(spec: JobSpec) -> JobSpec:
    if launcher(spec) == "kubeflow":
        return _as_kubeflow(spec)
    roles = {}
    for name, role in spec.roles.items():
        if own := own_launchers(spec, role):
            _launchers.check(spec, name, own[0])
            processes = _launchers.processes(spec, name, own[0])
            role = role.model_copy(update={"processes": processes})
        elif role.command is None and has_launchers(spec):
            raise InputError(
                "is needed to start the role's processes; if the image calls torchrun "
                'itself, set options.pytorch.launcher = "torchrun"',
                field=f"roles.{name}.command",
            )
        roles[name] = role
    return spec.model_copy(update={"roles": roles})


def own_launchers(spec: JobSpec, role: RoleSpec) -> Sequence[Call]:
    """Those that Oarlock leaves the role's processes to."""
    form = launcher(spec)
    if form == "torchrun":
        return calls(role.command) or [Call("torchrun", {}, None)]
    return calls(role.command) if form == "auto" else ()


def has_launchers(spec: JobSpec) -> bool:
    """Whether launchers number the ranks. True for all roles or none, as torchrun's agents meet."""

    def needs_it(role: RoleSpec) -> bool:
        own = {call.launcher for call in own_launchers(spec, role)}
        return bool(own & {"torchrun", "fabric"}) or (role.processes > 1 and own != {"deepspeed"})

    return launcher(spec) in ("auto", "torchrun") and any(map(needs_it, spec.roles.values()))


def is_rank(replica: Replica) -> bool:
    """If not, a launcher numbers the ranks, and a step before it must not look like one."""
    spec, role = replica.job.spec, replica.spec
    if launcher(spec) == "none":
        return True
    # Accelerate starts a single process as it is, and expects it to have been numbered.
    launched = any(call.launcher != "accelerate" for call in calls(role.command))
    return not (launched or role.processes > 1 or has_launchers(spec))


def uses_rank_launcher(job: Job) -> bool:
    """Unless a role calls a launcher of its own, or a variable asks for a feature of torchrun."""
    spec, roles = job.spec, job.spec.roles.values()
    if not has_launchers(spec) or any(own_launchers(spec, role) for role in roles):
        return False
    tables = (job.shell_env, spec.env, *(role.env for role in roles))
    return not any(is_torchrun_setting(name) for table in tables for name in table)


def _as_kubeflow(spec: JobSpec) -> JobSpec:
    """A command that fixes --nnodes cannot be resized, so its job keeps the starting size."""
    flags = {
        name: next((c.options for c in calls(role.command) if c.launcher == "torchrun"), {})
        for name, role in spec.roles.items()
    }
    if any(number(given.get("nnodes", "")) for given in flags.values()):
        fixed = {"min_replicas": None, "max_replicas": None}
        roles = {name: role.model_copy(update=fixed) for name, role in spec.roles.items()}
        spec = spec.model_copy(update={"roles": roles})
    for name, given in flags.items():
        backend = (spec.env | spec.roles[name].env).get("PET_RDZV_BACKEND", "static")
        _launchers.check(spec, name, Call("torchrun", {"rdzv-backend": backend, **given}, None))
    return spec
