"""Records as JSON, in a form that can grow.

A key is stored only when it differs from its default, so an older Oarlock can read every job
that uses nothing new. A reader keeps what it does not know, and writes it back unchanged.
"""

import json
from dataclasses import replace
from functools import cached_property, reduce
from operator import getitem
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from oarlock._host.store.record import AttemptRecord, JobRecord, Unknown
from oarlock._model.errors import InputError
from oarlock._model.job import JobStatus
from oarlock._model.options import UnknownKeyError
from oarlock._model.spec import JobSpec

# What a job is asked to do, as opposed to notes on how it went.
_INSTRUCTIONS = ("spec", "binding", "status", "wish", "deleting", "ending", "point", "after")
_UNKNOWN_VALUE = ("enum", "literal_error")
_MAX_UNKNOWN = 1000
_Record = TypeVar("_Record")
_Path = tuple[int | str, ...]


class RecordFormat:
    """The `load` methods raise `ValueError` for a record that is damaged."""

    def __init__(self) -> None:
        self._jobs = TypeAdapter(JobRecord)
        self._jobs.rebuild(_types_namespace={"JobSpec": JobSpec})

    @cached_property
    def _attempts(self) -> TypeAdapter[AttemptRecord]:
        return TypeAdapter(AttemptRecord)

    def dump_job(self, job: JobRecord) -> str:
        if job.unknown is None:
            return self._jobs.dump_json(job, exclude_defaults=True, by_alias=True).decode()
        return json.dumps(_merged(job.unknown.stored, job.unknown.understood, self._plain(job)))

    def load_job(self, text: str) -> JobRecord:
        try:
            return self._jobs.validate_json(text)
        except ValidationError:
            job, paths = _load_known(self._jobs, text)
        if ("status",) in paths:
            job = replace(
                job, status=JobStatus.TERMINATED if job.finished_at else JobStatus.PENDING
            )
        needs = tuple(".".join(map(str, path)) for path in paths if path[0] in _INSTRUCTIONS)
        return replace(job, unknown=Unknown(json.loads(text), self._plain(job), needs))

    def dump_attempt(self, attempt: AttemptRecord) -> str:
        return self._attempts.dump_json(attempt, exclude_defaults=True).decode()

    def load_attempt(self, text: str) -> AttemptRecord:
        return _load_known(self._attempts, text)[0]

    def _plain(self, job: JobRecord) -> Any:
        known = replace(job, unknown=None)
        return self._jobs.dump_python(known, mode="json", exclude_defaults=True, by_alias=True)


def _load_known(adapter: TypeAdapter[_Record], text: str) -> tuple[_Record, list[_Path]]:
    """The record without the keys and values that this release lacks, and where those were."""
    keys, removed = json.loads(text), list[_Path]()
    while len(removed) < _MAX_UNKNOWN:
        try:
            return adapter.validate_json(json.dumps(keys)), removed
        except ValidationError as error:
            paths = [path for details in error.errors() if (path := _unknown_path(details))]
            if not paths:
                raise
        for path in paths:
            try:
                del reduce(getitem, path[:-1], keys)[path[-1]]
            except (LookupError, TypeError):
                raise ValueError(f"cannot read {path}") from None
        removed += paths
    raise ValueError("too many unknown keys")


def _unknown_path(details: ErrorDetails) -> _Path:
    path, cause = details["loc"], details.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        return (*path, cause.key)
    if details["type"] == "unexpected_keyword_argument" or details["type"] in _UNKNOWN_VALUE:
        return path[:1] if path == ("ending", "then") else path
    # A later release may accept values, such as a new resource, that this one refuses.
    refused = isinstance(cause, InputError) or details["type"] in ("int_parsing", "bool_parsing")
    newer = refused and path[:1] == ("spec",)
    return path[: 4 if path[1:2] == ("roles",) else 2] if newer and len(path) in (2, 4) else ()


def _merged(stored: Any, understood: Any, changed: Any) -> Any:
    """`stored`, with the changes that lead from `understood` to `changed`."""
    if changed == understood:
        return stored
    if not all(isinstance(value, dict) for value in (stored, understood, changed)):
        return changed
    kept = {key: value for key, value in stored.items() if key not in understood}
    return kept | {
        key: _merged(stored.get(key), understood[key], value) if key in understood else value
        for key, value in changed.items()
    }
