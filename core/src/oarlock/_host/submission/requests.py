"""Checks the jobs of one submission together, since they may depend on each other."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord
from oarlock._host.store.sweeps import SweepRecord
from oarlock._host.submission.checks import Origin, Submission, new_id
from oarlock._host.submission.dependencies import Newcomer, resolve
from oarlock._host.submission.sweeps import Sweep
from oarlock._model.errors import InputError, OarlockError
from oarlock._model.spec import JobSpec


@dataclass(frozen=True, kw_only=True)
class Request:
    """A job as it was read. A rerun has its `earlier` job, and `fields` for its record."""

    spec: JobSpec
    warn: Callable[[str], None]
    source: str = ""
    origin: Origin | None = None
    earlier: JobRecord | None = None
    sweep: SweepRecord | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)


def check_requests(
    host: Host, requests: Sequence[Request], *, offline: bool, any_runtime: bool = False
) -> list[Submission]:
    sweeps, newcomers = list[Sweep | None](), list[Newcomer]()
    for request in requests:
        with _naming(request.source):
            spec, point = request.spec, request.fields.get("point")
            sweeps.append(sweep := None if spec.sweep is None else Sweep(host, spec, request.warn))
        newcomers.append(
            Newcomer(
                id=sweep.id if sweep else new_id(spec.name),
                spec=spec,
                is_sweep=sweep is not None,
                joins=sweep.id if sweep and sweep.extended else point and point.sweep,
                source=request.source,
                remote=bool(request.origin and request.origin.remote),
                user=request.fields.get("user", host.actor),
                warn=request.warn,
            )
        )
    dependencies, checked = resolve(host, newcomers, offline=offline), []
    for request, sweep, new, after in zip(requests, sweeps, newcomers, dependencies, strict=True):
        with _naming(request.source):
            submission = Submission(
                *(host, sweep.spec if sweep else request.spec, request.warn, request.source),
                offline=offline,
                any_runtime=any_runtime,
                origin=request.origin,
                **{**request.fields, "id": new.id, "after": after},
            )
            submission.earlier, submission.sweep = request.earlier, request.sweep
            if request.earlier and submission.job.output_of:
                submission.job = _resuming(host, submission.job, request.earlier)
            if sweep:
                sweep.expand(submission, offline=offline)
        checked.append(submission)
    return checked


def _resuming(host: Host, job: JobRecord, earlier: JobRecord) -> JobRecord:
    """With the earlier job's output folder, which a runtime need not know how to find."""
    if job.runtime != earlier.runtime or not _is_pinned_alike(host, job, earlier):
        where = f"the output of {earlier.id} is on {earlier.runtime}, as that was then configured"
        raise InputError(f"{where}; resume it there, or start afresh", field="--resume")
    if job.binding.account_folder != earlier.binding.account_folder:
        whose = (
            f"the account {earlier.binding.account}" if earlier.binding.account else "the server"
        )
        message = f"the output of {earlier.id} belongs to {whose}, in a folder that this job lacks"
        raise InputError(f"{message}; start afresh", field="--resume")
    if not earlier.output_dir:
        raise InputError(f"{earlier.id} had no output folder", field="--resume")
    if host.output_location(job) == host.output_location(earlier):
        return job
    shared = host.in_folder(earlier, earlier.output_dir)
    return replace(job, output_dir=shared, output_location=earlier.output_location)


def _is_pinned_alike(host: Host, job: JobRecord, earlier: JobRecord) -> bool:
    """Pinned options may name the submitter's login, so the earlier ones are pinned again."""
    if job.binding.pinned == earlier.binding.pinned:
        return True
    if job.binding.pinned.keys() != earlier.binding.pinned.keys():
        return False
    try:
        runtime = host.plugins.bound_runtime(earlier.runtime, earlier.binding)
        return runtime.pinned_options() == job.binding.pinned
    except OarlockError:
        return False


@contextlib.contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.source = error.source or source
        raise
