"""Trains with DistributedDataParallel. It runs the same under plain torchrun."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from model import digest, network, samples
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

# Shared out between the ranks, so their number does not change what is learnt.
GLOBAL_BATCH = 240


def say(text: str) -> None:
    # One write, so that ranks that share a log do not mix their lines.
    print(f"{text}\n", end="", flush=True)


def join_group() -> torch.device:
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        return device
    dist.init_process_group("gloo")
    return torch.device("cpu")


def save(path: Path, state: dict) -> None:
    """A job can be stopped at any moment, so the file is replaced whole or not at all."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load(path: Path | None) -> dict | None:
    """Rank 0 reads for all, as the others may not see its disk."""
    state = [None]
    if dist.get_rank() == 0 and path and path.exists():
        state = [torch.load(path, map_location="cpu")]
    dist.broadcast_object_list(state)
    return state[0]


def train(options: argparse.Namespace, device: torch.device) -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    folder = os.environ.get("OARLOCK_OUTPUT_DIR")
    checkpoint = Path(folder, "checkpoint.pt") if folder else None

    torch.manual_seed(0)
    model = network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    step = 0
    if state := load(checkpoint):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    say(f"rank {rank} of {world}: {'resuming' if state else 'starting'} at step {step} on {device}")

    parallel = DistributedDataParallel(model)
    while step < options.steps:
        step += 1
        inputs, targets = (part[rank::world].to(device) for part in samples(GLOBAL_BATCH, step))
        loss = mse_loss(parallel(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % options.save_every == 0 or step == options.steps):
            if checkpoint:
                weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save(checkpoint, {"step": step, **weights})
            say(f"step {step}: loss {loss.item():.4f}")
        time.sleep(options.pause)

    inputs, targets = (part.to(device) for part in samples(1000, seed=0))
    with torch.no_grad():
        final = mse_loss(model(inputs), targets).item()
    say(f"rank {rank} of {world}: final loss {final:.6f}, weights {digest(model)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=40, help="steps between checkpoints")
    parser.add_argument("--pause", type=float, default=0, help="seconds to rest after each step")
    options = parser.parse_args()
    device = join_group()
    try:
        train(options, device)
        dist.barrier()  # no rank closes its connections while another still needs them
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
