"""Checks a job's roles, and fills in what a launcher implies."""

from oarlock import InputError, JobSpec
from oarlock_mpi._options import options


def launcher_is_worker(spec: JobSpec) -> bool:
    return options(spec).launcher_is_worker or "worker" not in spec.roles


def configure(spec: JobSpec) -> JobSpec:
    roles, chosen = dict(spec.roles), options(spec)
    name = "launcher" if "launcher" in roles else "worker"
    if not roles[name].command:
        message = "is required: an mpi job cannot leave it to the image"
        raise InputError(message, field=f"roles.{name}.command")
    if name == "worker":
        for key in ("launcher_is_worker", "worker_command"):
            if getattr(chosen, key) != type(chosen).model_fields[key].default:
                raise InputError("needs the role launcher", field=f"options.mpi.{key}")
        return spec
    launcher, worker = roles["launcher"], roles.get("worker")
    if launcher.processes > 1 and not launcher_is_worker(spec):
        message = "the launcher runs no ranks; set options.mpi.launcher_is_worker, or remove this"
        raise InputError(message, field="roles.launcher.processes")
    if worker:
        # Runtimes ask for a command, and a worker serves on after its own has succeeded.
        update = {"service": True, "command": worker.command or ("true",)}
        roles["worker"] = worker.model_copy(update=update)
        if chosen.launcher_is_worker and launcher.processes == 1:
            roles["launcher"] = launcher.model_copy(update={"processes": worker.processes})
    return spec.model_copy(update={"roles": roles})
