"""Checks the installation, the home and each runtime."""

import contextlib
import importlib.metadata
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from oarlock._client.connection import Connection
from oarlock._contracts.plugin import Check
from oarlock._controller import locks
from oarlock._host.host import Host
from oarlock._model.errors import OarlockError, describe
from oarlock._model.quantity import format_size
from oarlock._plugins.loader import DISABLED, GROUP

_LOW_DISK = 100 << 20
_MANY_JOBS = 1000


def doctor(connection: Connection) -> list[Check]:
    return [*_diagnose(connection)]


def _diagnose(connection: Connection) -> Iterator[Check]:
    yield _installation()
    try:
        host = connection.reopen()
    except OarlockError as error:
        yield Check("home", False, str(error))
        return
    path, error_in_file = host.config_path, connection.config_error
    found = str(path) if path.exists() else f"defaults; there is no {path}"
    yield Check("configuration", not error_in_file, str(error_in_file or found))
    free = shutil.disk_usage(host.home.root).free
    size, jobs = _size(host.home.root), sum(row[3] for row in host.store.census())
    usage = f"{host.home.root}, size {format_size(size)}, {jobs} jobs, {format_size(free)} free"
    if jobs >= _MANY_JOBS or size > free:
        usage += "; `oarlock delete --older-than 30d` removes old jobs"
    yield Check("home", free > _LOW_DISK, usage)
    problem = host.store.problem()
    yield Check("store", not problem, problem or "ok")
    needed = "starting" if host.store.any_active() else "not needed: no job is live"
    yield Check(
        "driver", True, "running" if locks.listening(host.home) else needed
    )  # its released name
    connection.ensure_controller()
    broken = [p for p in host.registry.plugins if p.error not in (None, DISABLED)]
    for plugin in broken:
        yield Check(f"plugin {plugin.name}", False, f"{plugin.distribution}: {plugin.error}")
    for name in host.config.policies.keys() - host.registry.policies.keys():
        yield Check(f"policy {name}", False, "is configured, but no loaded plugin provides it")
    for name in host.config.runtimes:
        try:
            yield from _runtime(host, name)
        except Exception as error:
            yield Check(f"runtime {name}", False, describe(error))


def _size(root: Path) -> int:
    total = 0
    for folder, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(OSError):  # jobs go on meanwhile
                total += os.lstat(os.path.join(folder, name)).st_size
    return total


def _runtime(host: Host, name: str) -> Iterator[Check]:
    runtime = host.plugins.runtime(name)
    for check in runtime.diagnose():
        yield check._replace(name=f"runtime {name}: {check.name}")
    if gang := host.config.runtimes[name].gang_scheduler:
        scheduler = host.plugins.gang(runtime, gang)
        scheduler.check()
        for check in (Check("gang scheduler", True, gang), *scheduler.diagnose()):
            yield check._replace(name=f"runtime {name}: {check.name}")


def _installation() -> Check:
    """The all-in-one build laid over a thin install leaves files with two owners."""
    owners: dict[str, set[str]] = {}
    for distribution in importlib.metadata.distributions():
        name = distribution.name or ""
        if name.startswith(GROUP):
            for entry in distribution.entry_points.select(group=GROUP):
                owners.setdefault(entry.module, set()).add(name)
    extra = sorted(
        {name for names in owners.values() if len(names) > 1 for name in names} - {GROUP}
    )
    if not extra:
        return Check("installation", True, f"oarlock {importlib.metadata.version(GROUP)}")
    return Check(
        "installation",
        False,
        f"{', '.join(extra)} and the all-in-one build own the same files. Repair: "
        f"pip uninstall -y oarlock {' '.join(extra)}, then pip install one or the other by path",
    )
