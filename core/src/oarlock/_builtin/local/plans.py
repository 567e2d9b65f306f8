"""What the launcher is told about an attempt: each replica's command, variables and files."""

import contextlib
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock._builtin.local import environment
from oarlock._builtin.local.gpus import CUDA, ROCR, Gpus
from oarlock._builtin.local.replica import MARKER, LocalReplica
from oarlock._contracts.python_startup import REPORT_FILE, STARTUP_DIR
from oarlock._contracts.runtime import RuntimeContext
from oarlock._model.attempt import Job
from oarlock._model.errors import OarlockError
from oarlock._model.pod import Pod
from oarlock._model.spec import STDIN

_STARTUP_KEPT_SECONDS = 90 * 86400


class Plan:
    """`held` has each replica's GPUs, by its name."""

    def __init__(
        self, job: Job, gpus: Gpus, held: Mapping[str, Sequence[str]], cpus: float
    ) -> None:
        self._job = job
        self._gpus = gpus
        self._held = held
        self._cpus = cpus

    def added_env(self, pod: Pod) -> dict[str, str]:
        job, held = self._job, self._held[pod.name]
        # Libraries otherwise start a thread per core in every process, and they fight.
        processes = sum(size * job.spec.roles[role].processes for role, size in job.sizes.items())
        share = pod.resources.cpu / job.spec.roles[pod.role].processes
        threads = max(1, int(share or self._cpus / processes))
        defaults = {"OMP_NUM_THREADS": str(threads), **pod.default_env}
        env = {}
        if self._gpus.names or held:
            defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # so that indexes match nvidia-smi's
            if pod.env.keys().isdisjoint(self._gpus.variables):
                env = self._gpus.environment(held, {**job.shell_env, **pod.env})
        return {k: v for k, v in defaults.items() if k not in job.shell_env} | env | dict(pod.env)

    def prepare(self, context: RuntimeContext, pods: Sequence[Pod]) -> dict[str, Any]:
        """Write the files that the replicas need, and return the launcher's message."""
        job, output = self._job, self._job.folder / "output"
        for folder in (output, context.folder / "supervisors"):
            folder.mkdir(parents=True, exist_ok=True)
        cwd = self._working_dir()
        shell = environment.split_settings({**job.shell_env, "PWD": cwd})
        if self._gpus.amd and self._gpus.names:  # it would renumber the GPUs
            shell["env"].pop(ROCR, None)
        return {
            **shell,
            "job": job.id,
            "cwd": cwd,
            "output": str(output),
            "events": str(context.folder / "events"),
            "driver_command": context.driver_command,
            "grace_period": job.spec.grace_period,
            "time_left": job.time_left,
            "log_max_size": context.log_max_size,
            "replicas": [self._replica(context, pod, cwd) for pod in pods],
        }

    def _replica(self, context: RuntimeContext, pod: Pod, cwd: str) -> dict[str, Any]:
        job = self._job
        replica = LocalReplica(context.folder, job, pod.role, pod.index)
        env = self.added_env(pod) | {MARKER: replica.marker}
        # The id stays, as the sign that a submitter is inside a job.
        own = {*job.spec.env, *job.spec.roles[pod.role].env, "OARLOCK_JOB_ID"}
        given: dict[str, str | None] = {k: v for k, v in env.items() if k not in own}
        if CUDA in given and self._gpus.amd:
            given[ROCR] = None
        env |= environment.replaced(job.shell_env, given)
        if job.snapshot and job.spec.working_dir:
            from oarlock._builtin.local.import_path import into_snapshot

            env |= into_snapshot({**job.shell_env, **env}, job.spec.working_dir, cwd)
        if pod.sitecustomize:
            startup = _startup_folder(context.folder / "python-startup", pod.sitecustomize)
            paths = [startup, {**job.shell_env, **env}.get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            env |= {STARTUP_DIR: startup, REPORT_FILE: f"{replica.folder}/report"}
        first = (pod.role, pod.index) == (next(iter(job.sizes)), 0)
        return {
            "folder": replica.folder,
            "control": replica.control,
            "command": pod.command,
            "env": env,
            "wait_for": [tuple(endpoint) for endpoint in pod.wait_for],
            "stdin": job.spec.annotations.get(STDIN) if first else None,
        }

    def _working_dir(self) -> str:
        job = self._job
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
