"""Placing 1,000 gangs of 8, one after another, each taking its resources before the next.

Nodes are of four sizes, in zones and racks; some are tainted, cordoned or partly used. Gangs are
of five shapes, two with several roles, and all fit. The time includes building the engine's view
of the nodes, and leaves out the history. The baseline filters and scores every node for every
replica in plain Python, without zones or racks; it is timed on every 100th gang.
"""

import random
from collections.abc import Iterator
from functools import partial

from harness import Bench, Result, Stopwatch, require

_GANGS, _SAMPLED = 1000, 100
_SIZES = [(32, 0), (64, 4), (96, 8), (128, 8)]


def measure(bench: Bench) -> Iterator[Result]:
    large, small, requests = cluster(5000), cluster(500), gangs()
    ours, fewer, plain = bench.medians(
        partial(engine, *large, requests),
        partial(engine, *small, requests),
        partial(plain_loop, *large, requests),
    )
    what = "Placing 1,000 gangs of 8 on 5,000 nodes"
    yield Result(what, ours, plain, "a plain loop", 1 / 50)
    yield Result(what, ours, fewer, "on 500 nodes", 12)


def cluster(size):
    from oarlock_placement._objects import Node, Occupant, Taint

    draw, nodes, pods = random.Random(size), [], []
    for number in range(size):
        cpu, gpu = draw.choice(_SIZES)
        labels = {
            "topology.kubernetes.io/zone": f"zone-{number % 5}",
            "topology.kubernetes.io/rack": f"rack-{number % (size // 20)}",
            "disk": draw.choice(["ssd", "hdd"]),
        }
        taints = (Taint("team", "red", "NoSchedule"),) * (draw.random() < 0.1)
        problem = "cordoned" * (draw.random() < 0.02)
        nodes.append(Node(f"node-{number}", amounts(cpu, gpu, 110), labels, taints, problem))
        if draw.random() < 0.3:
            pods.append(Occupant(f"node-{number}", amounts(draw.randint(1, 16), 0)))
    return nodes, pods


def amounts(cpu, gpu, pods=1):
    found = {"cpu": cpu, "memory": cpu * (4 << 30), "gpu": gpu, "pods": pods}
    return {name: int(amount * 1000) for name, amount in found.items() if amount}


def gangs():
    from oarlock_placement._request import Request, Shape

    def role(name, count, cpu, gpu=0, **constraints):
        return Shape(role=name, count=count, usage=amounts(cpu, gpu), constraints=constraints)

    kinds = [
        (role("worker", 8, 4, 1),),
        (role("worker", 8, 2, selector={"disk": "ssd"}),),
        (role("worker", 8, 1, tolerations=[{"operator": "Exists"}]),),
        (role("ps", 2, 2), role("worker", 6, 1)),
        (role("master", 1, 3), role("worker", 7, 3)),
    ]
    drawn = random.Random(0).choices(kinds, [3, 4, 4, 4, 4], k=_GANGS)
    return [Request(shapes=shapes) for shapes in drawn]


def engine(nodes, pods, requests) -> float:
    from oarlock_placement._cache import CandidateCache
    from oarlock_placement._engine import occupy, place
    from oarlock_placement._options import PlacementOptions

    options = PlacementOptions()
    with Stopwatch() as watch:
        candidates = CandidateCache(nodes, pods).view("now")
        for request in requests:
            placement = place(candidates, request, options)
            require(placement, "a gang did not fit")
            occupy(candidates, request, placement)
    return watch.seconds


def plain_loop(nodes, pods, requests) -> float:
    free = {node.name: dict(node.total) for node in nodes}

    def take(name, usage):
        for resource, amount in usage.items():
            free[name][resource] -= amount

    def fits(node, shape):
        return (
            not node.problem
            and (not node.taints or "tolerations" in shape.constraints)
            and shape.constraints.get("selector", {}).items() <= node.labels.items()
            and all(free[node.name].get(name, 0) >= n for name, n in shape.usage.items())
        )

    def score(node, shape):
        return sum(1 - free[node.name][name] / node.total[name] for name in shape.usage)

    for pod in pods:
        take(pod.node, pod.usage)
    with Stopwatch() as watch:
        for shape in (shape for request in requests[::_SAMPLED] for shape in request.shapes):
            for _ in range(shape.count):
                fitting = [node for node in nodes if fits(node, shape)]
                take(max(fitting, key=partial(score, shape=shape)).name, shape.usage)
    return watch.seconds * _SAMPLED
