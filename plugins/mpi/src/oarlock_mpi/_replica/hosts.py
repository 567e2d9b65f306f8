"""The names by which mpirun knows the replicas.

mpirun starts one daemon for each name, and starts it by itself for a name of its own machine. So
replicas that share a machine need names of their own, or they would share an environment and GPUs.
"""

import contextlib
import fcntl
import ipaddress
import socket
import struct
import sys
from collections.abc import Mapping

from oarlock_mpi.rsh._server import is_loopback

# 127.0.1.1 is often the machine's own name.
_FIRST_LOOPBACK = ipaddress.ip_address("127.1.0.1")
_GET_FLAGS, _GET_ADDRESS, _UP, _LOOPBACK = 0x8913, 0x8915, 1, 8


def host_names(hosts: "Mapping[str, str]") -> "dict[str, str]":
    """By replica, given each one's host, the leader's first. Where it can be, a real address."""
    names, taken = {}, set()
    for number, (replica, host) in enumerate(hosts.items()):
        if is_loopback(host):
            names[replica] = str(_FIRST_LOOPBACK + number)
        else:
            names[replica] = replica if host in taken else host
        taken.add(host)
    return names


def replica_named(name: str, names: "Mapping[str, str]") -> "str | None":
    """mpirun may drop a name's domain."""
    matches = [replica for replica, known in names.items() if name in (known, replica)]
    matches += [replica for replica, known in names.items() if known.startswith(name + ".")]
    return matches[0] if matches else None


def host_file(slots: "Mapping[str, int]", implementation: str) -> str:
    line = "{}:{}\n" if implementation == "mpich" else "{} slots={}\n"
    return "".join(line.format(*host) for host in slots.items())


def has_only_loopback() -> bool:
    """Whether the machine has no interface that Open MPI 5's daemons would use."""
    if sys.platform != "linux":
        return False
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("256s", name.encode())
            with contextlib.suppress(OSError):  # it has no address
                fcntl.ioctl(probe, _GET_ADDRESS, request)
                (flags,) = struct.unpack_from("H", fcntl.ioctl(probe, _GET_FLAGS, request), 16)
                if flags & (_UP | _LOOPBACK) == _UP and not name.startswith("vir"):
                    return False
    return True
