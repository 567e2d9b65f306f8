"""Fits a small network with Lightning's Trainer. A restart resumes from the last epoch."""

import hashlib
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(self.layers(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.02)


def main() -> None:
    lightning.seed_everything(0)
    inputs = torch.randn(512, 8)
    targets = torch.tanh(inputs[:, :4].sum(dim=1, keepdim=True))
    model = Regressor()

    folder = Path(os.environ.get("OARLOCK_OUTPUT_DIR", "output"))
    trainer = lightning.Trainer(
        max_epochs=12,
        callbacks=[ModelCheckpoint(folder, save_last=True, enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
    )
    last = folder / "last.ckpt"
    batches = DataLoader(TensorDataset(inputs, targets), batch_size=32)
    trainer.fit(model, batches, ckpt_path=last if last.exists() else None)

    with torch.no_grad():
        loss = model.cpu().training_step([inputs, targets]).item()
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
    rank = f"rank {trainer.global_rank} of {trainer.world_size}"
    print(f"{rank}: final loss {loss:.6f}, weights {digest}\n", end="")


if __name__ == "__main__":
    main()
