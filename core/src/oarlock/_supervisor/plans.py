"""What supervisors are told about an attempt: each replica's command, variables and files."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from oarlock._contracts.python_startup import REPORT_FILE, STARTUP_DIR
from oarlock._contracts.runtime import RuntimeContext
from oarlock._files import accounts
from oarlock._files.as_account import HostFile, run_as
from oarlock._model.attempt import Job
from oarlock._model.errors import OarlockError
from oarlock._model.pod import Pod
from oarlock._supervisor import environment
from oarlock._supervisor.replica import LocalReplica
from oarlock._supervisor.standalone.processes import HOME_MARKER, MARKER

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


def home_marker(context: RuntimeContext) -> str:
    """The same however the home's path is spelt, and another in a copy of the home."""
    return hashlib.sha256(os.fsencode(os.path.realpath(context.folder))).hexdigest()[:12]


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


def own_folder(job: Job, replica: str) -> Path:
    """Has what the replica itself reads and writes: its files, and its report."""
    return job.work_folder / job.replica_folder(replica).relative_to(job.folder)


def launcher_plan(
    context: RuntimeContext, job: Job, pods: Sequence[Pod], unset: Collection[str]
) -> dict[str, Any]:
    """Make the folders that the replicas need, and return the launcher's message."""
    (context.folder / "supervisors").mkdir(parents=True, exist_ok=True)
    shell = {name: value for name, value in job.shell_env.items() if name not in unset}
    folders = [job.output_folder]
    # A supervisor puts a deleted output folder back, but never in an account's folder.
    who: dict[str, Any] = {"output": str(job.output_folder)}
    if job.account and job.account_folder:
        accounts.make_folder(job.account, job.account_folder)
        who = {"account": accounts.credentials(job.account)}
        shell |= accounts.login_variables(job.account)
        folders += [own_folder(job, pod.name) for pod in pods]
    run_as(job.account, _make_folders, folders)
    cwd = _working_dir(job)
    if job.spec.outputs:
        from oarlock._supervisor.outputs import prepare

        prepare(job)
    for dependency in job.dependencies[:1]:
        dependency.fetch()
    parent = (job.account_folder or context.folder) / "python-startup"
    sources = {pod.sitecustomize for pod in pods if pod.sitecustomize}
    startups = {text: run_as(job.account, _startup_folder, parent, text) for text in sources}
    return {
        **job_plan(context, job, cwd),
        **environment.split_settings({**shell, "PWD": cwd}),
        **who,
        "events": str(context.folder / "events"),
        "driver_command": context.driver_command,
        "replicas": [
            _launched(context, job, pod, cwd, unset, startups.get(pod.sitecustomize))
            for pod in pods
        ],
    }


def _launched(
    context: RuntimeContext,
    job: Job,
    pod: Pod,
    cwd: str,
    unset: Collection[str],
    startup: str | None,
) -> dict[str, Any]:
    replica = LocalReplica(context.folder, job, pod.role, pod.index)
    folder = str(own_folder(job, pod.name)) if job.account else replica.folder
    if pod.files:
        pod = pod.fill({job.placeholder("files"): f"{folder}/files"})
    defaults = {name: value for name, value in pod.default_env.items() if name not in job.shell_env}
    env = {**defaults, **pod.env, MARKER: replica.marker, HOME_MARKER: home_marker(context)}
    # The id stays, as the sign that a submitter is inside a job.
    own = {*job.spec.env, *job.spec.roles[pod.role].env, "OARLOCK_JOB_ID"}
    given = {k: v for k, v in {**dict.fromkeys(unset), **env}.items() if k not in own}
    env |= environment.replaced(job.shell_env, given)
    if job.snapshot and job.spec.working_dir and not job.account:
        from oarlock._supervisor.import_path import into_snapshot

        env |= into_snapshot({**job.shell_env, **env}, job.spec.working_dir, cwd, job.submitted_at)
    if startup:
        paths = [startup, {**job.shell_env, **env}.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        env |= {STARTUP_DIR: startup, REPORT_FILE: f"{folder}/report"}
    return {
        **replica_plan(pod, replica.folder),
        "own_folder": folder,
        "control": replica.control,
        "env": env,
        "stdin": stdin_of(job, pod),
    }


def _make_folders(folders: Sequence[Path]) -> None:
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)


def _working_dir(job: Job) -> str:
    if job.snapshot is None:
        return os.path.abspath(job.spec.working_dir or ".")
    code = job.work_folder / "code"
    if not run_as(job.account, os.path.exists, code):
        from oarlock._files.unpacking import unpack

        if not job.snapshot.exists():
            raise OarlockError(f"its snapshot, {job.snapshot}, has been deleted")
        run_as(job.account, _make_folders, [code.parent])
        run_as(job.account, unpack, HostFile(job.snapshot), code)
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
        partial = folder / f"partial-{os.urandom(6).hex()}"
        partial.write_text(source, "utf-8")
        partial.rename(folder / "sitecustomize.py")
    folder.touch()
    return str(folder)
