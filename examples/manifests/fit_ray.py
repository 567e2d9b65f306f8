"""Fits y = 3x. Each node has a shard of the data, and the driver averages their gradients."""

import os
import random

import ray


@ray.remote(num_cpus=1)
class Shard:
    def __init__(self, seed):
        self.data, self.slope = random.Random(seed), 0.0

    def gradient(self):
        xs = [self.data.gauss(0, 1) for _ in range(64)]
        return sum(2 * x * (self.slope * x - 3 * x - self.data.gauss(0, 0.1)) for x in xs) / len(xs)

    def step(self, gradient):
        self.slope -= 0.1 * gradient
        return self.slope


ray.init()
shards = [Shard.remote(seed) for seed in range(len(ray.nodes()))]
for _ in range(int(os.environ["STEPS"])):
    mean = sum(ray.get([shard.gradient.remote() for shard in shards])) / len(shards)
    slopes = ray.get([shard.step.remote(mean) for shard in shards])
for rank, slope in enumerate(slopes):
    print(f"rank {rank} of {len(shards)}: slope {slope:.6f}")
