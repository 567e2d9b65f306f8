"""The TOML configuration."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from oarlock._files.documents import Source
from oarlock._files.misplaced import check_config
from oarlock._model.errors import InputError, quote, suggest
from oarlock._model.options import Duration, Integer, Options, Size, Text, parse_options
from oarlock._model.queue import QueueSpec, check_name


class RuntimeConfig(Options):
    """A runtime. Its other keys are the options of its type."""

    model_config = ConfigDict(extra="allow")

    type: Text
    gang_scheduler: Text | None = Field(default=None, description="Default: the type's choice.")
    queue_plugin: Text | None = Field(default=None, description="Default: the gang scheduler's.")


class PluginsConfig(Options):
    disabled: tuple[Text, ...] = Field(default=(), description="Entry points or distributions.")


class SchedulingConfig(Options):
    backfill: Annotated[Integer, Field(ge=0)] = Field(
        default=3, description="How many jobs may overtake a blocked one before room is kept."
    )
    cooldown: Duration = Field(default=30.0, description="Running time before an autoscale.")
    policy_timeout: Duration = Field(default=5.0, description="For each call of a policy.")


class Config(Options):
    """The host's configuration. Every key is optional."""

    default_runtime: Text = "local"
    ttl: Duration | None = Field(default=None, description="How long to keep finished jobs.")
    log_max_size: Size = Field(default=100 << 20, description="Per replica and attempt.")
    scheduling: SchedulingConfig = Field(default_factory=SchedulingConfig)
    runtimes: dict[str, RuntimeConfig] = Field(default_factory=dict)
    queues: dict[str, QueueSpec] = Field(default_factory=dict)
    plugins: PluginsConfig = Field(default_factory=PluginsConfig)
    policies: dict[str, dict[str, Any]] = Field(default_factory=dict)
    options: dict[str, dict[str, Any]] = Field(default_factory=dict, description="By plugin.")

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
        raise
