"""Fits a line on several ranks. It takes its rank from torchrun, or else from Slurm."""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # if it is imported later, it keeps the process group alive
from torch import nn


def main() -> None:
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    size = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo", rank=rank, world_size=size)

    torch.manual_seed(rank)
    inputs = torch.randn(64, 4)
    targets = inputs @ torch.tensor([[1.0], [-2.0], [0.5], [3.0]])
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(40):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()

    weights = nn.utils.parameters_to_vector(model.parameters()).sum().item()
    print(f"rank {rank} of {size}: final loss {loss.item():.6f}, weights {weights.hex()}")
    dist.barrier()
    del model  # it holds the group, whose threads may abort a Python that is ending
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
