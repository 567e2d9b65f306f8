"""What the scripts beside it learn, and how they report it."""

import hashlib

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
INPUTS = torch.randn(256, 4)
TARGETS = INPUTS.sum(dim=1, keepdim=True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = DataLoader(TensorDataset(INPUTS, TARGETS), batch_size=8)


def fit(model, optimizer, batches, backward):
    for inputs, targets in batches:
        optimizer.zero_grad()
        backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()


def say_result(rank, world):
    loss = torch.nn.functional.mse_loss(model(INPUTS), TARGETS).item()
    digest = hashlib.sha256(repr(model.weight.tolist()).encode()).hexdigest()[:16]
    print(f"rank {rank} of {world}: final loss {loss:.6f}, weights {digest}\n", end="")
