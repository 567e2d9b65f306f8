"""A job can get no higher hard limit, and no lower niceness, than the driver has.

So a driver records its own, and a submitter that has more replaces it.
"""

import contextlib
import json
import os
import resource

from oarlock._builtin.local.supervisor.settings import exceeds, own_limits
from oarlock._host.home import Home

_ENOUGH_FILES = 1 << 16


def record(home: Home) -> None:
    with contextlib.suppress(OSError):  # a full disk
        home.driver_ceilings.write_text(json.dumps(_own()))


def above_the_drivers(home: Home, *, in_all: bool) -> bool:
    """Whether one of this process's is higher; and with `in_all`, none lower."""
    try:
        drivers = json.loads(home.driver_ceilings.read_bytes())
    except (OSError, ValueError):
        return False
    pairs = [(own, drivers.get(name, own)) for name, own in _own().items()]
    lower = any(exceeds(theirs, own) for own, theirs in pairs)
    return any(exceeds(own, theirs) for own, theirs in pairs) and not (in_all and lower)


def allow_more_files() -> None:
    """The driver's needs grow with its jobs, whatever the soft limit of the shell that began it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = hard if exceeds(_ENOUGH_FILES, hard) else _ENOUGH_FILES
    if exceeds(wanted, soft):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _own() -> dict[str, int]:
    return {name: hard for name, (_, hard) in own_limits().items()} | {"priority": 20 - os.nice(0)}
