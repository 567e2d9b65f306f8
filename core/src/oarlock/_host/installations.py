"""The Python environments that have submitted a home's live jobs, so that a controller can run all.

A controller that lacks some of their plugins moves to an environment that has them all, if there is
one. Otherwise it also imports from the others.
"""

import contextlib
import os
import site
import subprocess
import sys
import zlib

from oarlock._host.host import Host
from oarlock._host.store.facts import Installation
from oarlock._host.store.store import Store

# Counted with the plugins, so that an older controller gives way to a newer Oarlock's.
# A release that stores something new adds a name.
_FEATURES = ("oarlock/warnings 1", "oarlock/log-files 1", "oarlock/dependencies 1")
_TIDY_ABOVE = 8


def own_installation(host: Host) -> Installation:
    paths = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    plugins = [f"{p.name} {p.version}" for p in host.registry.plugins if not p.error]
    return Installation(
        python=sys.executable,
        python_path=os.pathsep.join(paths),
        sites=[*paths, *user, *site.getsitepackages()],
        plugins=[*plugins, *_FEATURES],
    )


def key_of(installation: Installation) -> str:
    where = f"{installation['python']}\0{installation['python_path']}"
    return f"{zlib.crc32(os.fsencode(where)):08x}"


def remember(store: Store, installation: Installation) -> None:
    """In the transaction that stores its jobs. The controller is asked to look at it."""
    known, key = store.facts.installations.get() or {}, key_of(installation)
    if key not in known and len(known) > _TIDY_ABOVE:
        known = {name: known[name] for name in store.live_installations() & known.keys()}
    store.facts.installations.set(known | {key: installation})
    store.facts.new_installation.set(installation)


def is_older(installation: Installation) -> bool:
    """Whether its controller would not understand all that this release stores."""
    return not set(_FEATURES) <= set(installation["plugins"])


def remember_older(store: Store, request: Installation) -> None:
    """The first release says less of itself, and its jobs name no installation."""
    ask = "import site; print(*site.getsitepackages(), sep='\\n')"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.check_output([request["python"], "-I", "-c", ask], timeout=30)
        sites = [*request["python_path"].split(os.pathsep), *os.fsdecode(listed).splitlines()]
        known = store.facts.installations.get() or {}
        store.facts.installations.set(known | {"": {**request, "sites": sites}})


def with_more_plugins(host: Host) -> list[Installation]:
    """Those of live jobs that have something that this process lacks."""
    own = set(own_installation(host)["plugins"])
    known = host.store.facts.installations.get() or {}
    richer = {key: one for key, one in known.items() if not own.issuperset(one["plugins"])}
    return [richer[key] for key in sorted(richer and host.store.live_installations() & {*richer})]


def borrow(installation: Installation) -> None:
    """Make its packages importable, after all of this process's own."""
    for folder in installation["sites"]:
        if folder not in sys.path and os.path.isdir(folder):
            site.addsitedir(folder)
