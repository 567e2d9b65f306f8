"""Refuses a job that Paddle would hang on, or that would not do what it says."""

from oarlock import InputError, JobSpec
from oarlock_paddle._launcher import REFUSAL, allows_launcher, launches_pservers, runs_launcher
from oarlock_paddle._meeting import runs_only_python
from oarlock_paddle._options import PaddleOptions
from oarlock_paddle._roles import MASTER, PSERVER, TRAINER, WORKER, trainer_role

_SET_TOLERANT = "set fault_tolerant = true in [options.paddle]"


def check(spec: JobSpec, options: PaddleOptions) -> None:
    _check_trainers(spec)
    _check_launcher(spec)
    if PSERVER in spec.roles:
        _check_parameter_server(spec, options)
    else:
        _check_collective(spec, options)


def doubts(spec: JobSpec) -> list[str]:
    name = trainer_role(spec)
    role, gpus = spec.roles[name], spec.roles[name].resources.gpu
    may_launch = runs_launcher(role) or (allows_launcher(spec) and not runs_only_python(role))
    if gpus < 2 or may_launch or PSERVER in spec.roles:
        return []
    return [
        (
            f"each {name} has {gpus} GPUs, and trains on the first; "
            f"for a rank on each GPU, use -n {gpus * role.replicas} --gpu 1"
        )
    ]


def _check_trainers(spec: JobSpec) -> None:
    if TRAINER in spec.roles and WORKER in spec.roles:
        message = "is another name for trainer; keep one of the two"
        raise InputError(message, field=f"roles.{WORKER}")
    if trainer_role(spec) not in spec.roles:
        raise InputError("nothing would train; add [roles.trainer]", field="roles")


def _check_launcher(spec: JobSpec) -> None:
    for name, role in spec.roles.items():
        if launches_pservers(role):
            raise InputError(
                "Paddle's launcher would wait for its pservers, which never exit; add "
                '[roles.pserver], and run the script itself in each role, as in "python train.py"',
                field=f"roles.{name}.command",
            )
        if runs_launcher(role) and not allows_launcher(spec):
            raise InputError(REFUSAL, field=f"roles.{name}.command")


def _check_collective(spec: JobSpec, options: PaddleOptions) -> None:
    if MASTER in spec.roles:
        message = "a job without pservers has no master; remove it, and add a trainer instead"
        raise InputError(message, field=f"roles.{MASTER}")
    if options.fault_tolerant:
        raise InputError(
            "needs pservers, because a collective cannot go on without one of its ranks; "
            "add [roles.pserver], or use max_restarts instead",
            field="options.paddle.fault_tolerant",
        )
    if options.restart_limit is not None:
        message = "counts the failures of pservers, and this job has none; use max_restarts"
        raise InputError(message, field="options.paddle.restart_limit")


def _check_parameter_server(spec: JobSpec, options: PaddleOptions) -> None:
    if options.launcher:
        message = "is for jobs without pservers; run the script itself in each role"
        raise InputError(message, field="options.paddle.launcher")
    if spec.roles[PSERVER].elastic:
        message = "parameters are sharded over a fixed number of pservers; give only replicas"
        raise InputError(message, field=f"roles.{PSERVER}.max_replicas")
    if options.fault_tolerant:
        return
    if spec.elastic_role:
        message = f"an elastic job with pservers must be fault tolerant; {_SET_TOLERANT}"
        raise InputError(message, field=f"roles.{spec.elastic_role}.max_replicas")
    if MASTER in spec.roles:
        message = f"only a fault-tolerant job has a master; remove it, or {_SET_TOLERANT}"
        raise InputError(message, field=f"roles.{MASTER}")
