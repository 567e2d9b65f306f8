"""Finds keys that stand in the wrong table.

In TOML a key belongs to the table above it, so one that is added at the end of a file goes astray.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from oarlock._model.errors import InputError
from oarlock._model.spec import JobSpec, RoleSpec
from oarlock._model.text import field_path

_RESOURCES = {"cpu": "cpu", "cpus": "cpu", "memory": "memory", "gpu": "gpu", "gpus": "gpu"}
# A variable or a label may well be called one of these.
_COMMON_WORDS = ("name", "queue", "priority", "framework", "runtime", "image", "snapshot")
_FREE_TABLES = ("env", "labels", "annotations")


def check_config(keys: Mapping[str, Any], top_keys: Collection[str]) -> None:
    """Tables that plugins define are left to them, as they may have keys of these names."""
    tables = _tables(keys)
    own: dict[tuple[str, ...], Mapping[str, Any]]
    own = {(name,): tables.get(name, {}) for name in ("scheduling", "plugins")}
    own |= {("queues", name): table for name, table in _tables(keys.get("queues")).items()}
    own["runtimes", "local"] = _tables(keys.get("runtimes")).get("local", {})
    for path, table in own.items():
        for key in table.keys() & top_keys if table.get("type", "local") == "local" else ():
            raise InputError(_above_first_table("configuration"), field=field_path([*path, key]))


def _above_first_table(whole: str) -> str:
    return f"is a key of the whole {whole}; in TOML, move it above the first table"


def check_job(keys: Mapping[str, Any], warn: Callable[[str], None]) -> None:
    """Before the job is parsed, whose own errors would suggest the nearest spelling instead."""
    job_keys, role_keys = JobSpec.model_fields.keys(), RoleSpec.model_fields.keys()
    top = _above_first_table("job")
    for key in keys.keys() - job_keys:
        if key in role_keys:
            message = "is a key of a role; move it under one, such as [roles.worker]"
            raise InputError(message, field=key)
        if key in _RESOURCES:
            raise InputError(f"belongs in a role, as {_as_resource(key)}", field=key)
    roles = _tables(keys.get("roles"))
    for name, role in roles.items():
        for key in role.keys() - role_keys:
            where = field_path(["roles", name, key])
            if key in job_keys:
                raise InputError(top, field=where)
            if key in _RESOURCES:
                raise InputError(f"belongs in the role's {_as_resource(key)}", field=where)
        for key in _tables(role).get("resources", {}).keys() & (job_keys | role_keys):
            own = "is a key of the role; in TOML, move it above [roles.NAME.resources]"
            where = field_path(["roles", name, "resources", key])
            raise InputError(own if key in role_keys else top, field=where)
    for path, table in [((), keys), *((("roles", name), role) for name, role in roles.items())]:
        for name, key in _strays(table, (job_keys | role_keys) - {*_COMMON_WORDS}):
            warn(
                f"{field_path([*path, name, key])}: is only an entry of {name} here; to set the "
                f"key {key}, move it above that table"
            )


def _strays(table: Mapping[str, Any], known: Collection[str]) -> Iterator[tuple[str, str]]:
    for name, inner in _tables(table).items():
        # A plain word in a label is more likely meant than in a variable's name.
        if name in _FREE_TABLES:
            yield from ((name, k) for k in inner if k in known and (name == "env" or "_" in k))


def _tables(value: object) -> dict[str, Mapping[str, Any]]:
    items = value.items() if isinstance(value, Mapping) else ()
    return {key: item for key, item in items if isinstance(item, Mapping)}


def _as_resource(key: str) -> str:
    return f"resources = {{ {_RESOURCES[key]} = ... }}"
