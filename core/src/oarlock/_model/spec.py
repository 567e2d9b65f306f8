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
    """A role is a group of identical replicas, such as the workers of a job."""

    command: _Command | None = Field(
        default=None,
        description="What each replica runs. A string goes to `/bin/sh -c`, and a list is run as "
        "it is. A local runtime requires it.",
    )
    replicas: _Replicas = Field(
        default=1,
        description="How many replicas the role starts with. If only `min_replicas` is set, it "
        "starts with that many.",
    )
    min_replicas: _Replicas | None = Field(
        default=None, description="The smallest size of an elastic role. Default: `replicas`."
    )
    max_replicas: _Replicas | None = Field(
        default=None, description="The largest size of an elastic role. Default: `replicas`."
    )
    processes: Annotated[Integer, Field(ge=1, le=1024)] = Field(
        default=1,
        description="How many processes each replica runs, if the framework can start several.",
    )
    resources: Resources = Field(
        default_factory=Resources,
        description="What each replica requests: `cpu`, `memory`, `gpu`, and extended resources "
        "such as `example.com/fpga`.",
    )
    env: dict[_Variable, Text] = Field(
        default_factory=dict, description="Environment variables for this role, added to the job's."
    )
    image: Text | None = Field(
        default=None, description="The container image for this role. Default: the job's."
    )
    service: bool = Field(
        default=False,
        description="Whether the role only serves the others. It does not count towards success, "
        "and is stopped when the others end.",
    )
    ports: tuple[Name, ...] = Field(
        default=(), max_length=16, description="Names of the ports to allocate for each replica."
    )
    start_after: tuple[Name, ...] = Field(
        default=(), description="Roles whose ports must accept connections before this role starts."
    )
    options: dict[str, _Table] = Field(
        default_factory=dict,
        description="Plugins' options for this role, in a table for each plugin.",
    )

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
    """A job, as a job file describes it. Only `roles` is required."""

    name: _Title = Field(
        default="job",
        description="The job's name, which commands accept in place of its id. A job file that "
        "sets none is named after the file.",
    )
    framework: Text = Field(
        default="command",
        description="The framework that starts the replicas, such as `pytorch`. `oarlock plugins`"
        " lists them.",
    )
    runtime: Text | None = Field(
        default=None, description="The configured runtime to run on. Default: the queue's runtime."
    )
    queue: Text | None = Field(
        default=None, description="The queue to wait in. Default: the runtime's default queue."
    )
    priority: _Priority = Field(
        default=0,
        description="A job with a higher priority goes first. The names `very-low`, `low`, "
        "`normal`, `high` and `very-high` stand for -200 to 200.",
    )
    max_restarts: _Retries = Field(
        default=0,
        description="How often all replicas are restarted together after one fails or the job "
        "stalls.",
    )
    max_disruptions: _Retries = Field(
        default=3,
        description="How often the job is restarted after an eviction, a lost node or a reboot. "
        "These do not count against `max_restarts`.",
    )
    restart_backoff: Duration = Field(
        default=1.0,
        description="The pause before the first restart. It doubles each time, up to 5 minutes.",
    )
    fatal_exit_codes: _ExitCodes = Field(
        default=(),
        description="Exit codes after which the job is never restarted. An item can be a range, "
        'such as "64-78".',
    )
    timeout: _Limit | None = Field(
        default=None,
        description="The longest that the job may run, over all attempts. It then fails, and is "
        "not restarted.",
    )
    pending_timeout: _Limit | None = Field(
        default=None,
        description="The longest that the job may wait, in its queue or for its replicas to start.",
    )
    stall_timeout: _Limit | None = Field(
        default=None, description="The attempt fails if no replica prints anything for this long."
    )
    grace_period: Duration = Field(
        default=10.0, description="How long a replica has to exit after TERM, before it is killed."
    )
    warn_signal: Annotated[str, BeforeValidator(_signal_name)] | None = Field(
        default=None,
        description="A signal to send before a timeout, preemption or suspension, so that the job"
        " can save a checkpoint: USR1, USR2, URG, XCPU or ALRM.",
    )
    warn_before: _Limit | None = Field(
        default=None,
        description="How long before the timeout `warn_signal` is sent. Default: a minute, or "
        "half of the timeout if that is less.",
    )
    preload: _Modules = Field(
        default=(),
        max_length=100,
        description="Python modules to import once, in a process that the job's Python processes "
        "are then forked from.",
    )
    ttl: Duration | None = Field(
        default=None,
        description="How long the job is kept after it has finished. Default: the configuration's"
        " `ttl`.",
    )
    suspend: bool = Field(
        default=False,
        description="Whether the job is submitted suspended, to wait for `oarlock resume`.",
    )
    image: Text | None = Field(
        default=None,
        description="The container image, on Kubernetes and Slurm. Local runtimes ignore it.",
    )
    working_dir: Text | None = Field(
        default=None,
        description="The folder that the job runs in, relative to the job file. Default: the job "
        "file's folder.",
    )
    snapshot: bool | None = Field(
        default=None,
        description="Whether the job runs in a copy of its working directory, taken at "
        "submission. Default: true on a cluster or a server, and otherwise false.",
    )
    snapshot_files: dict[_Inner, Text] = Field(
        default_factory=dict,
        description="Further files to put in the snapshot. Each key is a name in the snapshot, "
        "and its value is the path of the file.",
    )
    outputs: Annotated[tuple[_Inner, ...], _Several, Field(max_length=100)] = Field(
        default=(), description="Paths in the working directory to keep in the job's output folder."
    )
    after: _Jobs = Field(
        default=(), description="Jobs or sweeps that must succeed before this job starts."
    )
    after_any: _Jobs = Field(
        default=(),
        description="Jobs or sweeps that must end, with any result, before this job starts.",
    )
    sweep: Annotated[dict[str, Any], BeforeValidator(_as_written)] | None = Field(
        default=None, description="Makes one job for each point of a grid or a list of parameters."
    )
    env: dict[_Variable, Text] = Field(
        default_factory=dict, description="Environment variables for every replica."
    )
    expand: bool = Field(
        default=False,
        description="Whether `$(NAME)` in commands and `env` is replaced by that variable.",
    )
    labels: dict[_Title, Text] = Field(
        default_factory=dict, description="Labels of your own. `--label` selects jobs by them."
    )
    annotations: dict[_Title, Text] = Field(
        default_factory=dict, description="Notes of your own, kept with the job."
    )
    options: dict[str, _Table] = Field(
        default_factory=dict,
        description="Plugins' options for this job, in a table for each plugin.",
    )
    roles: dict[Name, RoleSpec] = Field(description="The job's roles, by name.")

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
