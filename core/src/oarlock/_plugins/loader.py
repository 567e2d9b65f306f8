"""Loads entry points one by one, so that a broken plugin disables only itself."""

import contextlib
import importlib.metadata
import inspect
import logging
import re
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import pluggy
from pydantic import BaseModel, ConfigDict

from oarlock._contracts.gang import GangScheduler
from oarlock._contracts.inspector import Inspector
from oarlock._contracts.job import JobInterface
from oarlock._contracts.observer import JobEvent, Observer
from oarlock._contracts.policy import Policy
from oarlock._contracts.queue import QueueInterface
from oarlock._contracts.reader import JobReader
from oarlock._contracts.remote import Remote
from oarlock._contracts.runtime import RuntimeClient
from oarlock._contracts.sweeper import Sweeper
from oarlock._contracts.verb import Verb
from oarlock._model.errors import OarlockError, describe, quote, suggest
from oarlock._model.options import Options
from oarlock._plugins import hookspecs
from oarlock._plugins.names import BUILT_IN_VERBS
from oarlock._plugins.registry import PluginInfo, Registry, VersionedTable

_log = logging.getLogger(__name__)
GROUP = "oarlock"
DISABLED = "disabled in the configuration"
# Two threads that redirect stdout at once can leave it redirected for good.
_REDIRECTING = threading.RLock()

# By hook: what its results are called, their base class, and their table in the registry.
_REGISTERING: dict[str, tuple[str, type | None, str]] = {
    "oarlock_jobs": ("framework", JobInterface, "jobs"),
    "oarlock_queues": ("queue", QueueInterface, "queues"),
    "oarlock_gang_schedulers": ("gang scheduler", GangScheduler, "gang_schedulers"),
    "oarlock_runtimes": ("runtime", RuntimeClient, "runtimes"),
    "oarlock_policies": ("policy", Policy, "policies"),
    "oarlock_readers": ("reader", JobReader, "readers"),
    "oarlock_inspectors": ("inspector", Inspector, "inspectors"),
    "oarlock_sweepers": ("sweeper", Sweeper, "sweepers"),
    "oarlock_remotes": ("remote", Remote, "remotes"),
    "oarlock_verbs": ("verb", Verb, "verbs"),
    "oarlock_observers": ("observer", Observer, "observers"),
    "oarlock_commands": ("command", None, "commands"),
}
_OBSERVING = "oarlock_job_event"
_MODELS = ("options_model", "job_options_model", "role_options_model")


class Loader:
    """Fills a registry through a plugin manager of its own."""

    def __init__(self) -> None:
        self.registry = Registry()
        self._manager = pluggy.PluginManager(GROUP)
        self._manager.add_hookspecs(hookspecs)

    def discover(self, disabled: Collection[str] = ()) -> Registry:
        """Load every installed plugin, except those disabled by name or by distribution."""
        for info, entry in self._entry_points():
            if info.name in disabled or info.distribution in disabled:
                self.registry.plugins.append(replace(info, error=DISABLED))
            else:
                self.add(info, entry.load)
        return self.registry

    def add(self, info: PluginInfo, load: Callable[[], object]) -> None:
        """Register all that the plugin offers, or none of it."""
        undo = contextlib.ExitStack()
        try:
            # What a plugin prints while it loads is not the command's result.
            with _REDIRECTING, contextlib.redirect_stdout(sys.stderr):
                info = replace(info, provides=self._register(info.name, load(), undo))
        except (Exception, SystemExit) as error:
            undo.close()
            info = replace(info, error=describe(error))
            _log.debug("plugin %s did not load", info.name, exc_info=True)
        else:
            _log.debug("plugin %s %s provides %s", info.name, info.version, info.provides)
        self.registry.plugins.append(info)

    def _entry_points(self) -> list[tuple[PluginInfo, importlib.metadata.EntryPoint]]:
        found = {}
        for distribution in importlib.metadata.distributions():
            # Parsing only the files that name our group is quicker, and spares us others' typos.
            if f"[{GROUP}]" not in (distribution.read_text("entry_points.txt") or ""):
                continue
            header = _header(distribution.read_text)
            info = PluginInfo(name="", distribution=header["name"], version=header["version"])
            try:
                for entry in distribution.entry_points.select(group=GROUP):
                    key = (info.distribution != GROUP, info.distribution, entry.name)
                    if key not in found:
                        found[key] = (replace(info, name=entry.name), entry)
            except (TypeError, ValueError) as error:
                message = f"its entry_points.txt is malformed: {error}"
                self.registry.plugins.append(replace(info, name=info.distribution, error=message))
        # A fixed order, Oarlock's own first: a repeated name always disables the same plugin.
        return [found[key] for key in sorted(found)]

    def _register(self, name: str, plugin: object, undo: contextlib.ExitStack) -> tuple[str, ...]:
        if self._manager.has_plugin(name):
            raise OarlockError(f"another plugin is already named {name!r}; rename its entry point")
        if self._manager.is_registered(plugin):
            raise OarlockError(f"its module is already loaded as {self._manager.get_name(plugin)}")
        _check_api(plugin)
        self._check_hook_names(plugin)
        undo.callback(self._manager.unregister, name=name)
        self._manager.register(plugin, name)
        provides = []
        for caller in self._manager.get_hookcallers(plugin) or ():
            hook = next(h for h in caller.get_hookimpls() if h.plugin is plugin)
            if caller.name == _OBSERVING:
                self.registry.observers.register(name, _observer(name, hook))
                undo.callback(self.registry.observers.pop, name)
                provides.append("event observer")
                continue
            offered = hook.function()
            if not isinstance(offered, list | tuple):
                raise OarlockError(f"{caller.name} returned {quote(offered)}; return a list")
            provides += [self._offer(caller.name, item, undo) for item in offered]
        return tuple(provides)

    def _check_hook_names(self, plugin: object) -> None:
        known = [*_REGISTERING, _OBSERVING]
        marked = [name for name in dir(plugin) if self._manager.parse_hookimpl_opts(plugin, name)]
        for name in marked:
            if name not in known:
                raise OarlockError(f"unknown hook {name}; {suggest(name, known, 'hooks')}")
        for name in known:
            if hasattr(plugin, name) and name not in marked:
                raise OarlockError(f"{name} is not marked as a hook; add @oarlock.hookimpl")
        if not marked:
            raise OarlockError("it implements no hook; mark one with @oarlock.hookimpl")

    def _offer(self, hook: str, item: Any, undo: contextlib.ExitStack) -> str:
        noun, base, attribute = _REGISTERING[hook]
        if base is None:
            if not hasattr(item, "make_context"):
                raise OarlockError(f"{hook} returned {quote(item)}; return click commands")
        elif not (isinstance(item, type) and issubclass(item, base)):
            raise OarlockError(f"{hook} returned {quote(item)}; return {base.__name__} subclasses")
        elif wrong := [key for key in _MODELS if not _is_model(getattr(item, key))]:
            raise OarlockError(f"{item.__name__}.{wrong[0]} must be a subclass of oarlock.Options")
        elif inspect.isabstract(item):
            absent = ", ".join(sorted(vars(item)["__abstractmethods__"]))
            raise OarlockError(f"{item.__name__} does not implement {absent}")
        name = getattr(item, "name", None)
        if not isinstance(name, str) or not name:
            key = "framework" if base is JobInterface else "name"
            raise OarlockError(f"{quote(item)} has no {key}; set {key} to a string")
        if base is Verb:
            _check_verb(item)
        table = getattr(self.registry, attribute)
        if isinstance(table, VersionedTable):
            table.register(item.runtime_type, item.framework_version, item)
        else:
            table.register(name, item)
        undo.callback(table.discard, item)
        return f"{noun} {name}"


def _is_model(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseModel)


def _check_api(plugin: object) -> None:
    needed, supported = getattr(plugin, "OARLOCK_API", 1), hookspecs.SUPPORTED_APIS
    if type(needed) is not int:
        raise OarlockError(f"its OARLOCK_API is {quote(needed)}; set it to {max(supported)}")
    if needed not in supported:
        older = "Oarlock" if needed > max(supported) else "the plugin"
        offered = " and ".join(map(str, supported))
        raise OarlockError(
            f"it needs plugin API {needed}, and this Oarlock has {offered}; upgrade {older}"
        )


def _check_verb(verb: type[Verb]) -> None:
    if verb.name in BUILT_IN_VERBS or not re.fullmatch(r"[a-z][a-z0-9_-]*", verb.name):
        raise OarlockError(f"the verb {verb.name!r} is built in, or is no lower-case word")
    if verb.access not in ("read", "user", "owner", "admin"):
        raise OarlockError(f"{verb.__name__}.access must be read, user, owner or admin")
    if verb.access == "owner" and "job" not in verb.arguments_model.model_fields:
        raise OarlockError(f"{verb.__name__} is for a job's owner, so it needs an argument `job`")


class _AnyOptions(Options):
    model_config = ConfigDict(extra="allow")


def _observer(entry_point: str, hook: pluggy.HookImpl) -> type[Observer]:
    class HookObserver(Observer):
        name = entry_point
        options_model = job_options_model = _AnyOptions
        max_retries = 0

        def observe(self, event: JobEvent) -> None:
            given = {"event": event, "options": self.options.model_dump()}
            hook.function(*(given[argument] for argument in hook.argnames))

    return HookObserver


def _header(read: Callable[[str], str | None]) -> dict[str, str]:
    """Name and version. `Distribution.metadata` would parse the whole README too."""
    text = read("METADATA") or read("PKG-INFO") or ""
    pairs = (line.partition(":") for line in text.partition("\n\n")[0].splitlines())
    return {"name": "unknown", "version": ""} | {k.lower(): v.strip() for k, _, v in pairs}
