"""Which attempt holds which ports and GPUs. Kept on disk, so it outlasts the driver."""

import contextlib
import json
import random
import socket
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from oarlock._model.errors import UnavailableError
from oarlock._model.job import Job
from oarlock._model.resources import Resources

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS attempts (attempt TEXT PRIMARY KEY, replicas TEXT, resources TEXT);
CREATE TABLE IF NOT EXISTS held (item TEXT PRIMARY KEY, attempt TEXT);
CREATE INDEX IF NOT EXISTS held_by ON held (attempt);
"""


class Allotment(TypedDict):
    ports: dict[str, int]
    gpus: list[str]


def port_range() -> Sequence[int]:
    """Ports that the kernel never gives to outgoing connections."""
    low, high = 32768, 65535
    with contextlib.suppress(OSError, ValueError):
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    # 29400 and up are the defaults of launchers that may run beside us.
    ports = [*range(15000, min(low, 29400)), *range(max(high + 1, 32768), 65536)]
    return ports if len(ports) >= 4096 else range(15000, 29400)


def preview(
    job: Job, ports: Mapping[str, Sequence[str]], devices: Sequence[str] = ()
) -> dict[str, Allotment]:
    """An allotment of the right shape, holding nothing."""
    gpus = (devices[n] if n < len(devices) else str(n) for n in range(1 << 30))
    return _deal(job, ports, iter(range(15000, 1 << 30)), gpus)


def _deal(
    job: Job, names: Mapping[str, Sequence[str]], ports: Iterator[int], gpus: Iterator[str]
) -> dict[str, Allotment]:
    return {
        f"{role}-{index}": Allotment(
            ports={name: next(ports) for name in names.get(role, ())},
            gpus=[next(gpus) for _ in range(min(job.spec.roles[role].resources.gpu, 1024))],
        )
        for role, index in job.members()
    }


class Allotments:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "allotments.db"
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._ports: Sequence[int] = ()

    def take(
        self, job: Job, ports: Mapping[str, Sequence[str]], devices: Sequence[str]
    ) -> dict[str, Allotment]:
        """The attempt's allotment, made on the first call."""
        key = f"{job.id}/{job.attempt}"
        with self._transaction() as db:
            row = db.execute("SELECT replicas FROM attempts WHERE attempt = ?", (key,)).fetchone()
            if row:
                return dict(json.loads(row[0]))
            replicas = _deal(job, ports, self._free_ports(db, key), _free_gpus(db, key, devices))
            total = sum(
                (job.spec.roles[r].resources * n for r, n in job.sizes.items()), Resources()
            )
            record = (key, json.dumps(replicas), json.dumps(dict(total.milli)))
            db.execute("INSERT INTO attempts VALUES (?, ?, ?)", record)
            return replicas

    def release(self, job: Job) -> None:
        with self._transaction() as db:
            for table in ("attempts", "held"):
                db.execute(f"DELETE FROM {table} WHERE attempt = ?", (f"{job.id}/{job.attempt}",))

    def in_use(self) -> Resources:
        if not self._path.exists():
            return Resources()
        with self._transaction() as db:
            rows = db.execute("SELECT resources FROM attempts").fetchall()
        return sum((Resources.from_milli(json.loads(row[0])) for row in rows), Resources())

    def close(self) -> None:
        with self._lock:
            if self._db:
                self._db.close()
            self._db = None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                if self._db is None:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    db = sqlite3.connect(self._path, 30, check_same_thread=False)
                    db.executescript(_SCHEMA)
                    _forget_earlier_boots(db)
                    self._db = db
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    yield self._db
        except sqlite3.Error as error:
            raise UnavailableError(f"cannot use {self._path}: {error}") from None

    def _free_ports(self, db: sqlite3.Connection, key: str) -> Iterator[int]:
        self._ports = self._ports or port_range()
        # At random, so that other homes on this machine seldom want the same one.
        for _ in range(10 * len(self._ports)):
            port = random.choice(self._ports)
            if _bindable(port) and _hold(db, f"port {port}", key):
                yield port
        raise UnavailableError("no port is free; waiting for other jobs to end")


def _forget_earlier_boots(db: sqlite3.Connection) -> None:
    """A power cut can lose a release, but nothing that was allotted before it still runs."""
    with contextlib.suppress(OSError), db:
        boot = f"boot {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
        if _hold(db, boot, ""):
            db.execute("DELETE FROM attempts")
            db.execute("DELETE FROM held WHERE item != ?", (boot,))


def _free_gpus(db: sqlite3.Connection, key: str, devices: Sequence[str]) -> Iterator[str]:
    yield from (device for device in devices if _hold(db, f"gpu {device}", key))
    raise UnavailableError(f"too few of GPUs {','.join(devices)} are free; waiting for them")


def _hold(db: sqlite3.Connection, item: str, key: str) -> bool:
    return bool(db.execute("INSERT OR IGNORE INTO held VALUES (?, ?)", (item, key)).rowcount)


def _bindable(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
