"""Which attempt holds which ports and GPUs. Kept on disk, so it outlasts the controller."""

import contextlib
import json
import random
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from oarlock._host.store.plugin_store import PluginStore, Table
from oarlock._model.attempt import Job
from oarlock._model.errors import UnavailableError
from oarlock._model.resources import Resources
from oarlock._supervisor.standalone.processes import boot_id

_TABLES = {
    "attempts": Table(dict.fromkeys(("attempt", "replicas", "resources"))),
    # An item is "port N", "gpu NAME", or "boot ID" for the boot that all of these belong to.
    "held": Table(dict.fromkeys(("item", "attempt")), indexes=[("attempt",)]),
}


class Allocation(TypedDict):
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
) -> dict[str, Allocation]:
    """An allocation of the right shape, holding nothing."""
    gpus = (devices[n] if n < len(devices) else str(n) for n in range(1 << 30))
    return _deal(job, ports, iter(range(15000, 1 << 30)), gpus)


def _deal(
    job: Job, names: Mapping[str, Sequence[str]], ports: Iterator[int], gpus: Iterator[str]
) -> dict[str, Allocation]:
    return {
        f"{role}-{index}": Allocation(
            ports={name: next(ports) for name in names.get(role, ())},
            gpus=[next(gpus) for _ in range(min(job.spec.roles[role].resources.gpu, 1024))],
        )
        for role, index in job.members()
    }


class Allocations:
    def __init__(self, folder: Path) -> None:
        self._store = PluginStore(folder / "allotments.db", _TABLES)
        self._checked_boot = False
        self._ports: Sequence[int] = ()

    def get(self, job: Job) -> dict[str, Allocation]:
        """Empty if the attempt holds nothing."""
        with self._transaction() as db:
            return _stored(db, f"{job.id}/{job.attempt}")

    def held_gpus(self) -> set[str]:
        if not self._store.path.exists():
            return set()
        with self._transaction() as db:
            items = db.select("held", ["item"], {"item >": "gpu ", "item <": "gpu!"})
        return {item.removeprefix("gpu ") for (item,) in items}

    def take(
        self,
        job: Job,
        ports: Mapping[str, Sequence[str]],
        devices: Sequence[str],
        busy: Mapping[str, str],
        *,
        share: bool,
    ) -> dict[str, Allocation]:
        """The attempt's allocation, made on the first call.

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
            row = {"replicas": json.dumps(replicas), "resources": json.dumps(dict(total.milli))}
            db.insert("attempts", {"attempt": key, **row})
            return replicas

    def release(self, job: Job) -> None:
        with self._transaction() as db:
            for table in _TABLES:
                db.delete(table, {"attempt": f"{job.id}/{job.attempt}"})

    def in_use(self) -> Resources:
        if not self._store.path.exists():
            return Resources()
        with self._transaction() as db:
            rows = db.select("attempts", ["resources"])
        return sum((Resources.from_milli(json.loads(row[0])) for row in rows), Resources())

    def close(self) -> None:
        self._store.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[PluginStore]:
        if not self._checked_boot:
            _forget_earlier_boots(self._store)
            self._checked_boot = True
        with self._store.transaction():
            yield self._store

    def _free_ports(self, db: PluginStore, key: str) -> Iterator[int]:
        self._ports = self._ports or port_range()
        # At random, so that other homes on this machine seldom want the same one.
        for _ in range(10 * len(self._ports)):
            port = random.choice(self._ports)
            if _bindable(port) and _hold(db, f"port {port}", key):
                yield port
        raise UnavailableError("no port is free; waiting for other jobs to end")


def _forget_earlier_boots(db: PluginStore) -> None:
    """A power cut can lose a release, but nothing that was allocated before it still runs."""
    with db.transaction():
        if (boot := boot_id()) and _hold(db, f"boot {boot}", ""):
            db.delete("attempts")
            db.delete("held", {"item !=": f"boot {boot}"})


def sharing_warning(gpu: str, users: str) -> str:
    return f'GPU {gpu} is already in use by {users}; with busy_gpus = "wait", jobs wait for it'


def _stored(db: PluginStore, key: str) -> dict[str, Allocation]:
    rows = db.select("attempts", ["replicas"], {"attempt": key})
    return dict(json.loads(rows[0][0])) if rows else {}


def _free_gpus(
    db: PluginStore,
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


def _hold(db: PluginStore, item: str, key: str) -> bool:
    return db.insert("held", {"item": item, "attempt": key})


def _bindable(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
