"""Chooses nodes for identical replicas, given each node's capacity and score. Ties go by name."""

import numpy as np

from oarlock_placement._candidates import Counts, Mask, Scores

# Added to a score, it outweighs any other.
_DECISIVE = 1e6


def pack(capacity: Counts, scores: Scores, count: int, taken: Counts) -> list[int]:
    """The fewest nodes, beginning with those that the gang has `taken`. They must all fit."""
    chosen: list[int] = []
    capacity = np.minimum(capacity, count)
    for node in np.flatnonzero(taken):
        chosen += [int(node)] * min(int(capacity[node]), count - len(chosen))
        capacity[node] = 0
    while left := count - len(chosen):
        largest = min(int(capacity.max()), left)
        node = np.argmax(np.where(capacity >= largest, scores, -np.inf))
        chosen += [int(node)] * largest
        capacity[node] = 0
    return chosen


def spread(capacity: Counts, scores: Scores, count: int, taken: Counts) -> list[int]:
    """Dealt like cards: each goes to the best of the nodes that have fewest of the gang."""
    chosen: list[int] = []
    capacity = capacity.copy()
    rank = np.where(capacity > 0, scores - _DECISIVE * taken, -np.inf)
    for _ in range(count):
        node = int(np.argmax(rank))
        chosen.append(node)
        capacity[node] -= 1
        rank[node] = rank[node] - _DECISIVE if capacity[node] else -np.inf
    return chosen


def best_domains(domains: Counts, capacity: Counts, scores: Scores, count: int) -> list[int]:
    """The zones or racks that can hold all `count`: those that need fewest nodes first."""
    capacity = np.minimum(capacity, count)
    usable: Mask = (capacity > 0) & (domains > 0)
    inside, capacity = domains[usable], capacity[usable]
    enough = np.flatnonzero(np.bincount(inside, capacity) >= count)
    if len(enough) < 2:
        return [int(domain) for domain in enough]
    # Sorted by domain and then largest first, a running sum shows how many nodes each needs.
    keys = np.sort(inside * (count + 1) + (count - capacity))
    running = np.concatenate(([0], np.cumsum(count - keys % (count + 1))))
    starts = np.searchsorted(keys, enough * (count + 1))
    needed = np.searchsorted(running, running[starts] + count) - starts
    best = np.full(int(inside.max()) + 1, -np.inf)
    np.maximum.at(best, inside, scores[usable])
    return [int(domain) for domain in enough[np.lexsort((-best[enough], needed))]]
