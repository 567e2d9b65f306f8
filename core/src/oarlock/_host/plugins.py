"""The runtimes, frameworks and other plugins of one configuration."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from oarlock._contracts.gang import Gang, GangScheduler, NoGang
from oarlock._contracts.guarded_policy import GuardedPolicy
from oarlock._contracts.inspector import Inspector
from oarlock._contracts.job import JobInterface
from oarlock._contracts.observer import Observer
from oarlock._contracts.plugin import Plugin
from oarlock._contracts.policy import Policy
from oarlock._contracts.queue import QueueInterface
from oarlock._contracts.replicated import ReplicatedJob
from oarlock._contracts.runtime import RuntimeClient, RuntimeContext
from oarlock._host.config import Config, RuntimeConfig
from oarlock._host.home import Home
from oarlock._host.store.queues import StoredQueues
from oarlock._host.store.record import Binding, JobRecord
from oarlock._host.store.store import Store
from oarlock._model.attempt import Job
from oarlock._model.errors import InputError, UnavailableError, suggest
from oarlock._model.options import Options, parse_options
from oarlock._model.pod import Pod
from oarlock._plugins.registry import Registry

_Key = TypeVar("_Key")
_Instance = TypeVar("_Instance")


class _Orphan(ReplicatedJob):
    """Stands in for an uninstalled framework, so that its jobs can still finish or be stopped."""

    framework = "uninstalled"

    def submit(self, job: Job) -> None:
        raise _uninstalled(job.spec.framework)


class _OrphanGang(NoGang):
    """The same for a gang scheduler. It starts no gang that was promised to be whole."""

    def __init__(self, runtime: RuntimeClient, missing: str) -> None:
        super().__init__(runtime)
        self._missing = missing

    def create_gang(self, job: Job, pods: Sequence[Pod]) -> Gang:
        raise _uninstalled(self._missing)


def _uninstalled(name: str) -> UnavailableError:
    return UnavailableError(
        f"the {name} plugin is not installed, or did not load; restore it, or stop the job"
    )


class Plugins:
    """Each instance is made on first use, with its options from the configuration, and kept."""

    def __init__(
        self,
        config: Config,
        config_path: Path,
        registry: Registry,
        home: Home,
        store: Store,
        queues: StoredQueues,
        clock: Callable[[], float],
    ) -> None:
        self.config, self.config_path, self.registry = config, config_path, registry
        self.home, self.store, self.queues, self.clock = home, store, queues, clock
        self._making: dict[object, threading.RLock] = {}
        self._orphan_gangs: dict[tuple[str, RuntimeClient], GangScheduler] = {}
        self._runtimes: dict[str, RuntimeClient] = {}
        self._gangs: dict[tuple[RuntimeClient, str], GangScheduler] = {}
        self._handlers: dict[tuple[GangScheduler, type[JobInterface]], JobInterface] = {}

    def close(self) -> None:
        for gang in [*self._gangs.values()]:
            gang.close()
        for runtime in [*self._runtimes.values()]:
            runtime.close()

    def check_config(self) -> None:
        """Validate what only the installed plugins can.

        A runtime whose type is absent is refused when it is used, so that others still work.
        """
        with self._in_config():
            for name, entry in self.config.runtimes.items():
                if entry.type in self.registry.runtimes:
                    self._runtime_options(name, entry.type, entry.model_extra or {})
            for name in self.config.options:
                named = [cls for cls in self.registry.classes() if cls.name == name]
                takers = [cls for cls in named if cls.options_model is not Options]
                for cls in takers or named:
                    self.options_of(cls)
                if observer := self.registry.observers.get(name):
                    if observer.check_options is not Observer.check_options:
                        observer(self.options_of(observer)).check_options()
                elif not named:
                    self._excuse(
                        "plugin", name, [c.name for c in self.registry.classes()], "options"
                    )
            for name, table in self.config.policies.items():
                if name in self.registry.policies:
                    model = self.registry.policies[name].options_model
                    parse_options(model, table, f"policies.{name}")
                else:
                    self.require_known_policy(name)

    def require_known_policy(self, name: str) -> None:
        """An absent policy may guard something, so it is excused only if it is not misspelt.

        That is certain if it has loaded here before, or has the name of a plugin that did not.
        """
        unloaded = [plugin.name for plugin in self.registry.plugins if plugin.error]
        if name not in (*unloaded, *(self.store.facts.policies.get() or ())):
            with self._in_config():
                installed = [*self.registry.policies]
                raise self.registry.missing("policy", name, installed, f"policies.{name}")

    def _excuse(self, noun: str, name: str, installed: list[str], field: str) -> None:
        # A plugin that failed to load may be the one that is meant, and it disables only itself.
        if not any(plugin.error for plugin in self.registry.plugins):
            raise self.registry.missing(noun, name, installed, f"{field}.{name}")

    # Plugin instances

    def runtime(self, name: str) -> RuntimeClient:
        """The runtime as it is configured now."""
        self.config.check_runtime(name, "runtime")
        entry = self.config.runtimes[name]
        return self._runtime(name, entry.type, entry.model_extra or {})

    def bound_runtime(self, name: str, binding: Binding) -> RuntimeClient:
        """The runtime that a job was submitted to, whatever has been edited since."""
        entry = self.config.runtimes.get(name)
        current = entry.model_extra if entry and entry.type == binding.runtime_type else None
        options = binding.options if current is None else current
        return self._runtime(name, binding.runtime_type, options | binding.pinned)

    def gang(self, runtime: RuntimeClient, name: str) -> GangScheduler:
        def make() -> GangScheduler:
            installed = self.registry.gang_schedulers
            if name not in installed:
                field = f"runtimes.{runtime.context.name}.gang_scheduler"
                raise self.registry.missing("gang scheduler", name, [*installed], field)
            return installed[name](runtime, self.options_of(installed[name]))

        return self._once(self._gangs, (runtime, name), make)

    def gang_choices(self, runtime: RuntimeClient) -> list[str]:
        """The configured gang scheduler, or else the installed defaults, best first."""
        if chosen := self.config.runtimes[runtime.context.name].gang_scheduler:
            return [chosen]
        installed = self.registry.gang_schedulers
        return [name for name in runtime.gang_schedulers if name in installed] or ["none"]

    def handler(self, job: JobRecord) -> JobInterface:
        binding = job.binding
        runtime = self.bound_runtime(job.runtime, binding)
        if (name := binding.gang_scheduler) in self.registry.gang_schedulers:
            gang = self.gang(runtime, name)
        else:
            gang = self._orphan_gangs.setdefault((name, runtime), _OrphanGang(runtime, name))
        cls = self.registry.jobs.get(binding.runtime_type, binding.kind)
        if cls is None and not binding.replicated:
            raise UnavailableError(f"the plugin for {binding.kind.framework} is not installed")
        kind = cls or _Orphan
        return self._once(
            self._handlers, (gang, kind), lambda: kind(runtime, gang, self.options_of(kind))
        )

    @cached_property
    def inspector(self) -> Inspector | None:
        with self._in_config():
            kinds = self.registry.inspectors.values()
            made = next((kind(self.options_of(kind)) for kind in kinds), None)
        kept: Inspector | None = vars(self).setdefault("inspector", made)  # two threads may be here
        return kept

    def queue_plugin(self, runtime: RuntimeClient, name: str) -> QueueInterface:
        installed = {cls.name: cls for cls in self.registry.queues.list(runtime.name).values()}
        with self._in_config():
            if name not in installed:
                field = f"runtimes.{runtime.context.name}.queue_plugin"
                raise self.registry.missing("queue plugin", name, [*installed], field)
            return installed[name](runtime, self.options_of(installed[name]))

    def queue_mirror(
        self, runtime_name: str, binding: Binding | None = None
    ) -> QueueInterface | None:
        """The plugin that keeps a copy of this runtime's queues, if it has one."""
        entry = self.config.runtimes.get(runtime_name)
        if entry is None or not (entry.queue_plugin or entry.gang_scheduler):
            return None
        gang = self.registry.gang_schedulers.get(entry.gang_scheduler or "")
        name = entry.queue_plugin or (gang.queue_plugin if gang else None)
        if name is None or name == "stored":
            return None
        runtime = (
            self.bound_runtime(runtime_name, binding) if binding else self.runtime(runtime_name)
        )
        return self.queue_plugin(runtime, name)

    def policies(self) -> Iterator[tuple[str, Callable[[], Policy]]]:
        """A factory for each policy that is on, in file order."""
        for name, table in self.config.policies.items():
            if cls := self.registry.policies.get(name):

                def make(cls: type[Policy] = cls, table: object = table) -> Policy:
                    return cls(parse_options(cls.options_model, table, f"policies.{cls.name}"))

                yield name, make

    def guarded_policies(self) -> list[GuardedPolicy]:
        timeout = self.config.scheduling.policy_timeout
        return [GuardedPolicy(name, make, timeout) for name, make in self.policies()]

    def _runtime(self, name: str, kind: str, table: dict[str, Any]) -> RuntimeClient:
        def make() -> RuntimeClient:
            options = self._runtime_options(name, kind, table)
            context = RuntimeContext(
                name=name,
                home_id=self.store.facts.home_id,
                folder=self.home.runtime_folder(name),
                plugin_folder=self.home.plugins,
                config_dir=self.config_path.parent,
                queues=self.queues,
                log_max_size=self.config.log_max_size,
                driver_command=self.home.controller_command(),
                clock=self.clock,
                policies=self.guarded_policies,
            )
            return self.registry.runtimes[kind](context, options)

        key = json.dumps([name, kind, table], sort_keys=True, default=str)
        return self._once(self._runtimes, key, make)

    def _once(
        self, made: dict[_Key, _Instance], key: _Key, make: Callable[[], _Instance]
    ) -> _Instance:
        """Each key has its own lock, so a constructor that hangs stalls only those who need it."""
        with self._making.setdefault(key, threading.RLock()), self._in_config():
            if key not in made:
                made[key] = make()
            return made[key]

    def _runtime_options(self, name: str, kind: str, table: dict[str, Any]) -> BaseModel:
        installed, where = self.registry.runtimes, f"runtimes.{name}"
        if kind not in installed:
            raise self.registry.missing("runtime type", kind, [*installed], f"{where}.type")
        model = installed[kind].options_model
        known = {
            *RuntimeConfig.model_fields,
            *(f.alias or k for k, f in model.model_fields.items()),
        }
        if model.model_config.get("extra") == "forbid":
            for key in table.keys() - known:
                raise InputError(
                    f"unknown key; {suggest(key, known, 'keys')}", field=f"{where}.{key}"
                )
        return parse_options(model, table, where)

    def options_of(self, cls: type[Plugin]) -> BaseModel:
        # Classes of different kinds may share a name, and then only one needs the table.
        shared = cls.options_model is Options and any(
            other.name == cls.name and other.options_model is not Options
            for other in self.registry.classes()
        )
        table = {} if shared else self.config.options.get(cls.name, {})
        return parse_options(cls.options_model, table, f"options.{cls.name}")

    @contextlib.contextmanager
    def _in_config(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            error.source = str(self.config_path)
            raise
