"""A job file's `[options.ray]` and `[roles.ROLE.options.ray]`."""

import re
import shlex
from typing import Self

from pydantic import Field, JsonValue, TypeAdapter, ValidationError, field_validator

from oarlock import Duration, InputError, JobSpec, Options, RoleSpec, Text


class RayOptions(Options):
    """For jobs of the framework `ray`."""

    runtime_env: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Ray's runtime environment, for the command and its tasks.",
    )
    join_timeout: Duration = Field(
        default=1800.0, gt=0, description="How long the nodes may take to find each other."
    )
    python: Text | None = Field(
        default=None,
        min_length=1,
        description="The Python that starts Ray on every node. Default: the command's.",
    )

    @classmethod
    def of(cls, spec: JobSpec) -> Self:
        return cls.model_validate(spec.options.get("ray", {}))

    @field_validator("runtime_env", mode="before")
    @classmethod
    def _check_runtime_env(cls, table: object) -> object:
        if not isinstance(table, dict):
            return table
        for key in table.keys() & {"container", "image_uri"}:
            raise InputError("cannot apply to the command; set the job's image instead", field=key)
        if table.get("env_vars") is None:
            return table
        try:  # Ray takes only text, and people write SEED = 1
            variables = TypeAdapter(dict[str, Text]).validate_python(table["env_vars"])
        except ValidationError:
            raise InputError("expected a table of names and texts", field="env_vars") from None
        return {**table, "env_vars": variables}


class RayRoleOptions(Options):
    """For one role of a job of the framework `ray`."""

    start_params: dict[str, Text] = Field(
        default_factory=dict,
        description="Flags of `ray start` without their dashes, as in a RayJob's `rayStartParams`.",
    )

    @classmethod
    def of(cls, role: RoleSpec) -> Self:
        return cls.model_validate(role.options.get("ray", {}))

    @field_validator("start_params")
    @classmethod
    def _as_ray_takes_them(cls, table: dict[str, str]) -> dict[str, str]:
        params: dict[str, str] = {}
        for key, value in table.items():
            name = key.lstrip("-").replace("_", "-")
            if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
                raise InputError("is not a flag of `ray start`, such as num-cpus", field=key)
            if name in params:
                raise InputError("is given twice; keep one", field=key)
            params[name] = _unquoted(value)
        return params


def _unquoted(value: str) -> str:
    """KubeRay hands values to a shell, so a RayJob has further quotes around its JSON."""
    if not value.startswith(("'", '"')):
        return value
    words = shlex.split(value)
    return words[0] if len(words) == 1 else value
