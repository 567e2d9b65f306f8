"""Replicas' port numbers. Pure.

A pod has its own address, so its ports need only differ from each other. Pods on their node's
network share its ports, so such an attempt takes a range, which its owner records.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence

from oarlock import Address, InputError, Job, Manifest, UnavailableError
from oarlock_kubernetes import _names as names
from oarlock_kubernetes._options import KubernetesOptions, pod_options

_FIRST_PORT = 23456
# Below PyTorch's default ports, NodePorts, and those that the kernel hands out.
_HOST_PORTS = range(20000, 29400)
_ANNOTATION = "oarlock/host-ports"


class Ports:
    """`count` is how many of their nodes' ports the attempt's pods need."""

    def __init__(
        self, options: KubernetesOptions, job: Job, wanted: Mapping[str, Sequence[str]]
    ) -> None:
        self._job, self._wanted = job, wanted
        self._on_host = {role for role in job.sizes if _on_host_network(options, job, role)}
        self.count = sum(job.sizes[role] * len(wanted[role]) for role in self._on_host)
        if self.count > len(_HOST_PORTS):
            message = f"need {self.count} ports with hostNetwork, and {len(_HOST_PORTS)} can be had"
            raise InputError(message, field="roles")

    def choose(self, owners: Iterable[Manifest]) -> int:
        """The first of a range that no other attempt has.

        The search starts at a random place, as other namespaces' attempts cannot be seen.
        """
        taken = [*filter(None, map(recorded, owners))]
        places = len(_HOST_PORTS) - self.count + 1
        wished = _HOST_PORTS[zlib.crc32(names.attempt_name(self._job).encode()) % places]
        for first in (wished, *(other.stop for other in taken), _HOST_PORTS.start):
            stop = first + self.count
            if stop <= _HOST_PORTS.stop and all(stop <= o.start or o.stop <= first for o in taken):
                return first
        raise UnavailableError(f"other jobs with hostNetwork leave no {self.count} ports in a row")

    def annotations(self, first: int) -> dict[str, str]:
        return {_ANNOTATION: f"{first}-{first + self.count - 1}"}

    def addresses(self, first: int) -> dict[str, Address]:
        found = {}
        for role, index in self._job.members():
            wanted, on_host = self._wanted[role], role in self._on_host
            numbers = {name: n for n, name in enumerate(wanted, first if on_host else _FIRST_PORT)}
            found[f"{role}-{index}"] = Address(names.address(self._job, role, index), numbers)
            first += len(wanted) if on_host else 0
        return found


def recorded(owner: Manifest) -> range | None:
    first, _, last = owner["metadata"].get("annotations", {}).get(_ANNOTATION, "").partition("-")
    return range(int(first), int(last) + 1) if first.isdecimal() and last.isdecimal() else None


def _on_host_network(options: KubernetesOptions, job: Job, role: str) -> bool:
    on_host = False
    for layer in pod_options(options, job.spec, role):
        on_host = (layer.pod_patch.get("spec") or {}).get("hostNetwork", on_host)
    return bool(on_host)
