"""The TOML configuration."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from oarlock._files.documents import Source
from oarlock._files.misplaced import check_config
from oarlock._model.errors import InputError, quote, suggest
from oarlock._model.options import Duration, Integer, Options, Size, Text, parse_options
from oarlock._model.queue import (
    DEFAULT_QUEUE,
    JOBS,
    QueueInfo,
    check_name,
    with_ceilings,
    with_share,
)
from oarlock._model.resources import Resources, format_amount
from oarlock._model.spec import PRIORITIES, parse_priority


class Ceilings(Resources):
    """A queue's `max` or `max_per_user`, which may also limit how many `jobs` run."""

    __slots__ = ()

    @classmethod
    def _validate(cls, value: object) -> "Ceilings":
        if not isinstance(value, Mapping):
            raise InputError("expected a table such as { gpu = 4, jobs = 2 }")
        milli = dict(Resources({k: amount for k, amount in value.items() if k != JOBS}).milli)
        if JOBS in value:
            if not re.fullmatch(r"[1-9][0-9]{0,8}", count := str(value[JOBS]).strip()):
                raise InputError(f"{quote(value[JOBS])} is not a whole number above 0", field=JOBS)
            milli[JOBS] = 1000 * int(count)
        return cls.from_milli(milli)

    @classmethod
    def __get_pydantic_json_schema__(cls, _schema: object, _handler: object) -> dict[str, Any]:
        schema = super().__get_pydantic_json_schema__(_schema, _handler)
        schema["properties"][JOBS] = {"type": "integer", "minimum": 1}
        return schema


_Priority = Annotated[
    int,
    BeforeValidator(parse_priority),
    WithJsonSchema({"anyOf": [{"type": "integer"}, {"enum": list(PRIORITIES)}]}),
]


class QueueSpec(Options):
    """A queue, in which jobs wait for their share of a runtime."""

    runtime: Text | None = Field(
        default=None,
        description="The runtime that the queue's jobs run on. Default: the default runtime.",
    )
    max: Ceilings = Field(
        default_factory=Ceilings,
        description="The most that the queue's jobs may hold together. `jobs` in it limits how "
        "many run at once.",
    )
    min: Resources = Field(
        default_factory=Resources,
        description="What the queue is guaranteed. Other queues may borrow it while it is idle.",
    )
    weight: Annotated[Integer, Field(ge=1, le=65535)] = Field(
        default=1, description="The queue's fair share, relative to other queues."
    )
    preemption: bool = Field(
        default=False, description="Whether the queue's jobs may evict other jobs."
    )
    max_per_user: Ceilings = Field(
        default_factory=Ceilings, description="Like `max`, but for the jobs of each user."
    )
    max_priority: _Priority | None = Field(
        default=None,
        description="The highest priority that a server's users may ask for in this queue.",
    )
    private: bool = Field(
        default=False,
        description="Whether a server hides the details of the queue's jobs from those who are "
        "not its members.",
    )

    @model_validator(mode="after")
    def _check_min(self) -> Self:
        for name, least in self.min.milli.items():
            most = self.max.milli.get(name, least)
            if least > most:
                amounts = f"{format_amount(name, least)} is above max ({format_amount(name, most)})"
                raise InputError(f"{amounts}; lower it or raise max", field=f"min.{name}")
        return self

    def applied_to(self, queue: QueueInfo) -> QueueInfo:
        queue = replace(queue, min=self.min, weight=self.weight, preemption=self.preemption)
        queue = replace(queue, max_priority=self.max_priority, private=self.private)
        return with_share(with_ceilings(queue, self.max), self.max_per_user)


class RuntimeConfig(Options):
    """A runtime is a place where jobs run. Its other keys are the options of its type."""

    model_config = ConfigDict(extra="allow")

    type: Text = Field(description="The kind of runtime, such as `local`, `kubernetes` or `slurm`.")
    gang_scheduler: Text | None = Field(
        default=None,
        description="The plugin that starts a job's replicas together. Default: the runtime's "
        "type chooses one.",
    )
    queue_plugin: Text | None = Field(
        default=None,
        description="The plugin that keeps the runtime's queues. Default: the gang scheduler "
        "chooses one.",
    )


class PluginsConfig(Options):
    """Turns installed plugins off."""

    disabled: tuple[Text, ...] = Field(
        default=(),
        description="Plugins that are not loaded, named by entry point or by distribution.",
    )


class SchedulingConfig(Options):
    """How waiting jobs are admitted, and elastic jobs resized."""

    backfill: Annotated[Integer, Field(ge=0)] = Field(
        default=3,
        description="How many jobs may overtake a blocked job before resources are reserved for "
        "it.",
    )
    cooldown: Duration = Field(
        default=30.0, description="How long an elastic job runs before it is resized automatically."
    )
    policy_timeout: Duration = Field(
        default=5.0, description="How long one call of a policy may take."
    )


class Config(Options):
    """The configuration of a home. Every key is optional."""

    default_runtime: Text = Field(
        default="local", description="The runtime for jobs and queues that name none."
    )
    ttl: Duration | None = Field(
        default=None,
        description="How long finished jobs are kept, unless they set their own. Default: for "
        "ever.",
    )
    log_max_size: Size = Field(
        default=100 << 20,
        description="The most log that is kept for each replica and attempt. The oldest output is"
        " dropped.",
    )
    scheduling: SchedulingConfig = Field(
        default_factory=SchedulingConfig, description="Settings for admission and resizing."
    )
    runtimes: dict[str, RuntimeConfig] = Field(
        default_factory=dict, description="The runtimes, by name. `local` always exists."
    )
    queues: dict[str, QueueSpec] = Field(default_factory=dict, description="The queues, by name.")
    plugins: PluginsConfig = Field(
        default_factory=PluginsConfig, description="Which plugins are turned off."
    )
    policies: dict[str, dict[str, Any]] = Field(
        default_factory=dict,
        description="The policies to apply, in order. Each one's table holds its options.",
    )
    options: dict[str, dict[str, Any]] = Field(
        default_factory=dict,
        description="The options of other plugins, in a table for each plugin.",
    )

    @model_validator(mode="before")
    @classmethod
    def _add_local(cls, data: Any) -> Any:
        runtimes = data.get("runtimes", {}) if isinstance(data, dict) else None
        if not isinstance(runtimes, dict) or not isinstance(runtimes.get("local", {}), dict):
            return data
        local = {"type": "local", **runtimes.get("local", {})}
        return {**data, "runtimes": {**runtimes, "local": local}}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        self.check_runtime(self.default_runtime, "default_runtime")
        for name in self.runtimes:
            check_name(name, "runtimes")
        for name, queue in self.queues.items():
            check_name(name, "queues")
            self.check_runtime(queue.runtime or self.default_runtime, f"queues.{name}.runtime")
        return self

    def all_queues(self) -> list[QueueInfo]:
        """Each runtime's default queue, and those in the file."""
        found = {
            (runtime, DEFAULT_QUEUE): QueueInfo(
                name=DEFAULT_QUEUE, runtime=runtime, source="default"
            )
            for runtime in self.runtimes
        }
        for name, spec in self.queues.items():
            queue = QueueInfo(
                name=name, runtime=spec.runtime or self.default_runtime, source="config"
            )
            found[queue.runtime, name] = spec.applied_to(queue)
        return [*found.values()]

    def check_runtime(self, name: str, field: str) -> None:
        if name not in self.runtimes:
            hint = suggest(name, self.runtimes, "configured")
            raise InputError(f"no runtime is named {quote(name)}; {hint}", field=field)


def parse_config(source: Source) -> Config:
    try:
        keys: dict[str, Any] = next(iter(source.documents("TOML")), {})
        check_config(keys, ("default_runtime", "ttl", "log_max_size"))
        return parse_options(Config, keys)
    except InputError as error:
        error.source = source.name
        # An address may be a secret, and one that stands under the wrong key would be quoted.
        error.message, error.field = (
            re.sub(r"://(?!\.\.\.).*", "://...", text) for text in (error.message, error.field)
        )
        error.args = (error.message,)
        raise
