"""Sizes elastic jobs.

It cannot oscillate: a job shrinks only for a waiting job that this lets in, and grows only
into resources that no waiting job lacks.
"""

import heapq
from collections.abc import Collection, Mapping, Sequence

from oarlock._host.admission.claims import Claim
from oarlock._host.admission.ledger import Charge, Key, Ledger, relieve
from oarlock._host.admission.shares import Shares


def shrink(
    jobs: Sequence[Claim], deficit: Charge, ledger: Ledger, for_queue: str
) -> tuple[dict[str, int], Charge]:
    """Take replicas from the most fulfilled jobs. Returns their sizes and what is still missing."""
    sizes = {job.id: job.size or 0 for job in jobs}
    units = {job.id: ledger.charge(job.queue, job.unit) for job in jobs}
    heap = [(-job.fulfilment(sizes[job.id]), job.priority, -job.seq, job) for job in jobs]
    heapq.heapify(heap)
    taken, left = [], deficit
    # Another queue gives up only what it has borrowed.
    lendable = {job.queue: ledger.above_min(job.queue) for job in jobs if job.queue != for_queue}
    while heap and left:
        job = heapq.heappop(heap)[-1]
        borrowed = lendable.get(job.queue, {})
        wanted = [key[1] for key in units[job.id].keys() & left.keys()]
        if sizes[job.id] > job.low and wanted and all(borrowed.get(name, 1) > 0 for name in wanted):
            for name in borrowed:
                borrowed[name] -= job.unit.get(name, 0)
            sizes[job.id] -= 1
            taken.append(job.id)
            left = relieve(left, units[job.id])
            heapq.heappush(heap, (-job.fulfilment(sizes[job.id]), job.priority, -job.seq, job))
    # A large replica taken late can make earlier ones needless; they would only grow back.
    spare = {k: sum(units[name].get(k, 0) for name in taken) - n for k, n in deficit.items()}
    for name in reversed(taken):
        if all(units[name].get(key, 0) <= max(0, amount) for key, amount in spare.items()):
            sizes[name] += 1
            spare = {key: amount - units[name].get(key, 0) for key, amount in spare.items()}
    return {job.id: sizes[job.id] for job in jobs if sizes[job.id] != job.size}, left


def grow(
    jobs: Sequence[tuple[Claim, int, int]],
    ledger: Ledger,
    shares: Shares,
    contested: Collection[Key],
) -> Mapping[str, int]:
    """Give each (job, size, ceiling) replicas, least fulfilled first. Returns the new sizes."""
    heap = [(job.fulfilment(size), job.order, size, ceiling, job) for job, size, ceiling in jobs]
    heapq.heapify(heap)
    sizes = {}
    while heap:
        _, _, size, ceiling, job = heapq.heappop(heap)
        charge = ledger.charge(job.queue, job.unit)
        if size >= ceiling or ledger.lacking(charge) or any(key in contested for key in charge):
            continue
        if not shares.allows(job, job.unit):
            continue
        ledger.take(job.queue, job.unit)
        shares.take(job, job.unit)
        sizes[job.id] = size + 1
        heapq.heappush(heap, (job.fulfilment(size + 1), job.order, size + 1, ceiling, job))
    return sizes
