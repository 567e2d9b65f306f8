"""Fits a line. Each rank has its own points, and an all-reduce averages the gradients."""

import random
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
generator = random.Random(world.rank)
points = [(x, 3 * x - 2) for x in (generator.uniform(-1, 1) for _ in range(64))]
slope = intercept = 0.0

for _ in range(40):
    errors = [(x, slope * x + intercept - y) for x, y in points]
    gradient = array("d", [sum(x * e for x, e in errors), sum(e for _, e in errors)])
    world.Allreduce(MPI.IN_PLACE, gradient)
    slope -= gradient[0] / (len(points) * world.size)
    intercept -= gradient[1] / (len(points) * world.size)

print(f"rank {world.rank} of {world.size}: slope {slope:.3f}, intercept {intercept:.3f}")
