"""Changing jobs. Each verb stores a request, and the controller acts on it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from oarlock._client.connection import Connection
from oarlock._client.local.following import wait_until
from oarlock._host.attempt import removal, requests
from oarlock._host.commit import commit
from oarlock._host.info import job_info
from oarlock._host.store.record import JobRecord
from oarlock._model.errors import NotFoundError, OarlockError
from oarlock._model.info import JobInfo
from oarlock._model.job import JobStatus


def stop(connection: Connection, job: str, force: bool, wait: bool) -> JobInfo:
    verb = "kill" if force else "stop"
    record = _request(connection, job, verb, lambda old: requests.stop(old, force=force))
    return wait_until(connection, record) if wait else job_info(connection.host, record)


def abandon(connection: Connection, job: str, wait: bool) -> JobInfo:
    record = _request(connection, job, "abandon", requests.abandon)
    return wait_until(connection, record) if wait else job_info(connection.host, record)


def suspend(connection: Connection, job: str, wait: bool) -> JobInfo:
    def settled(now: JobRecord) -> bool:
        return not now.request and now.status != JobStatus.TERMINATING

    record = _request(connection, job, "suspend", requests.suspend)
    return wait_until(connection, record, settled) if wait else job_info(connection.host, record)


def resume(connection: Connection, job: str) -> JobInfo:
    host = connection.host
    record = _request(connection, job, "resume", lambda old: requests.resume(old, host.clock()))
    return job_info(host, record)


def scale(connection: Connection, job: str, replicas: int | None) -> JobInfo:
    host, note = connection.host, f"to {'auto' if replicas is None else replicas}"
    _load_runtime(connection, job)
    record = _request(
        connection, job, "scale", lambda old: requests.scale(host, old, replicas), note
    )
    return job_info(host, record)


def update(
    connection: Connection,
    job: str,
    priority: int | str | None,
    queue: str | None,
    labels: Mapping[str, str | None] | None,
    annotations: Mapping[str, str | None] | None,
) -> JobInfo:
    host, tables = connection.host, {"labels": labels or {}, "annotations": annotations or {}}
    asked = {"priority": priority, "queue": queue, **tables}
    note = ", ".join(f"{key} {value}" for key, value in asked.items() if value not in (None, {}))

    def change(old: JobRecord) -> JobRecord:
        return requests.update(host, old, priority, queue, tables)

    _load_runtime(connection, job)
    return job_info(host, _request(connection, job, "update", change, note))


def delete(connection: Connection, job: str, remove_output: bool, wait: bool) -> list[Path]:
    store = connection.host.store

    def change(old: JobRecord) -> JobRecord:
        sweep = old.point and not store.sweeps.is_live(old.point.sweep) and old.point.sweep
        for reader in store.readers_of(sweep) if sweep else ():
            raise OarlockError(f"{reader} needs the outputs of {sweep}; stop it or wait for it")
        stopped = requests.stop(old, force=False)
        return replace(stopped, deleting="all" if remove_output else "keep-output")

    record = _request(connection, job, "delete", change)
    if not (wait or record.status.final):
        return []
    with suppress(NotFoundError):  # the controller may remove it first
        wait_until(connection, record)
    removal.remove_job(connection.host, record, keep_output=not remove_output)
    needed = store.readers_of(record.id)
    return [] if remove_output and not needed else removal.outputs(connection.host, record)


def _load_runtime(connection: Connection, job: str) -> None:
    """Load plugins and detect capacity now, so that a transaction never waits for them."""
    record = connection.host.store.find(job)
    if not record.status.final:
        connection.host.plugins.bound_runtime(record.runtime, record.binding).capacity()


def _request(
    connection: Connection,
    job: str,
    verb: str,
    change: Callable[[JobRecord], JobRecord],
    note: str = "",
) -> JobRecord:
    host = connection.host
    with host.store.transaction():
        old = host.store.find(job)
        new = change(old)
        if new != old:
            host.store.events.add_for(new, host.clock(), f"{verb}-requested", note, host.actor)
            new = commit(host, old, new)
    if not new.status.final:
        connection.wake_controller()
    return new
