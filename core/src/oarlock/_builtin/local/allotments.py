"""Which attempt holds which ports and GPUs. Kept on disk, so it outlasts the driver."""

import contextlib
import json
import random
import socket
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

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
    warnings: NotRequired[list[str]]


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

    def get(self, job: Job) -> dict[str, Allotment]:
        """Empty if the attempt holds nothing."""
        with self._transaction() as db:
            return _stored(db, f"{job.id}/{job.attempt}")

    def held_gpus(self) -> set[str]:
        if not self._path.exists():
            return set()
        with self._transaction() as db:
            return {
                row[0][4:] for row in db.execute("SELECT item FROM held WHERE item GLOB 'gpu *'")
            }

    def take(
        self,
        job: Job,
        ports: Mapping[str, Sequence[str]],
        devices: Sequence[str],
        busy: Mapping[str, str],
        *,
        share: bool,
    ) -> dict[str, Allotment]:
        """The attempt's allotment, made on the first call.

        `busy` says who is using which GPUs. Those come last, and only with `share`.
        """
        key = f"{job.id}/{job.attempt}"
        with self._transaction() as db:
            if replicas := _stored(db, key):
                return replicas
            gpus = _free_gpus(db, key, devices, busy, share=share)
            replicas = _deal(job, ports, self._free_ports(db, key), gpus)
            for held in replicas.values():
                if shared := [gpu for gpu in held["gpus"] if gpu in busy]:
                    held["warnings"] = [sharing_warning(gpu, busy[gpu]) for gpu in shared]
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


def sharing_warning(gpu: str, users: str) -> str:
    return f'GPU {gpu} is already in use by {users}; with busy_gpus = "wait", jobs wait for it'


def _stored(db: sqlite3.Connection, key: str) -> dict[str, Allotment]:
    row = db.execute("SELECT replicas FROM attempts WHERE attempt = ?", (key,)).fetchone()
    return dict(json.loads(row[0])) if row else {}


def _free_gpus(
    db: sqlite3.Connection,
    key: str,
    devices: Sequence[str],
    busy: Mapping[str, str],
    *,
    share: bool,
) -> Iterator[str]:
    idle, used = [d for d in devices if d not in busy], [d for d in devices if d in busy]
    yield from (device for device in idle + used * share if _hold(db, f"gpu {device}", key))
    if used and not share:
        users = "; ".join(f"GPU {device} is in use by {busy[device]}" for device in used)
        raise UnavailableError(f"waiting for GPUs that are busy outside this home: {users}")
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
