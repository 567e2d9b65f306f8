"""Asks a framework's plugin, if it is installed, which variables it gives its replicas."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import EntryPoint, distributions
from typing import Any

from oarlock import Job, Peers, Replica, ReplicatedJob, Role

_log = logging.getLogger(__name__)


def _entry_points() -> Iterator[EntryPoint]:
    """One distribution at a time, so that another's malformed list hides only itself."""
    for distribution in distributions():
        if "[oarlock]" in (distribution.read_text("entry_points.txt") or ""):
            with contextlib.suppress(TypeError, ValueError):
                yield from distribution.entry_points.select(group="oarlock")


def find_framework(name: str) -> ReplicatedJob | None:
    """Among the plugins that are loaded, or have its name. Only its pure methods can be used."""
    unused: Any = None  # a framework knows no runtime and no gang scheduler
    for entry in _entry_points():
        if entry.name != name and entry.module not in sys.modules:
            continue
        try:
            for offered in getattr(entry.load(), "oarlock_jobs", list)():
                if issubclass(offered, ReplicatedJob) and offered.framework == name:
                    framework: ReplicatedJob = offered(unused, unused)
                    return framework
        except (Exception, SystemExit):  # `oarlock plugins` reports a broken plugin
            _log.debug("plugin %s could not be asked for %s", entry.name, name, exc_info=True)
    return None


def peers_of(
    framework: ReplicatedJob, job: Job, host: Callable[[str, int], str], port: int
) -> Peers:
    """The gang, as the framework expects it. `host` takes a role and an index."""
    peers: dict[str, list[Replica]] = {role: [] for role in (*framework.roles, *job.sizes)}
    members = [(role, index) for role in peers for index in range(job.sizes.get(role, 0))]
    for rank, (role, index) in enumerate(members):
        known = framework.roles.get(role, Role())
        names = [*known.ports, *job.spec.roles[role].ports, *known.spare_ports]
        ports = dict.fromkeys(names or ["main"], port)
        peers[role].append(
            Replica(
                role=role,
                index=index,
                rank=rank,
                host=host(role, index),
                ports=ports,
                job=job,
                peers=peers,
            )
        )
    return peers
