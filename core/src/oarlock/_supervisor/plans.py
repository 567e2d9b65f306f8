"""What supervisors are told about an attempt: each replica's command, variables and files."""

import contextlib
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from oarlock._contracts.python_startup import REPORT_FILE, STARTUP_DIR
from oarlock._contracts.runtime import RuntimeContext
from oarlock._model.attempt import Job
from oarlock._model.errors import OarlockError
from oarlock._model.pod import Pod
from oarlock._supervisor import environment
from oarlock._supervisor.replica import LocalReplica
from oarlock._supervisor.standalone.processes import MARKER

_STARTUP_KEPT_SECONDS = 90 * 86400


def job_plan(context: RuntimeContext, job: Job, cwd: str) -> dict[str, Any]:
    return {
        "job": job.id,
        "cwd": cwd,
        "grace_period": job.spec.grace_period,
        "time_left": job.time_left,
        "log_max_size": context.log_max_size,
        "warn_signal": job.spec.warn_signal,
        "warn_before": job.spec.warn_seconds,
        **({"shared_marker": shared_marker(job)} if job.spec.preload else {}),
    }


def shared_marker(job: Job) -> str:
    """Finds the processes that its replicas share, which outlive an attempt."""
    return f"{job.id}/shared"


def replica_plan(pod: Pod, folder: str) -> dict[str, Any]:
    return {
        "folder": folder,
        "command": [*pod.command],
        "env": dict(pod.env),
        "wait_for": [[*endpoint] for endpoint in pod.wait_for],
        "files": dict(pod.files),
        **({} if pod.grace_period is None else {"grace_period": pod.grace_period}),
    }


def stdin_of(job: Job, pod: Pod) -> str | None:
    return job.stdin if (pod.role, pod.index) == (next(iter(job.sizes)), 0) else None


def launcher_plan(
    context: RuntimeContext, job: Job, pods: Sequence[Pod], unset: Collection[str]
) -> dict[str, Any]:
    """Make the folders that the replicas need, and return the launcher's message."""
    output = job.output_folder
    for folder in (output, context.folder / "supervisors"):
        folder.mkdir(parents=True, exist_ok=True)
    cwd = _working_dir(job)
    if job.spec.outputs:
        from oarlock._supervisor.outputs import prepare

        prepare(job)
    for dependency in job.dependencies[:1]:
        dependency.fetch()
    shell = {name: value for name, value in job.shell_env.items() if name not in unset}
    return {
        **job_plan(context, job, cwd),
        **environment.split_settings({**shell, "PWD": cwd}),
        "output": str(output),
        "events": str(context.folder / "events"),
        "driver_command": context.driver_command,
        "replicas": [_launched(context, job, pod, cwd, unset) for pod in pods],
    }


def _launched(
    context: RuntimeContext, job: Job, pod: Pod, cwd: str, unset: Collection[str]
) -> dict[str, Any]:
    replica = LocalReplica(context.folder, job, pod.role, pod.index)
    if pod.files:
        pod = pod.fill({job.placeholder("files"): f"{replica.folder}/files"})
    defaults = {name: value for name, value in pod.default_env.items() if name not in job.shell_env}
    env = {**defaults, **pod.env, MARKER: replica.marker}
    # The id stays, as the sign that a submitter is inside a job.
    own = {*job.spec.env, *job.spec.roles[pod.role].env, "OARLOCK_JOB_ID"}
    given = {k: v for k, v in {**dict.fromkeys(unset), **env}.items() if k not in own}
    env |= environment.replaced(job.shell_env, given)
    if job.snapshot and job.spec.working_dir:
        from oarlock._supervisor.import_path import into_snapshot

        env |= into_snapshot({**job.shell_env, **env}, job.spec.working_dir, cwd, job.submitted_at)
    if pod.sitecustomize:
        startup = _startup_folder(context.folder / "python-startup", pod.sitecustomize)
        paths = [startup, {**job.shell_env, **env}.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        env |= {STARTUP_DIR: startup, REPORT_FILE: f"{replica.folder}/report"}
    return {
        **replica_plan(pod, replica.folder),
        "control": replica.control,
        "env": env,
        "stdin": stdin_of(job, pod),
    }


def _working_dir(job: Job) -> str:
    if job.snapshot is None:
        return os.path.abspath(job.spec.working_dir or ".")
    code = job.folder / "code"
    if not code.exists():
        from oarlock._files.unpacking import unpack

        if not job.snapshot.exists():
            raise OarlockError(f"its snapshot, {job.snapshot}, has been deleted")
        unpack(job.snapshot, code)
    return str(code)


def _startup_folder(parent: Path, source: str) -> str:
    """Named after its text, so that later replicas and jobs find it compiled."""
    folder = parent / hashlib.sha256(source.encode()).hexdigest()[:16]
    if not (folder / "sitecustomize.py").exists():
        for old in parent.glob("*"):
            with contextlib.suppress(OSError):
                if old.stat().st_mtime < time.time() - _STARTUP_KEPT_SECONDS:
                    shutil.rmtree(old)
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"partial-{threading.get_ident()}"
        partial.write_text(source, "utf-8")
        partial.rename(folder / "sitecustomize.py")
    folder.touch()
    return str(folder)
