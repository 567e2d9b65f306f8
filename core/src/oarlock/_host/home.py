"""The folder that holds one host's state. Imported before anything else by a starting driver."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator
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
        self.default_config = self.root / "config.toml"
        self.driver_lock = self.root / "driver.lock"
        self.driver_fifo = self.root / "driver.wake"
        self.server_lock = self.root / "server.lock"
        self.driver_ceilings = self.root / "driver.limits"
        self.expiry_lock = self.root / "expiry"
        self.driver_log = self.root / "driver.log"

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

    def snapshot(self, job_id: str) -> Path:
        return self.job_folder(job_id) / "code.tar.gz"

    def runtime_folder(self, name: str) -> Path:
        return self.root / "runtimes" / name

    def driver_command(self, python: str = sys.executable) -> tuple[str, ...]:
        return (python, "-P", "-m", "oarlock._driver", str(self.root))


@contextlib.contextmanager
def folder_lock(folder: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, mode)
        yield
    finally:
        os.close(fd)
