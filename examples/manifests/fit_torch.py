"""Fits y = 3x. Each rank has its own data, so only communication gives them equal slopes."""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.nn  # if it is imported later, it keeps the process group alive

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, required=True)
steps = parser.parse_args().steps

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(steps):
    x = torch.randn(64, 1)
    loss = torch.nn.functional.mse_loss(model(x), 3 * x + 0.1 * torch.randn(64, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"rank {rank} of {world}: slope {model.module.weight.item():.6f}\n", end="")
dist.barrier()
del model  # it holds the group, whose threads may abort a Python that is ending
dist.destroy_process_group()
