"""The names by which mpirun knows the replicas.

mpirun starts one daemon for each name, and starts it by itself for a name of its own machine. So
replicas that share a machine need names of their own, or they would share an environment and GPUs.
"""

import ipaddress
from collections.abc import Mapping

from oarlock_mpi.rsh._server import is_loopback

# 127.0.1.1 is often the machine's own name.
_FIRST_LOOPBACK = ipaddress.ip_address("127.1.0.1")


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


def slots_by_machine(
    hosts: "Mapping[str, str]", slots: "Mapping[str, int]"
) -> "dict[str, list[tuple[str, int]]]":
    """Each slot's replica and its number there, under the first replica of its machine.

    Open MPI 5 can have only one daemon on a machine: it tells them apart by the machine's name.
    """
    first: dict[str, str] = {}
    machines: dict[str, list[tuple[str, int]]] = {}
    for replica, host in hosts.items():
        first.setdefault(host, replica)
        for number in range(slots.get(replica, 0)):
            machines.setdefault(first[host], []).append((replica, number))
    return machines
