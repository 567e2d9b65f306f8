"""A small network, and the function that it has to learn."""

import hashlib

import torch
from torch import nn

FEATURES = 8


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, 1))


def samples(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and targets; the same for a seed on every rank."""
    inputs = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
    left, right = inputs.chunk(2, dim=1)
    targets = torch.tanh(left.sum(dim=1)) - right.mean(dim=1)
    return inputs, targets.unsqueeze(1)


def digest(model: nn.Module) -> str:
    """Equal only for equal weights."""
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    return hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
