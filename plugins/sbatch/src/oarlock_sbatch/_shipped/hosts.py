"""The names of the job's nodes, and Slurm's notation for lists of them."""

import ipaddress
import itertools
import re
import socket
from typing import TYPE_CHECKING

from .job import RefusedError

if TYPE_CHECKING:
    from oarlock_mpi import rsh
else:
    import oarlock_rsh as rsh

_MOST = 1 << 16


def nodes() -> "list[str]":
    """Replicas that share this machine each get a loopback address of their own as a name."""
    hosts = [host for host, _ in rsh.servers().values()]
    if set(hosts) == {"127.0.0.1"}:
        return [str(ipaddress.ip_address(hosts[0]) + index) for index in range(len(hosts))]
    return hosts


def address(node: str) -> str:
    try:
        found = socket.getaddrinfo(node, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise RefusedError(f"cannot find the address of {node}: {error}") from None
    return str(min(found, key=lambda entry: entry[0])[4][0])  # IPv4 if it has one


def expand(text: str) -> "list[str]":
    """`a[1-2],b` is a1, a2 and b."""
    names: list[str] = []
    for item in re.findall(r"(?:[^,\s\[]|\[[^\]]*\]?)+", text):
        parts = re.split(r"\[([^\]]*)\]", item)
        choices = [_numbers(part) if n % 2 else [part] for n, part in enumerate(parts)]
        names += map("".join, itertools.islice(itertools.product(*choices), _MOST + 1))
        if "[" in "".join(parts) or len(names) > _MOST:
            raise RefusedError(f"Invalid hostlist: {text[:100]}")
    return names


def _numbers(ranges: str) -> "list[str]":
    numbers: list[str] = []
    for one in ranges.split(","):
        ends = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", one)
        span = ends and range(int(ends.group(1)), int(ends.group(2) or ends.group(1)) + 1)
        if not (ends and span) or len(numbers) + len(span) > _MOST:
            raise RefusedError(f"Invalid hostlist: [{ranges[:100]}]")
        numbers += (str(number).zfill(len(ends.group(1))) for number in span)
    return numbers


def counts(numbers: "list[int]") -> str:
    """As in SLURM_TASKS_PER_NODE: `2(x3),1`."""
    runs = ((number, len(list(same))) for number, same in itertools.groupby(numbers))
    return ",".join(f"{number}(x{times})" if times > 1 else str(number) for number, times in runs)
