"""The folder that holds one host's state. A starting controller imports this first."""

import fcntl
import os
import sys
from pathlib import Path

from oarlock._model.errors import OarlockError


class Home:
    def __init__(self, root: str | Path | None = None) -> None:
        root = root or os.environ.get("OARLOCK_HOME")
        if not root:
            import platformdirs

            root = platformdirs.user_state_path("oarlock")
        self.root = Path(root).expanduser().absolute()
        self.database = self.root / "oarlock.db"
        self.jobs = self.root / "jobs"
        self.plugins = self.root / "plugins"
        self.default_config = self.root / "config.toml"
        # Controllers and supervisors of the first release use these names too.
        self.controller_lock = self.root / "driver.lock"
        self.controller_fifo = self.root / "driver.wake"
        self.server_lock = self.root / "server.lock"
        self.controller_limits = self.root / "driver.limits"
        self.expiry_lock = self.root / "expiry"
        self.controller_log = self.root / "driver.log"

    def create(self) -> None:
        """Make it, private to its owner: it holds the environments of live jobs."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self.root.stat()
            if status.st_uid != os.geteuid() and (self.database.exists() or os.geteuid()):
                raise PermissionError(0, "it belongs to another user")
            if status.st_mode & 0o077:
                self.root.chmod(status.st_mode & 0o7700)
        except OSError as error:
            raise OarlockError(
                f"cannot use {self.root} as the home: {error.strerror}; set OARLOCK_HOME"
            ) from None

    def served(self) -> bool:
        """Whether a server drives it, or is waiting to."""
        try:
            with self.server_lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def job_folder(self, job_id: str) -> Path:
        return self.jobs / job_id

    def sweep_folder(self, sweep_id: str) -> Path:
        return self.root / "sweeps" / sweep_id

    def runtime_folder(self, name: str) -> Path:
        return self.root / "runtimes" / name

    def controller_command(self, python: str = sys.executable) -> tuple[str, ...]:
        return (python, "-P", "-m", "oarlock._driver", str(self.root))
