"""Fits y = 3x. Each rank has its own data, so only communication gives them equal slopes."""

import argparse
import random

from mpi4py import MPI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, required=True)
steps = parser.parse_args().steps

world = MPI.COMM_WORLD
data, slope = random.Random(world.rank), 0.0
for _ in range(steps):
    xs = [data.gauss(0, 1) for _ in range(64)]
    gradient = sum(2 * x * (slope * x - 3 * x - data.gauss(0, 0.1)) for x in xs) / len(xs)
    slope -= 0.1 * world.allreduce(gradient) / world.size
print(f"rank {world.rank} of {world.size}: slope {slope:.6f}\n", end="")
