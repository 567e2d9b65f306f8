"""The framework `sbatch`."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from oarlock import (
    InputError,
    Job,
    JobSpec,
    Replica,
    ReplicaState,
    ReplicatedJob,
    Role,
    Submitter,
)
from oarlock_mpi import rsh
from oarlock_sbatch import _allocation, _files
from oarlock_sbatch._options import BatchOptions
from oarlock_sbatch._resizing import without_stale_directives

# A role's command, where the job has a script. It is the name that Slurm gives its copy.
_SCRIPT = "slurm_script"
_PER_NODE = {"mem", "gres", "gpus-per-node"}
_TASK_EXIT = re.compile(r"srun: error: .*: Exited with exit code (\d+)")
_LABEL = re.compile(r"^ *\d+: ")


def _options(spec: JobSpec) -> BatchOptions:
    return BatchOptions.model_validate(spec.options.get("sbatch", {}))


def _script(spec: JobSpec) -> str | None:
    command = spec.roles["worker"].command
    return _options(spec).script or (
        f"#!/bin/sh\n{command}\n" if isinstance(command, str) else None
    )


class BatchJob(ReplicatedJob):
    """The first replica runs the script, and decides the job. All are nodes for its steps."""

    framework = "sbatch"
    job_options_model = BatchOptions
    option_grants = dict.fromkeys(BatchOptions.model_fields, "")
    roles: ClassVar[Mapping[str, Role]] = {"worker": Role(ports=[rsh.PORT], multiprocess=True)}
    identity_variables = ("OARLOCK_SBATCH_*",)

    @classmethod
    def check_grants(cls, table: Mapping[str, Any], submitter: Submitter) -> None:
        """The other options do only what the script itself could."""
        super().check_grants(table, submitter)
        options = BatchOptions.model_validate(table)
        if submitter.runtime_type == "slurm" and options.spread and _PER_NODE & {*options.asked}:
            why = "with the number of nodes left open, it could hold more than its quota counts"
            submitter.require("options.slurm", "spread", why)

    @property
    def _on_slurm(self) -> bool:
        return self.runtime.name == "slurm"

    def configure(self, spec: JobSpec) -> JobSpec:
        spec = without_stale_directives(spec, _options(spec))
        role, options = spec.roles["worker"], _options(spec)
        if role.elastic:
            message = "a batch script has a fixed number of nodes; give only replicas"
            raise InputError(message, field="roles.worker.max_replicas")
        if options.script and role.command not in (None, (_SCRIPT,)):
            message = (
                "cannot be given beside a script; its arguments go in options.sbatch.arguments"
            )
            raise InputError(message, field="roles.worker.command")
        if not (options.script or role.command):
            raise InputError(
                "is required, unless the role has a command", field="options.sbatch.script"
            )
        least, most = role.replicas, role.replicas * role.processes
        if options.ntasks and not least <= options.ntasks <= most:
            message = f"must be from {least} to {most} for these replicas and processes; remove it"
            raise InputError(message, field="options.sbatch.ntasks")
        role = role.model_copy(update={"command": role.command or (_SCRIPT,)})
        return spec.model_copy(update={"roles": {"worker": role}})

    def command(self, replica: Replica) -> Sequence[str]:
        spec = replica.job.spec
        words = (*(() if _script(spec) else replica.spec.command or ()), *_options(spec).arguments)
        if spec.expand and _script(spec):
            words = tuple(word.replace("$", "$$") for word in words)
        if self._on_slurm:
            return (self.runtime.options.python, "-IS", replica.file("main.py"), "start", *words)
        return ("/bin/sh", replica.file("start"), *words)

    def replica_files(self, replica: Replica) -> Mapping[str, str]:
        if self._on_slurm and replica.index:
            return {}
        spec = replica.job.spec
        options, script = _options(spec), _script(spec)
        interpreter = script.partition("\n")[0][2:].strip().split(None, 1) if script else []
        about = {
            **options.model_dump(include={"chdir", "output", "error", "export", "signal_script"}),
            "on_slurm": self._on_slurm,
            "interpreter": interpreter,
            "variables": _allocation.variables(replica.job, options, on_slurm=self._on_slurm),
            "own": [*spec.env, *replica.spec.env],
            "shell": [] if options.export is None else sorted(replica.job.shell_env),
            "tasks": _allocation.tasks_per_node(spec, options),
            "cpus": _allocation.cpus_per_node(spec, options),
            "gpus": replica.spec.resources.gpu,
            "grace_period": spec.grace_period,
            "warn_signal": spec.warn_signal and f"SIG{spec.warn_signal}",
        }
        return {
            **_files.programs(on_slurm=self._on_slurm, bash="bash" in " ".join(interpreter)),
            **({} if self._on_slurm else rsh.files(replica, replica.peers["worker"])),
            **({_SCRIPT: script} if script else {}),
            "job.json": json.dumps(about),
        }

    def python_startup(self, replica: Replica) -> str:
        return "# A replica that has start-up code also has a report, to which srun writes.\n"

    def succeeded(self, job: Job, replicas: Sequence[ReplicaState]) -> bool:
        return replicas[0].status == "succeeded"

    def find_error(self, lines: Sequence[str]) -> str | None:
        """All tasks share one log, so a peer's or a launcher's error may follow the real one."""
        left = [_LABEL.sub("", line) for line in lines]
        last = error = super().find_error(left)
        while error and (self.is_collateral(error) or "ChildFailedError" in error):
            starts = [n for n, line in enumerate(left) if "Traceback (most recent" in line]
            left = left[: max(starts, default=0)]
            error = super().find_error(left)
        return error or last

    def inner_exit_codes(self, lines: Sequence[str]) -> Collection[int]:
        """The code of a task that srun ended can hide that of the one that failed."""
        return [int(match[1]) for match in map(_TASK_EXIT.match, lines) if match]

    def attempt_warnings(
        self, job: Job, replicas: Sequence[ReplicaState], reports: Mapping[str, Sequence[str]]
    ) -> Sequence[str]:
        prefix = f"sbatch {job.attempt} "
        lines = (line for replica in replicas for line in reports.get(replica.name, ()))
        said = [
            line[len(prefix) :].partition(" ")[::2] for line in lines if line.startswith(prefix)
        ]
        warnings = [text for kind, text in said if kind == "warning"]
        if replicas[0].status == "succeeded":
            faults = (text for kind, text in said if kind in ("failed", "missing"))
            warnings += [f"the script exited with 0, but {text}" for text in faults]
            kinds = {kind for kind, _ in said}
            if len(replicas) > 1 and "started" in kinds and "spread" not in kinds:
                warnings.append(
                    f"the job had {len(replicas)} nodes, but srun used none but the first; "
                    "a script runs only once, so put srun before the command that trains"
                )
        return [*dict.fromkeys(warnings)]
