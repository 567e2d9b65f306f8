"""Fits a line by gradient descent, with a shard of the data on each node of the cluster."""

import random

import ray


@ray.remote(num_cpus=1)
class Shard:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.points = [(x, 3 * x + 2) for x in (rng.uniform(-1, 1) for _ in range(200))]

    def node(self):
        return ray.get_runtime_context().get_node_id()

    def gradient(self, slope, offset):
        errors = [(slope * x + offset - y, x) for x, y in self.points]
        count = len(errors)
        return sum(e * x for e, x in errors) / count, sum(e for e, _ in errors) / count


ray.init()
nodes = len(ray.nodes())
shards = [Shard.options(scheduling_strategy="SPREAD").remote(seed) for seed in range(nodes)]
slope = offset = 0.0
for _ in range(50):
    for by_slope, by_offset in ray.get([s.gradient.remote(slope, offset) for s in shards]):
        slope -= by_slope / nodes
        offset -= by_offset / nodes
used = set(ray.get([shard.node.remote() for shard in shards]))
print(f"learnt y = {slope:.2f} x + {offset:.2f} on {len(used)} nodes")
