"""Runs `ray start --block`, with the flags that depend on the machine."""

import contextlib
import importlib
import ipaddress
import json
import os
import re
import shutil
import socket
import sys
import time
from typing import Any

MIN_RAY = (2, 52)  # the first with token authentication
LOOPBACK = "127.0.0.1"
# As Ray divides a machine's memory.
STORE_SHARE, MIN_STORE_BYTES, MAX_STORE_BYTES = 0.3, 80 << 20, 200 * 10**9
MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_version() -> None:
    version = importlib.import_module("ray").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < MIN_RAY:
        needed = ".".join(map(str, MIN_RAY))
        why = "has no token authentication, so anyone could run code on the cluster"
        sys.exit(f"oarlock: ray: Ray {version} {why}; use Ray {needed} or later")


def await_head(settings: "dict[str, Any]") -> None:
    """For its raylet, which starts last."""
    host = os.environ["RAY_ADDRESS"].rpartition(":")[0]
    deadline = time.monotonic() + settings["join_timeout"]
    while True:
        try:
            return socket.create_connection((host, settings["head_raylet_port"]), 5).close()
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"oarlock: ray: no head answered at {host} within join_timeout: {error}")
        time.sleep(0.1)


def node_address(host: str, hosts: "list[str]") -> str:
    """One that the other nodes can reach. On Debian, a machine's own name leads to loopback."""
    address = str(socket.getaddrinfo(host, None)[0][4][0])
    other = next((peer for peer in hosts if peer != host), None)
    if not (other and ipaddress.ip_address(address).is_loopback):
        return address
    family, kind, _, _, target = socket.getaddrinfo(other, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # it only looks up the route
        return str(probe.getsockname()[0])


def machine_memory() -> int:
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            sizes.append(int(file.read()))
    return min(sizes)


def own_share(params: "dict[str, Any]", sharing: int) -> "dict[str, int]":
    """What the replica did not ask for, where Ray would take the whole machine's."""
    found, cpus = {}, os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cpus
    if sharing > 1 or allowed < cpus:
        found["num-cpus"] = max(1, min(allowed, cpus // sharing))
    if "memory" in params or sharing > 1:
        memory = min(int(params.get("memory") or machine_memory() // sharing), machine_memory())
        store = min(int(memory * STORE_SHARE), MAX_STORE_BYTES)
        if os.path.isdir("/dev/shm"):
            store = min(store, int(shutil.disk_usage("/dev/shm").free * 0.95))
        else:
            store = min(store, 2 << 30)  # Ray's limit on macOS
        found["object-store-memory"] = max(store, MIN_STORE_BYTES)
        found["memory"] = memory - store
    return found


def announce_agent_port(port: int) -> None:
    """From Ray 2.54, a raylet aborts unless its agent writes this port down within 15 seconds.

    A busy machine or a shared disk is often slower, and there is no setting for that limit.
    """
    native = importlib.import_module("ray._raylet")
    if not hasattr(native, "DASHBOARD_AGENT_LISTEN_PORT_NAME"):
        return
    node_class = importlib.import_module("ray._private.node").Node
    start_raylet = node_class.start_raylet

    def start(node: Any, *args: Any, **options: Any) -> Any:
        name = native.DASHBOARD_AGENT_LISTEN_PORT_NAME
        native.persist_port(node.get_session_dir_path(), node.node_id, name, port)
        return start_raylet(node, *args, **options)

    node_class.start_raylet = start


def adjust(params: Any, head: bool) -> None:
    """Ray's start hook, for what it has no flags for."""
    del os.environ["RAY_START_HOOK"]
    params.temp_dir = os.environ["RAY_TMPDIR"] + "/ray"  # older releases ignore it as a flag
    params.ray_client_server_port = None
    announce_agent_port(params.dashboard_agent_listen_port)
    if not head and os.environ["OARLOCK_HOST"] == LOOPBACK:
        # Ray allows either workers or loopback: otherwise it swaps that for the outward address.
        module: Any = importlib.import_module("ray._private.services")
        module.ray_constants.ENABLE_RAY_CLUSTER = True
        module.get_node_ip_address = lambda address=None: LOOPBACK


def main() -> None:
    with open(os.path.join(os.path.dirname(__file__), "settings.json"), encoding="utf-8") as file:
        settings = json.load(file)
    check_version()
    host = os.environ["OARLOCK_HOST"]
    lists = (
        os.environ["OARLOCK_PEERS_" + role.upper().replace("-", "_")] for role in settings["sizes"]
    )
    hosts = [peer.rpartition(":")[0] for peer in ",".join(lists).split(",")]
    params = {**own_share(settings["params"], hosts.count(host)), **settings["params"]}
    params["node-ip-address"] = node_address(host, hosts)
    command_line = importlib.import_module("ray.scripts.scripts")
    if not settings["is_head"]:
        params["address"] = os.environ["RAY_ADDRESS"]
        await_head(settings)
    flags = [f"--{key}" if value is None else f"--{key}={value}" for key, value in params.items()]
    os.environ["RAY_START_HOOK"] = "__main__.adjust"
    sys.argv = ["ray", "start", *flags]
    command_line.main()


if __name__ == "__main__":
    main()
