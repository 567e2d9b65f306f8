"""Turns a job that has ended into its call's result or exception."""

import contextlib
import json
import linecache
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from oarlock import Client, JobInfo, JobStatus, NotFoundError, OarlockError, unpack_files
from oarlock_experiments._functions import pickling, runner

# A verdict shortens long messages.
_COMPARED_CHARACTERS = 80
_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.*)", line (\d+), in .*\n(?!    )', re.MULTILINE)


class JobError(OarlockError):
    """A call's job gave neither a result nor an exception that could be brought back.

    `job` is the job as it ended, or None if it was deleted or could not be followed.
    """

    def __init__(self, message: str, job: JobInfo | None = None) -> None:
        super().__init__(message)
        self.job = job


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a job. Its text is the traceback there."""


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


def deleted(job_id: str) -> Outcome:
    return Outcome(error=JobError(f"job {job_id} was deleted"))


def fetch(client: Client, job: JobInfo) -> Outcome:
    """Raises `UnavailableError` if it is worth trying again."""
    verdict = ": ".join(filter(None, [f"job {job.id} {job.status}", job.reason]))
    # A replica that was stopped, as at a timeout, may have raised something on its way out.
    crashed = any(replica.status == "failed" and not replica.disrupted for replica in job.replicas)
    if not (job.status == JobStatus.SUCCEEDED or (job.status == JobStatus.FAILED and crashed)):
        return Outcome(error=JobError(verdict, job))
    with tempfile.TemporaryDirectory(prefix="oarlock-") as temporary:
        copy, folder = Path(temporary, "copy"), runner.outcome_folder(job.id, job.attempt)
        if job.status == JobStatus.FAILED:
            with contextlib.suppress(NotFoundError):
                unpack_files(client.read_files(job.id, folder), copy)
            return Outcome(error=_exception(job, copy) or JobError(verdict, job))
        try:
            unpack_files(client.read_files(job.id, f"{folder}/{runner.RESULT}"), copy)
        except NotFoundError:
            client.status(job.id)  # it may be the job that is gone
            why = "; ".join(job.warnings) or "the function may have exited instead of returning"
            return Outcome(error=JobError(f"{verdict}, but left no result; {why}", job))
        return _result(job, copy)


def _result(job: JobInfo, path: Path) -> Outcome:
    try:
        with path.open("rb") as file:
            return Outcome(pickling.load(file))
    except BaseException as problem:  # unpickling runs anyone's code
        error = JobError(f"the result of job {job.id} cannot be unpickled: {problem!r}", job)
        error.__cause__ = problem
        return Outcome(error=error)


def _exception(job: JobInfo, folder: Path) -> BaseException | None:
    """The one that the verdict blames. Other ranks' are only consequences of that."""
    raised = []
    for path in folder.glob(f"{runner.ERROR}*"):
        with path.open("rb") as file:
            raised.append(json.loads(file.readline()) | {"path": path, "offset": file.tell()})
    blamed = [about for about in raised if _is_named(about, job.reason)]
    blamed = blamed or [about for about in raised if _is_quoted(about, job.reason)]
    if not blamed:
        return None
    about = min(blamed, key=lambda one: (f"(rank {one['rank']})" not in job.reason, one["time"]))
    error, only = _unpickled(job, about), about["alone"] and len(job.replicas) == 1
    where = f"job {job.id}" if only else f"job {job.id}, rank {about['rank']}"
    error.__cause__ = RemoteTraceback(f"in {where}\n{_with_source(about['traceback']).rstrip()}")
    return error


def _with_source(traceback: str) -> str:
    """The job has the code of a script or a notebook, but only this end has its text."""

    def completed(frame: re.Match[str]) -> str:
        source = linecache.getline(frame[1], int(frame[2])).strip()
        return f"{frame[0]}    {source}\n" if source else frame[0]

    return _FRAME_WITHOUT_SOURCE.sub(completed, traceback)


def _is_quoted(about: dict[str, Any], verdict: str) -> bool:
    def letters(text: str) -> str:
        return re.sub(r"\x1b\[[0-9;]*m|\W", "", text)

    first_line = about["message"].strip().partition("\n")[0]
    return letters(about["type"] + first_line[:_COMPARED_CHARACTERS]) in letters(verdict)


def _is_named(about: dict[str, Any], verdict: str) -> bool:
    """Whether its replica is the first that the verdict names, and has no other process."""
    named = re.search(r"worker-(\d+) (exited with code 1\b|raised )?", verdict)
    return bool(about["alone"] and named and named[2] and int(named[1]) == about["rank"])


def _unpickled(job: JobInfo, about: dict[str, Any]) -> BaseException:
    if not (problem := about.get("problem")):
        try:
            with about["path"].open("rb") as file:
                file.seek(about["offset"])
                error = pickling.load(file)
            if isinstance(error, BaseException):
                return error
            problem = f"is unpickled as a {type(error).__name__}"
        except BaseException as failure:  # unpickling runs anyone's code
            problem = f"cannot be unpickled: {failure!r}"
    said = f"{about['type']}: {about['message']}"
    return JobError(f"job {job.id} raised {said}; that exception {problem}", job)
