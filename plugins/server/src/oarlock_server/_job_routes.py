"""Submitting, finding and changing jobs."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from fastapi import Header, Path, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from starlette.types import Send

from oarlock import (
    AttemptInfo,
    InputError,
    JobBundle,
    JobInfo,
    JobSpec,
)
from oarlock_server import _grants as grants
from oarlock_server import _wire as wire
from oarlock_server._errors import RefusedError
from oarlock_server._guard import authenticate_again
from oarlock_server._service import Call, HotRoute, new_router, reply

router = new_router("jobs")
_BYTES = {"type": "string", "format": "binary"}
# A client of the first release refuses a job that has these.
_LATER_KEYS = (
    *("snapshot_files", "outputs", "after", "after_any", "sweep"),
    *("warn_signal", "warn_before", "preload"),
)
_Key = Annotated[str | None, Header(min_length=1, max_length=200)]
_Digest = Annotated[str, Path(pattern=wire.DIGEST, description="The archive's SHA-256.")]


async def get_job(call: Call, job: str) -> Response:
    """A job, by id or as the newest with a name. Its `env` is never served."""
    # On the event loop: a thread would cost more than the lookup.
    return reply(JobInfo, call.privacy.shown(call.service.hosting.status(job)))


# Every client that waits polls this.
router.add_api_route("/jobs/{job}", get_job, response_model=JobInfo, route_class_override=HotRoute)


@router.get("/jobs/{job}/attempts", response_model=list[AttemptInfo])
def list_attempts(call: Call, job: str) -> Response:
    """Oldest first, each with its replicas."""
    return reply(list[AttemptInfo], call.reader.attempts(job))


@router.get("/jobs/{job}/outputs", response_model=wire.Folders)
def list_outputs(call: Call, job: str) -> Response:
    return reply(wire.Folders, wire.Folders([*map(str, call.reader.outputs(job))]))


class _Tar(StreamingResponse):
    media_type = "application/x-tar"

    async def stream_response(self, send: Send) -> None:
        with suppress(RefusedError):  # the reply is left unfinished, so no client takes it as whole
            await super().stream_response(send)


@router.get("/jobs/{job}/files", response_class=_Tar)
def read_files(
    call: Call, job: str, path: Annotated[str, Query(description="In its output folder.")] = "."
) -> Response:
    """A file or a folder, as a tar with one top name. For the job's owner."""
    chunks = call.actor.read_files(call.enter(job, "copy its files").id, path)

    def while_allowed() -> Iterator[bytes]:
        for chunk in chunks:
            authenticate_again(call)
            yield chunk

    return _Tar(while_allowed())


# Submitting


@router.put(
    "/snapshots/{digest}",
    status_code=204,
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {"application/octet-stream": {"schema": _BYTES}},
        }
    },
)
async def upload_snapshot(call: Call, digest: _Digest) -> None:
    """A working directory, as a gzipped tar. The caller's jobs can name it for a day."""
    service = call.service
    await service.uploads.receive(call.token.user, digest, call.stream(), service.options)


@router.get("/snapshots/{digest}", status_code=204)
def find_snapshot(call: Call, digest: _Digest) -> None:
    """Whether the caller has uploaded it. Its content is never served."""
    call.service.uploads.find(call.token.user, digest)


@router.post("/jobs", response_model=wire.JobPage, status_code=201)
def submit_jobs(
    call: Call,
    body: wire.Jobs,
    idempotency_key: _Key = None,
) -> Response:
    """Store all of the jobs, or none. A repeated key returns the jobs that it first made."""
    service = call.service
    try:
        jobs = service.hosting.submit(
            bundles(call, body),
            environment=service.options.job_environment(),
            key=idempotency_key,
            runtime=body.runtime,
            **_as_caller(call),
        )
    except InputError as error:
        error.field = "Idempotency-Key" if error.field == "key" and idempotency_key else error.field
        raise
    return reply(wire.JobPage, wire.JobPage(jobs), 201)


@router.post("/reruns", response_model=wire.JobPage, status_code=201)
def rerun_jobs(call: Call, body: wire.Reruns, idempotency_key: _Key = None) -> Response:
    """Submit stored jobs again, all or none. For their owner: a rerun has their variables."""
    service = call.service
    upload = service.uploads.path(call.token.user, body.snapshot) if body.snapshot else None
    find = call.enter if body.resume else call.own
    action = "resume it in its output folder" if body.resume else "run it again"
    jobs = service.hosting.rerun(
        [find(job, action).id for job in body.jobs],
        JobBundle(spec=body.overrides, snapshot=upload, git_commit=body.git_commit),
        resume=body.resume,
        environment=service.options.job_environment(),
        key=idempotency_key,
        **_as_caller(call),
    )
    return reply(wire.JobPage, wire.JobPage(jobs), 201)


@router.post("/checks", response_model=list[wire.CheckedJob])
def check_jobs(call: Call, body: wire.Checks) -> Response:
    """Each job with its defaults, and what it would create. Nothing is stored."""
    most = call.service.options.max_snapshot
    checked = call.service.hosting.check(
        bundles(call, body), any_runtime=body.any_runtime, runtime=body.runtime, **_as_caller(call)
    )
    found = [
        wire.CheckedJob(_served(spec), [*manifests], min(limit, most))
        for spec, manifests, limit in checked
    ]
    return reply(list[wire.CheckedJob], found)


def _served(spec: JobSpec) -> dict[str, Any]:
    unused = {key for key in _LATER_KEYS if not getattr(spec, key)}
    return spec.model_dump(mode="json", exclude=unused) | {"working_dir": None}


def bundles(call: Call, body: wire.Jobs) -> list[JobBundle]:
    uploads, user, several = call.service.uploads, call.token.user, len(body.jobs) > 1
    return [
        JobBundle(
            spec=entry.spec,
            source=f"jobs.{number}" if entry.source is None and several else entry.source or "",
            snapshot=uploads.path(user, entry.snapshot) if entry.snapshot else None,
            git_commit=entry.git_commit,
        )
        for number, entry in enumerate(body.jobs)
    ]


def _as_caller(call: Call) -> dict[str, Any]:
    plugins = call.service.hosting.plugin_classes()

    def approve(spec: JobSpec, runtime_type: str) -> None:
        call.check_queue(spec.runtime or "", spec.queue or "", spec.priority)
        grants.check_job(call.submitter(runtime_type), spec, plugins)

    return {"user": call.token.user, "approve": approve, "account": call.token.account}


# Changing


@router.patch("/jobs/{job}", response_model=JobInfo)
def update_job(call: Call, job: str, body: wire.JobChange) -> Response:
    """Priority and queue change only while it waits."""
    info = call.own(job)
    runtime_type = call.service.hosting.runtimes().get(info.runtime, "")
    for name, changes in (("labels", body.labels), ("annotations", body.annotations)):
        added = [key for key, value in changes.items() if value is not None]
        call.submitter(runtime_type).require_keys(added, name)
    if body.queue is None and body.priority is None:
        return reply(JobInfo, call.actor.update(info.id, **dict(body)))
    with call.service.requeueing:
        info = call.reader.status(info.id)
        priority = info.priority if body.priority is None else _priority(body.priority)
        if body.queue is None:
            call.check_priority(info.runtime, info.queue, priority)
        else:
            call.check_queue(info.runtime, body.queue or "default", priority)
        return reply(JobInfo, call.actor.update(info.id, **dict(body)))


def _priority(text: str) -> int:
    try:
        return JobSpec.model_validate({"roles": {"worker": {}}, "priority": text}).priority
    except ValidationError as error:
        raise InputError(error.errors()[0]["ctx"]["error"].message, field="priority") from None


@router.post("/jobs/{job}/stop", response_model=JobInfo)
def stop_job(call: Call, job: str, body: wire.Stop | None = None) -> Response:
    """Returns at once. The job is `terminating` until its replicas are gone."""
    job, body = call.own(job).id, body or wire.Stop()
    if body.abandon:
        return reply(JobInfo, call.actor.abandon(job, wait=False))
    return reply(JobInfo, call.actor.stop(job, force=body.force, wait=False))


@router.post("/jobs/{job}/scale", response_model=JobInfo)
def scale_job(call: Call, job: str, body: wire.Scale) -> Response:
    return reply(JobInfo, call.actor.scale(call.enter(job, "change it").id, body.replicas))


@router.post("/jobs/{job}/suspend", response_model=JobInfo)
def suspend_job(call: Call, job: str) -> Response:
    """Returns at once."""
    return reply(JobInfo, call.actor.suspend(call.own(job).id, wait=False))


@router.post("/jobs/{job}/resume", response_model=JobInfo)
def resume_job(call: Call, job: str) -> Response:
    info = call.enter(job, "change it")
    call.check_queue(info.runtime, info.queue)
    return reply(JobInfo, call.actor.resume(info.id))


@router.delete(
    "/jobs/{job}",
    response_model=wire.Folders,
    responses={202: {"model": wire.Folders, "description": "It goes once it has stopped"}},
)
def delete_job(call: Call, job: str, remove_output: bool = False) -> Response:
    """Stop the job and forget it. Returns the folders that were kept."""
    info = call.own(job)
    kept = call.actor.delete(info.id, remove_output=remove_output, wait=False)
    return reply(wire.Folders, wire.Folders([*map(str, kept)]), 200 if info.status.final else 202)
