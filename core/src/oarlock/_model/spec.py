"""What a job file says."""

import posixpath
import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    WithJsonSchema,
    model_validator,
)

from oarlock._model.errors import InputError, quote, suggest
from oarlock._model.options import Duration, Integer, Options, Text
from oarlock._model.resources import Resources
from oarlock._model.text import WrittenFloat, as_text

# A role's peer list must fit one environment variable, which Linux caps at 128 KiB.
MAX_REPLICAS = 2048
# The annotation by which `run -i` asks for a "pipe" or a "terminal".
STDIN = "oarlock/stdin"
_WARN_SIGNALS = ("USR1", "USR2", "URG", "XCPU", "ALRM")
PRIORITIES = {"very-low": -200, "low": -100, "normal": 0, "high": 100, "very-high": 200}


def parse_priority(value: object) -> int:
    text = as_text(value).strip()
    if re.fullmatch(r"[+-]?[0-9]{1,10}", text):
        return int(text)
    name = text.lower().replace("_", "-")
    if name not in PRIORITIES:
        hint = suggest(name, PRIORITIES, "names")
        raise InputError(f"{quote(value)} is not a whole number of up to 10 digits; {hint}")
    return PRIORITIES[name]


def _command(value: object) -> str | tuple[str, ...]:
    if isinstance(value, list | tuple):
        words = tuple(as_text(word) for word in value)
        if words and words[0]:
            return words
    elif isinstance(value, str | bool) and as_text(value).strip():
        return as_text(value)
    raise InputError(f'expected a string or list such as "python train.py", found {quote(value)}')


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(name: str) -> str:
        if not re.fullmatch(pattern, name):
            raise InputError(f"{quote(name)} is not a valid name; use {rule}")
        return name

    return AfterValidator(check)


def _title(name: str) -> str:
    if not name.strip() or len(name) > 253 or re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        raise InputError(f"{quote(name)} is not a name; use 1 to 253 printable characters")
    return name


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise InputError("must be longer than 0; leave it out for no limit")
    return seconds


def _signal_name(value: object) -> str:
    name = as_text(value).strip().upper().removeprefix("SIG")
    if name in ("TERM", "INT", "HUP", "QUIT", "KILL"):
        raise InputError(f"{name} is an order to stop for shells and launchers; use USR1 or USR2")
    if name not in _WARN_SIGNALS:
        hint = suggest(name, _WARN_SIGNALS, "names")
        raise InputError(f"{quote(value)} is not a signal to warn with; {hint}")
    return name


def _module_names(value: object) -> object:
    words = [value] if isinstance(value, str) else value
    if not (isinstance(words, list | tuple) and all(isinstance(word, str) for word in words)):
        return value
    names = [name for word in words for name in word.replace(",", " ").split()]
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise InputError(f"{quote(name)} is not a module's name, as in `import torch`")
    return [*dict.fromkeys(names)]


def _exit_codes(value: object) -> object:
    """With each range, such as "1-127", written out."""
    if not isinstance(value, list | tuple):
        return value
    codes: list[object] = []
    for item in value:
        ends = re.fullmatch(r"([0-9]{1,3})-([0-9]{1,3})", item) if isinstance(item, str) else None
        codes += (ends and range(int(ends[1]), int(ends[2]) + 1)) or [item]
    return codes


def _one_or_more(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _inner_path(path: str) -> str:
    normal = posixpath.normpath(path.strip() or ".")
    if normal.startswith(("/", "~")) or normal.partition("/")[0] in (".", ".."):
        raise InputError(f"{quote(path)} is not inside the working directory; name one such as out")
    if re.search(r"[*?\\\x00-\x1f]|^\$", normal):
        raise InputError(f"{quote(path)} is not a plain path; name a file or a folder, with /")
    return normal


def _as_written(value: Any) -> Any:
    """Or `1e-4` would become `0.0001` on its way to a server."""
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_written(item) for item in value]
    return value.text if isinstance(value, WrittenFloat) else value


_LOWER = "lower-case letters, digits, - and _, starting with a letter"
Name = Annotated[str, _matching(r"[a-z][a-z0-9_-]{0,30}", f"up to 31 {_LOWER}")]
_Variable = Annotated[str, _matching(r"[^=\s\x00-\x1f\ud800-\udfff]+", "no spaces and no =")]
_Title = Annotated[Text, AfterValidator(_title)]
_Limit = Annotated[Duration, AfterValidator(_positive)]
_Replicas = Annotated[Integer, Field(ge=1, le=MAX_REPLICAS)]
_Retries = Annotated[Integer, Field(ge=0, le=1_000_000)]
_Priority = Annotated[
    int,
    BeforeValidator(parse_priority),
    WithJsonSchema({"anyOf": [{"type": "integer"}, {"enum": list(PRIORITIES)}]}),
]
_ExitCodes = Annotated[
    tuple[Annotated[Integer, Field(ge=1, le=255)], ...],
    BeforeValidator(_exit_codes, json_schema_input_type=list[int | str]),
]
_Table = Annotated[dict[str, Any], BeforeValidator(lambda table: {} if table is None else table)]
_Several = BeforeValidator(_one_or_more, json_schema_input_type=str | list[str])
_Jobs = Annotated[tuple[_Title, ...], _Several, Field(max_length=1000)]
_Inner = Annotated[Text, AfterValidator(_inner_path)]
_Modules = Annotated[
    tuple[str, ...], BeforeValidator(_module_names, json_schema_input_type=str | list[str])
]
_Command = Annotated[
    str | tuple[str, ...],
    BeforeValidator(_command, json_schema_input_type=str | list[Text]),
]


class RoleSpec(Options):
    """A group of identical replicas."""

    command: _Command | None = Field(
        default=None, description="A string goes to the shell; a list is run as it is."
    )
    replicas: _Replicas = Field(default=1, description="The starting size.")
    min_replicas: _Replicas | None = Field(default=None, description="Elastic: the smallest size.")
    max_replicas: _Replicas | None = Field(default=None, description="Elastic: the largest size.")
    processes: Annotated[Integer, Field(ge=1, le=1024)] = Field(
        default=1, description="Processes per replica, where the framework can start several."
    )
    resources: Resources = Field(default_factory=Resources, description="Per replica.")
    env: dict[_Variable, Text] = Field(default_factory=dict)
    image: Text | None = None
    service: bool = Field(default=False, description="Serves the others, and is stopped with them.")
    ports: tuple[Name, ...] = Field(default=(), max_length=16, description="Ports to allocate.")
    start_after: tuple[Name, ...] = Field(default=(), description="Roles whose ports open first.")
    options: dict[str, _Table] = Field(default_factory=dict, description="By plugin.")

    @property
    def bounds(self) -> tuple[int, int]:
        """The smallest and the largest size."""
        return self.min_replicas or self.replicas, self.max_replicas or self.replicas

    @property
    def elastic(self) -> bool:
        low, high = self.bounds
        return low < high

    @model_validator(mode="before")
    @classmethod
    def _start_at_the_minimum(cls, data: object) -> object:
        if isinstance(data, dict) and "replicas" not in data and data.get("min_replicas"):
            return {**data, "replicas": data["min_replicas"]}
        return data

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        low, high = self.bounds
        if low > self.replicas:
            message = f"{low} is above replicas ({self.replicas}); lower it or raise replicas"
            raise InputError(message, field="min_replicas")
        if high < self.replicas:
            message = f"{high} is below replicas ({self.replicas}); raise it or lower replicas"
            raise InputError(message, field="max_replicas")
        return self


class JobSpec(Options):
    """A job file. Only `roles` is required."""

    name: _Title = "job"
    framework: Text = "command"
    runtime: Text | None = Field(default=None, description="Default: the queue's runtime.")
    queue: Text | None = Field(default=None, description="Default: the runtime's default queue.")
    priority: _Priority = Field(default=0, description="Higher goes first.")
    max_restarts: _Retries = Field(default=0, description="Whole-gang restarts after a failure.")
    max_disruptions: _Retries = Field(default=3, description="Restarts after eviction or loss.")
    restart_backoff: Duration = Field(default=1.0, description="The first pause; it doubles.")
    fatal_exit_codes: _ExitCodes = Field(default=(), description="These are never retried.")
    timeout: _Limit | None = Field(default=None, description="Running time, over all attempts.")
    pending_timeout: _Limit | None = Field(default=None, description="Time spent waiting to run.")
    stall_timeout: _Limit | None = Field(default=None, description="Time without any output.")
    grace_period: Duration = Field(default=10.0, description="From TERM to KILL.")
    warn_signal: Annotated[str, BeforeValidator(_signal_name)] | None = Field(
        default=None, description="Sent before a timeout, preemption or suspension, such as USR1."
    )
    warn_before: _Limit | None = Field(
        default=None, description="How long before the timeout it is sent. Default: 1m."
    )
    preload: _Modules = Field(
        default=(), max_length=100, description="Modules to import once, and fork Pythons from."
    )
    ttl: Duration | None = Field(default=None, description="How long to keep it once finished.")
    suspend: bool = Field(default=False, description="Submit it suspended.")
    image: Text | None = None
    working_dir: Text | None = Field(default=None, description="Default: the job file's folder.")
    snapshot: bool | None = Field(default=None, description="Freeze the working directory.")
    snapshot_files: dict[_Inner, Text] = Field(
        default_factory=dict, description="Further files for the snapshot, by their name in it."
    )
    outputs: Annotated[tuple[_Inner, ...], _Several, Field(max_length=100)] = Field(
        default=(), description="Paths in the working directory to keep in the output folder."
    )
    after: _Jobs = Field(default=(), description="Jobs or sweeps that must succeed first.")
    after_any: _Jobs = Field(default=(), description="Jobs or sweeps that must end first.")
    sweep: Annotated[dict[str, Any], BeforeValidator(_as_written)] | None = Field(
        default=None, description="Makes many jobs of this one. A plugin reads it."
    )
    env: dict[_Variable, Text] = Field(default_factory=dict)
    expand: bool = Field(default=False, description="Replace $(NAME) in commands and env.")
    labels: dict[_Title, Text] = Field(default_factory=dict)
    annotations: dict[_Title, Text] = Field(default_factory=dict)
    options: dict[str, _Table] = Field(default_factory=dict, description="By plugin.")
    roles: dict[Name, RoleSpec]

    @property
    def elastic_role(self) -> str | None:
        return next((name for name, role in self.roles.items() if role.elastic), None)

    @property
    def warn_seconds(self) -> float:
        """`warn_before`, or its default: a minute, but at most half of the timeout."""
        return self.warn_before or min(60.0, (self.timeout or 120.0) / 2)

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if not self.roles:
            raise InputError("is empty; add a role such as [roles.worker]", field="roles")
        total = sum(role.bounds[1] for role in self.roles.values())
        if total > MAX_REPLICAS:
            raise InputError(f"{total} replicas in all; the limit is {MAX_REPLICAS}", field="roles")
        elastic = [name for name, role in self.roles.items() if role.elastic]
        if len(elastic) > 1:
            message = f"only one role can be elastic, and {elastic[0]} already is"
            raise InputError(message, field=f"roles.{elastic[1]}.max_replicas")
        return self
