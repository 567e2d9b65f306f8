"""Whether a job could ever run, however long it waited."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from oarlock._host.store.record import JobRecord
from oarlock._model.errors import InputError
from oarlock._model.queue import QueueInfo
from oarlock._model.resources import Resources, format_amount

if TYPE_CHECKING:
    from oarlock._contracts.runtime import RuntimeClient


def check_queue(job: JobRecord, queue: QueueInfo, runtime: RuntimeClient) -> None:
    """Refuse a queue that is closed, or in which the job could never run."""
    if queue.state != "open":
        fix = queue.reason or f"choose another, or run `oarlock queue open {queue.name}`"
        raise InputError(f"{queue.name} is closed; {fix}", field="queue")
    if why := never_fits(job.demand(job.sizes_with()), queue, runtime.capacity()):
        asking = [name for name, role in job.spec.roles.items() if role.resources]
        message = f"the job can never fit: it {why}; ask for less, or raise the limit"
        field = f"roles.{asking[0]}.resources" if len(asking) == 1 else "roles"
        raise InputError(message, field=field)


def never_fits(need: Resources, queue: QueueInfo, capacity: Resources | None) -> str | None:
    """Why no amount of waiting would help, if that is so."""
    for name, amount in need.milli.items():
        limits = [
            (queue.max.milli.get(name), f"the max of queue {queue.name} is"),
            (queue.max_per_user.milli.get(name), f"each user's share of queue {queue.name} is"),
        ]
        if capacity is not None:
            limits.append((capacity.milli.get(name, 0), f"runtime {queue.runtime} has"))
        for limit, words in limits:
            if limit is not None and amount > limit:
                needed, most = format_amount(name, amount), format_amount(name, limit)
                return f"needs {name} {needed} in all, and {words} {most}"
    return None


def check_nodes(
    job: JobRecord, sizes: Mapping[str, int], nodes: Sequence[Resources] | None
) -> None:
    """Refuse a role whose replicas the nodes could not hold, even if they were empty."""
    for name, size in sizes.items() if nodes else ():
        need = job.spec.roles[name].resources
        asked = [(resource, amount) for resource, amount in need.milli.items() if amount]
        fit = sum(
            min((node.milli.get(resource, 0) // amount for resource, amount in asked), default=size)
            for node in nodes or ()
        )
        if fit < size:
            held = f"the nodes of {job.runtime} hold only {fit} of its {size}"
            why = held if fit else f"no node of {job.runtime} has that much"
            message = f"the job can never fit: each replica needs {need}, and {why}; ask for less"
            raise InputError(message, field=f"roles.{name}.resources")
