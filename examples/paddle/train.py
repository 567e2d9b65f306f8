"""Data-parallel training. Nothing here is specific to Oarlock."""

import hashlib

import paddle
import paddle.distributed as dist
from synthetic import FEATURES, batches

STEPS = 100


def main():
    dist.init_parallel_env()
    rank, size = dist.get_rank(), dist.get_world_size()

    # Ranks differ in seed and data, so only real communication gives them equal weights.
    paddle.seed(rank)
    model = paddle.DataParallel(paddle.nn.Linear(FEATURES, 1))
    optimizer = paddle.optimizer.SGD(learning_rate=0.1, parameters=model.parameters())

    for step, (inputs, targets) in enumerate(batches(seed=rank, count=STEPS)):
        predictions = model(paddle.to_tensor(inputs))
        loss = paddle.nn.functional.mse_loss(predictions, paddle.to_tensor(targets))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {float(loss):.6f}")

    weights = b"".join(parameter.numpy().tobytes() for parameter in model.parameters())
    digest = hashlib.sha256(weights).hexdigest()[:16]
    print(f"rank {rank} of {size}: final loss {float(loss):.6f}, weights {digest}")


if __name__ == "__main__":
    main()
