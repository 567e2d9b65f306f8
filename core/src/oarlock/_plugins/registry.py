"""The classes that one host's plugins have registered."""

import builtins
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from oarlock._contracts.gang import GangScheduler
from oarlock._contracts.inspector import Inspector
from oarlock._contracts.job import JobInterface
from oarlock._contracts.observer import Observer
from oarlock._contracts.plugin import ANY_RUNTIME, Plugin
from oarlock._contracts.policy import Policy
from oarlock._contracts.queue import QueueInterface
from oarlock._contracts.reader import JobReader
from oarlock._contracts.remote import Remote
from oarlock._contracts.runtime import RuntimeClient
from oarlock._contracts.sweeper import Sweeper
from oarlock._contracts.verb import Verb
from oarlock._model.errors import InputError, OarlockError, quote, suggest
from oarlock._model.job import FrameworkVersion
from oarlock._plugins.names import how_to_install

if TYPE_CHECKING:
    import click

_Keyed = TypeVar("_Keyed", JobInterface, QueueInterface)
_Named = TypeVar("_Named")


@dataclass(frozen=True, kw_only=True)
class PluginInfo:
    """An entry point. `error` is None if it loaded."""

    name: str
    distribution: str
    version: str = ""
    error: str | None = None
    provides: tuple[str, ...] = ()


class VersionedTable(Generic[_Keyed]):
    """Job or queue plugins, by runtime type and `FrameworkVersion`."""

    def __init__(self) -> None:
        self._plugins: dict[tuple[str, FrameworkVersion], type[_Keyed]] = {}

    def register(self, runtime_type: str, kind: FrameworkVersion, plugin: type[_Keyed]) -> None:
        """Add a plugin; `"*"` is every runtime type. A key is never replaced."""
        if (runtime_type, kind) in self._plugins:
            raise _taken(kind.framework, self._plugins[runtime_type, kind])
        self._plugins[runtime_type, kind] = plugin

    def get(self, runtime_type: str, kind: FrameworkVersion) -> type[_Keyed] | None:
        """The runtime type's own plugin, else the one for every type."""
        return self._plugins.get((runtime_type, kind)) or self._plugins.get((ANY_RUNTIME, kind))

    def list(self, runtime_type: str) -> dict[FrameworkVersion, type[_Keyed]]:
        """All that `get` finds for this runtime type."""
        return {
            kind: plugin
            for wanted in (ANY_RUNTIME, runtime_type)
            for (owner, kind), plugin in self._plugins.items()
            if owner == wanted
        }

    def cleanup(self, runtime_type: str) -> None:
        """Remove the plugins registered under exactly this runtime type."""
        self._plugins = {key: p for key, p in self._plugins.items() if key[0] != runtime_type}

    def values(self) -> builtins.list[type[_Keyed]]:
        return builtins.list(self._plugins.values())

    def discard(self, plugin: object) -> None:
        self._plugins = {key: p for key, p in self._plugins.items() if p is not plugin}


class NamedTable(dict[str, _Named]):
    """Plugins that the configuration chooses by name."""

    def register(self, name: str, plugin: _Named) -> None:
        if name in self:
            raise _taken(name, self[name])
        self[name] = plugin

    def discard(self, plugin: object) -> None:
        for name in [name for name, held in self.items() if held is plugin]:
            del self[name]


class Registry:
    """Belongs to one host; nothing is registered in a module."""

    def __init__(self) -> None:
        self.jobs = VersionedTable[JobInterface]()
        self.queues = VersionedTable[QueueInterface]()
        self.gang_schedulers = NamedTable[type[GangScheduler]]()
        self.runtimes = NamedTable[type[RuntimeClient]]()
        self.policies = NamedTable[type[Policy]]()
        self.readers = NamedTable[type[JobReader]]()
        self.sweepers = NamedTable[type[Sweeper]]()
        self.remotes = NamedTable[type[Remote]]()
        self.commands: NamedTable[click.Command] = NamedTable()
        self.verbs = NamedTable[type[Verb]]()
        self.observers = NamedTable[type[Observer]]()
        self.inspectors = NamedTable[type[Inspector]]()
        self.plugins: list[PluginInfo] = []

    def classes(self) -> Iterator[type[Plugin]]:
        """Every class that can have options."""
        for table in (self.jobs, self.queues, self.gang_schedulers, self.runtimes, self.policies):
            yield from table.values()
        for others in (self.readers, self.sweepers, self.remotes, self.verbs, self.observers):
            yield from others.values()
        yield from self.inspectors.values()

    def missing(self, noun: str, name: str, installed: list[str], field: str) -> InputError:
        """The refusal for a plugin that is asked for and absent."""
        if noun == "plugin" and any(p.name == name and not p.error for p in self.plugins):
            return InputError(f"the plugin {name} takes no options; remove them", field=field)
        message = (
            f"no {noun} named {quote(name)} is installed; "
            f"{suggest(name, set(installed), 'installed')}. Install the plugin that provides it"
        )
        known = [
            reader.providers[name] for reader in self.readers.values() if name in reader.providers
        ]
        if own := how_to_install(noun, name):
            message += f": {own}"
        elif noun == "framework" and known:
            message += f", {known[0]}"
        if broken := [plugin.name for plugin in self.plugins if plugin.error]:
            message += f", or see `oarlock plugins` for why {', '.join(broken)} did not load"
        return InputError(message, field=field)


def _taken(name: str, owner: object) -> OarlockError:
    module = getattr(getattr(owner, "callback", owner), "__module__", "another plugin")
    return OarlockError(f"the name {name!r} is already registered, by {module}; choose another")
