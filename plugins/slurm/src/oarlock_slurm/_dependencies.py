"""What Slurm must hold a job for, and how its input gets to the cluster."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from oarlock import Dependency, Job, JobStatus, UnavailableError, pack_files
from oarlock_slurm import _record
from oarlock_slurm._login_node import LoginNode

# A small input is waited for. A large one must not keep the controller from other jobs.
_UPLOAD_SECONDS = 1.0
_Jobs = Sequence[tuple[Job, JobStatus]]


class Dependencies:
    """`ssh` is the runtime's option, and empty on a login node."""

    def __init__(
        self, login: LoginNode, runtime: str, ssh: str, notify: Callable[[str], None]
    ) -> None:
        self._login, self._runtime, self._ssh, self._notify = login, runtime, ssh, notify
        self._lock = threading.Lock()
        self._launch = threading.local()
        self._uploads: dict[str, futures.Future[None]] = {}

    def _look(self, dependency: Dependency, root: str) -> tuple[_Jobs, bool]:
        """Its jobs, and whether all are on this cluster."""
        jobs = dependency.jobs()
        return jobs, bool(jobs) and all(self._is_here(job, root) for job, _ in jobs)

    def _first(self, job: Job, root: str) -> tuple[_Jobs, bool]:
        """One launch gets one answer, so that the input is where its pods were told."""
        first = job.dependencies[0]
        if getattr(self._launch, "first", None) is not first:
            self._launch.found, self._launch.first = self._look(first, root), first
        found: tuple[_Jobs, bool] = self._launch.found
        return found

    def _is_here(self, job: Job, root: str) -> bool:
        if not (job.output_dir or "").startswith(f"{root}/jobs/"):
            return False
        record = _record.load(job)
        if record and record.login is not None:
            return record.login == self._ssh
        return job.spec.runtime == self._runtime

    def input_dir(self, job: Job, root: str) -> str:
        first = job.dependencies[0]
        jobs, here = self._first(job, root)
        if first.is_sweep:
            ids = " ".join(point.id for point, _ in jobs)
            return f"{root}/inputs/{first.id}-{hashlib.sha256(ids.encode()).hexdigest()[:8]}"
        if not jobs:  # it was deleted, which leaves its output if that is here
            return f"{root}/jobs/{first.id}/output"
        return str(jobs[0][0].output_dir) if here else f"{root}/inputs/{first.id}"

    def sends_input(self, job: Job, root: str) -> bool:
        return bool(job.dependencies) and not self._first(job, root)[1]

    def plan(self, job: Job, root: str) -> dict[str, Any]:
        """For the agent. Raises `UnavailableError` while Slurm could not hold the job."""
        awaited, sweeps, points = [], {}, None
        for dependency in (one for one in job.dependencies if not one.met):
            is_first = dependency is job.dependencies[0]
            jobs, here = self._first(job, root) if is_first else self._look(dependency, root)
            if not here:
                raise UnavailableError(f"waiting for {dependency.id}, which runs elsewhere")
            for other, status in jobs:
                if status == JobStatus.SUCCEEDED or (status.final and dependency.any_verdict):
                    continue
                record = _record.load(other)
                if status.final or not (record and record.slurm_id) or record.released:
                    raise UnavailableError(f"waiting for {dependency.id}; {other.id} is {status}")
                ids = {"id": other.id, "slurm_id": record.slurm_id}
                awaited.append({**ids, "any_verdict": dependency.any_verdict})
            if dependency.is_sweep:
                sweeps[dependency.id] = [other.id for other, _ in jobs]
        for first in job.dependencies[:1]:
            jobs, here = self._first(job, root)
            points = [_point(*one) for one in jobs] if first.is_sweep and here else None
        path = self.input_dir(job, root) if job.dependencies else None
        return {"awaited": awaited, "sweeps": sweeps, "input": path, "points": points}

    def upload(self, job: Job, path: str) -> None:
        """Once for all jobs that need it. Raises `UnavailableError` while it is on its way."""
        first = job.dependencies[0]
        with self._lock:
            if new := path not in self._uploads:
                self._uploads[path] = futures.Future()
                arguments = (first, path, self._uploads[path])
                threading.Thread(target=self._upload, args=arguments, daemon=True).start()
            upload = self._uploads[path]
        if not futures.wait([upload], _UPLOAD_SECONDS * new).done:
            if new:
                upload.add_done_callback(lambda _: self._notify(job.id))
            raise UnavailableError(f"the output of {first.id} is being copied to the cluster")
        with self._lock:
            self._uploads.pop(path, None)
        upload.result()

    def _upload(self, dependency: Dependency, path: str, done: "futures.Future[None]") -> None:
        try:
            list(self._login.transfer("receive", pack_files(dependency.fetch()), path=path))
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)


def _point(job: Job, status: JobStatus) -> dict[str, Any]:
    """The agent has the status and the duration of one that is still live from its verdict."""
    return {
        "id": job.id,
        "name": job.spec.name,
        "parameters": dict(job.point.parameters) if job.point else {},
        "output": job.output_dir,
        "status": status if status.final else None,
        "duration": _record.span(job)[1] if status.final else None,
    }
