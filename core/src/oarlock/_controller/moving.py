"""Restarts the controller in another Python environment."""

import contextlib
import os
import subprocess

from oarlock._host.home import Home
from oarlock._host.store.facts import Installation

_MOVED = "OARLOCK_CONTROLLER_MOVED"


def restart_in(home: Home, installation: Installation, *, once: bool) -> None:
    """Returns only if it cannot, or if this may happen only `once` and already has."""
    if once and os.environ.get(_MOVED) == str(os.getpid()):
        return
    python = installation["python"]
    env = {**os.environ, "PYTHONPATH": installation["python_path"], _MOVED: str(os.getpid())}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        # Oarlock may have been uninstalled there, which would leave the home with no controller.
        subprocess.run(
            [python, "-P", "-c", "import oarlock._driver"], env=env, check=True, timeout=30
        )
        os.execve(python, home.controller_command(python), env)
