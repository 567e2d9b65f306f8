"""A job can get no higher hard limit, and no lower niceness, than the controller has.

So a controller records its own, and a submitter that has more replaces it.
"""

import contextlib
import json
import os
import resource

from oarlock._host.home import Home
from oarlock._supervisor.standalone.settings import exceeds, own_limits

_ENOUGH_FILES = 1 << 16


def record(home: Home) -> None:
    with contextlib.suppress(OSError):  # a full disk
        home.controller_limits.write_text(json.dumps(_own()))


def above_the_controllers(home: Home, *, in_all: bool) -> bool:
    """Whether one of this process's is higher; and with `in_all`, none lower."""
    try:
        controllers = json.loads(home.controller_limits.read_bytes())
    except (OSError, ValueError):
        return False
    pairs = [(own, controllers.get(name, own)) for name, own in _own().items()]
    lower = any(exceeds(theirs, own) for own, theirs in pairs)
    return any(exceeds(own, theirs) for own, theirs in pairs) and not (in_all and lower)


def allow_more_files() -> None:
    """The controller's needs grow with its jobs, whatever the soft limit of its first shell."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = hard if exceeds(_ENOUGH_FILES, hard) else _ENOUGH_FILES
    if exceeds(wanted, soft):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _own() -> dict[str, int]:
    return {name: hard for name, (_, hard) in own_limits().items()} | {"priority": 20 - os.nice(0)}
