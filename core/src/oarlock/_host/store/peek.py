"""Reads a job's record without pydantic, whose import takes longer than a whole `oarlock list`.

The result is for showing only: its `spec` has just the keys below. Anything unexpected, such as a
newer release's key, is left to `record_format`, so a key that is missing here only costs time.
"""

import json
from types import SimpleNamespace
from typing import Any

from oarlock._host.store.record import After, Binding, Ending, JobRecord, Wait
from oarlock._model.duration import parse_duration
from oarlock._model.job import FrameworkVersion, JobStatus, ReplicaState
from oarlock._model.resources import Resources
from oarlock._model.sweep import Point

_SHOWN = {"name": "job", "framework": "command", "priority": 0} | dict.fromkeys(
    ("runtime", "queue", "working_dir", "snapshot")
)
_LIMITS = {"timeout", "pending_timeout", "stall_timeout", "warn_before"}
_DURATIONS = {*_LIMITS, "restart_backoff", "grace_period", "ttl"}
# Each key's type in JSON.
SPEC_KEYS: dict[str, Any] = {
    **dict.fromkeys(("name", "framework", "runtime", "queue", "working_dir", "image"), str),
    **dict.fromkeys(("priority", "max_restarts", "max_disruptions"), int),
    **dict.fromkeys(("snapshot", "suspend", "expand"), bool),
    **dict.fromkeys(("labels", "annotations", "roles", "options", "env"), dict),
    **dict.fromkeys(_DURATIONS, str),
    **dict.fromkeys(("sweep", "snapshot_files"), dict),
    **dict.fromkeys(("fatal_exit_codes", "outputs", "after", "after_any", "preload"), list),
    "warn_signal": str,
}
ROLE_KEYS: dict[str, Any] = {
    **dict.fromkeys(("replicas", "min_replicas", "max_replicas", "processes"), int),
    **dict.fromkeys(("resources", "env", "options"), dict),
    "command": str | list,
    "image": str,
    "service": bool,
    "ports": list,
    "start_after": list,
}
_VALUES = {
    "wish": (None, "stop", "kill", "abandon", "suspend"),
    "deleting": (None, "all", "keep-output"),
}
_REPLICA_STATUSES = ("pending", "running", "succeeded", "failed", "terminated")


def peek_job(text: str) -> JobRecord | None:
    """None if it holds anything unexpected."""
    try:
        return _job(json.loads(text))
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


def _job(keys: dict[str, Any]) -> JobRecord:
    wait, ending, binding = keys.get("wait", {}), keys.get("ending"), keys["binding"]
    replicas = tuple(ReplicaState(**replica) for replica in keys.get("replicas", ()))
    _expect(all(keys.get(key) in values for key, values in _VALUES.items()))
    _expect(all(replica.status in _REPLICA_STATUSES for replica in replicas))
    keys["request"] = keys.pop("wish", None)
    keys |= {
        "spec": _spec(keys["spec"]),
        "binding": Binding(**binding | {"kind": FrameworkVersion(*binding["kind"])}),
        "status": JobStatus(keys.get("status", JobStatus.QUEUED)),
        "warnings": tuple(keys.get("warnings", ())),
        "wait": Wait(**wait | {"lacked": frozenset(map(tuple, wait.get("lacked", ())))}),
        "ending": ending and Ending(**ending | {"then": JobStatus(ending["then"])}),
        "replicas": replicas,
        "point": keys.get("point") and Point(**keys["point"]),
        "after": tuple(After(**dependency) for dependency in keys.get("after", ())),
    }
    return JobRecord(**keys)


def _spec(keys: dict[str, Any]) -> SimpleNamespace:
    _expect(all(isinstance(value, SPEC_KEYS[key] | None) for key, value in keys.items()))
    durations = {key: parse_duration(keys[key]) for key in _DURATIONS if keys.get(key) is not None}
    _expect(all(durations.get(key, 1) for key in _LIMITS))
    roles = {name: _role(role) for name, role in keys["roles"].items()}
    return SimpleNamespace(
        **{key: keys.get(key, default) for key, default in _SHOWN.items()},
        ttl=durations.get("ttl"),
        labels=keys.get("labels", {}),
        annotations=keys.get("annotations", {}),
        roles=roles,
        elastic_role=next((name for name, role in roles.items() if role.elastic), None),
    )


def _role(keys: dict[str, Any]) -> SimpleNamespace:
    command, replicas = keys.get("command"), keys.get("replicas", keys.get("min_replicas") or 1)
    _expect(all(isinstance(value, ROLE_KEYS[key] | None) for key, value in keys.items()))
    low, high = keys.get("min_replicas") or replicas, keys.get("max_replicas") or replicas
    return SimpleNamespace(
        command=tuple(command) if isinstance(command, list) else command,
        replicas=replicas,
        bounds=(low, high),
        elastic=low < high,
        resources=Resources(keys.get("resources")),
    )


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError
