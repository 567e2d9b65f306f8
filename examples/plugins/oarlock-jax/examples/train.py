"""Fits a linear model with data parallelism. No process could learn it from its shard alone."""

import hashlib
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

FEATURES = 8
ROWS = 256
TRUTH = np.linspace(1, 2, FEATURES, dtype=np.float32)


def samples(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((ROWS, FEATURES), dtype=np.float32)


def digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]


def loss(weights: jax.Array, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean((inputs @ weights - targets) ** 2)


@jax.jit
def step(weights: jax.Array, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    return weights - 0.2 * jax.grad(loss)(weights, inputs, targets)


def main() -> None:
    # JAX reads the coordinator's address from the environment, but not these two.
    jax.distributed.initialize(
        num_processes=int(os.environ["JAX_NUM_PROCESSES"]),
        process_id=int(os.environ["JAX_PROCESS_ID"]),
        cluster_detection_method="deactivate",
    )
    rank, world = jax.process_index(), jax.process_count()

    # Each shard varies only its own features.
    shard = samples(seed=1 + rank) * (np.arange(FEATURES) % world == rank)
    mesh = Mesh(np.array(jax.devices()), ("rows",))
    by_rows = NamedSharding(mesh, PartitionSpec("rows"))
    inputs = jax.make_array_from_process_local_data(by_rows, shard)
    targets = jax.make_array_from_process_local_data(by_rows, shard @ TRUTH)

    weights = jax.device_put(np.zeros_like(TRUTH), NamedSharding(mesh, PartitionSpec()))
    for _ in range(100):
        weights = step(weights, inputs, targets).block_until_ready()

    model, unseen = np.asarray(weights), samples(seed=0)
    error = loss(model, unseen, unseen @ TRUTH)
    print(f"rank {rank} of {world}: shard {digest(shard)}, loss {error:.6f}, model {digest(model)}")


if __name__ == "__main__":
    main()
