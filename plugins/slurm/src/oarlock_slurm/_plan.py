"""All that the cluster is sent to run an allocation."""

import base64
import hashlib
import io
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from oarlock import Job, Pod, ReplicaSupervisor
from oarlock_slurm import _record, _script
from oarlock_slurm._options import SlurmOptions, flags_of, is_batch, own_dependency

_MAIN = b"""\
import sys
if sys.argv[1:2] in (["--step"], ["--join"]):
    from remote.entering import main
elif sys.argv[1:]:
    from remote.task import main
else:
    from remote.agent import main
main()
"""


@cache
def agent_archive() -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("__main__.py", _MAIN)
        for path in Path(__file__).with_name("_remote").glob("*.py"):
            archive.writestr(f"remote/{path.name}", path.read_bytes())
    return data.getvalue()


@cache
def programs() -> tuple[str, dict[str, str]]:
    """A digest, and the files. The login node asks for them only if it lacks that digest."""
    files = {"agent.zip": agent_archive(), "supervisor.zip": ReplicaSupervisor.archive()}
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()
    return digest, {name: base64.b64encode(data).decode() for name, data in files.items()}


def request(
    job: Job,
    pods: Sequence[Pod],
    options: SlurmOptions,
    supervisor: ReplicaSupervisor,
    *,
    name: str,
    shared_name: str | None,
    folder: str,
) -> dict[str, Any]:
    """Of the jobs that have one `shared_name`, Slurm runs one at a time."""
    words = _script.arguments(job, options, shared_name or name)
    notes = _script.describe(job, pods, options.setup, variables=False)
    return {
        "name": name,
        "script": _script.batch_script(words, options.python, notes),
        "flags": flags_of(words),
        "own_time": "time" in flags_of(options.sbatch or ()),
        "own_dependency": own_dependency(options.sbatch or ()),
        "singleton": bool(shared_name),
        "env": {} if options.ssh else dict(job.shell_env),  # a server adds some of its own
        "plan": _plan(job, pods, options, supervisor, folder),
    }


def _plan(
    job: Job, pods: Sequence[Pod], options: SlurmOptions, supervisor: ReplicaSupervisor, folder: str
) -> dict[str, Any]:
    spec, rules, layout = job.spec, job.restart_plan, _script.Layout.of(job)
    cwd = f"{folder.rpartition('/')[0]}/code" if job.snapshot else spec.working_dir or ""
    batch = is_batch(spec)
    held, pods = (pods[1:], pods[:1]) if batch else ((), pods)
    # Each text once, as every task reads the whole plan.
    sitecustomizes = [*dict.fromkeys(pod.sitecustomize for pod in pods)]

    def replica(pod: Pod) -> dict[str, Any]:
        role = spec.roles[pod.role]
        defaults = dict(pod.default_env)
        if pod.resources.cpu and not batch:
            defaults["OMP_NUM_THREADS"] = str(max(1, int(pod.resources.cpu / role.processes)))
        own = f"{folder}/attempt-{job.placeholder('attempt')}/{pod.name}"
        # The agent keeps the time over all attempts, and its tasks wait for the ports.
        bare = replace(pod, default_env=defaults, wait_for=())
        return {
            "role": pod.role,
            "service": role.service,
            "image": None if batch else pod.image,
            "gpus": pod.resources.gpu,
            "ports": [] if batch else [*pod.ports.values()],
            "wait_for": pod.wait_for,
            "supervisor": {
                **supervisor.plan(replace(job, time_left=None), bare, folder=own, cwd=cwd),
                "sitecustomize": sitecustomizes.index(pod.sitecustomize),
            },
        }

    copied = ("max_restarts", "max_disruptions", "restart_backoff", "fatal_exit_codes")
    return {
        **{key: getattr(spec, key) for key in (*copied, "grace_period")},
        "job": job.id,
        "place": job.point and f"{job.point.sweep}@{job.point.index}",
        "started_at": _record.span(job)[0],
        "folder": folder,
        "outputs": [*spec.outputs],
        "resumes": bool(job.output_of),
        # Points that wait would each have a copy, and restoring outputs may take long.
        "unpack_later": bool(job.snapshot and (job.point or job.output_of)),
        "cwd": cwd,
        "in_place": not job.snapshot,
        "setup": options.setup,
        "container": None,
        "attempt": job.attempt,
        "time_left": job.time_left,
        "warn_signal": spec.warn_signal,
        "warn_before": spec.warn_seconds,
        "sitecustomizes": sitecustomizes,
        "retries": dict(job.retries),
        "budgets": dict(rules.budgets) if rules else {},
        "tolerated": rules.tolerated if rules else [],
        "decisive": rules.decisive if rules else [],
        "batch": batch,
        "held": [pod.name for pod in held],
        "tasks": [[pods[0].name]] if batch else layout.tasks,
        "task_gpus": layout.gpus,
        "replicas": {pod.name: replica(pod) for pod in pods}
        | {p.name: {"role": p.role, "service": False, "image": None, "wait_for": ()} for p in held},
    }
