"""Reads the replies of a server that may be newer than this client.

Unknown keys are skipped. Unknown resources, and the states of replicas, queues and the like, are
kept under the server's names. A job's status must be a `JobStatus`, so it becomes the nearest.
"""

import contextlib
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema

from oarlock import JobInfo, JobSpec, JobStatus, Resources, RoleSpec
from oarlock_server._wire import adapter


def read_reply(kind: Any, content: bytes) -> Any:
    """Raises `ValidationError` if no release would have sent it."""
    with contextlib.suppress(ValidationError):
        return adapter(kind).validate_json(content)
    return _tolerant(kind).validate_json(content)


def read_spec(keys: Mapping[str, Any]) -> JobSpec:
    def only(table: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key in fields}

    roles = {
        name: only(role, RoleSpec.model_fields)
        | {"resources": _any_resources(role.get("resources", {}))}
        for name, role in keys["roles"].items()
    }
    return JobSpec.model_validate(only(keys, JobSpec.model_fields) | {"roles": roles})


@cache
def _tolerant(kind: Any) -> SchemaValidator:
    return SchemaValidator(_loosened(adapter(kind).core_schema))


def _loosened(schema: Any) -> Any:
    if isinstance(schema, list):
        return [*map(_loosened, schema)]
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "literal":
        return core_schema.str_schema(ref=schema.get("ref"))
    if schema.get("function") == adapter(Resources).core_schema.get("function"):
        return core_schema.no_info_plain_validator_function(_any_resources)
    loose = {key: _loosened(value) for key, value in schema.items()}
    if schema.get("cls") is JobInfo:
        loose["schema"] = core_schema.no_info_before_validator_function(_job, loose["schema"])
    return loose


def _any_resources(table: object) -> Resources:
    if not isinstance(table, dict):
        raise ValueError("expected a table")
    # Any quantity is a valid number of cores.
    return Resources.from_milli({name: Resources(cpu=n).milli["cpu"] for name, n in table.items()})


def _job(keys: Any) -> Any:
    status = keys.get("status") if isinstance(keys, dict) else None
    if not isinstance(status, str) or status in [*JobStatus]:
        return keys
    note = f"its status is {status!r}, which needs a newer Oarlock"
    return keys | {
        "status": JobStatus.TERMINATED if keys.get("finished_at") else JobStatus.PENDING,
        "reason": f"{note}; {keys['reason']}" if keys.get("reason") else note,
    }
