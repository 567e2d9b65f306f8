"""Boosts trees across workers. Each has one stretch of the curve, so none could fit it alone."""

import hashlib
import os

import numpy as np
import xgboost as xgb

ROWS = 1000


def samples(seed: int, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.random.default_rng(seed).uniform(low, high, (ROWS, 1))
    return inputs, np.sin(2 * np.pi * inputs[:, 0])


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def main() -> None:
    # XGBoost takes these only as arguments; without them each worker would train alone.
    with xgb.collective.CommunicatorContext(
        dmlc_tracker_uri=os.environ["DMLC_TRACKER_URI"],
        dmlc_tracker_port=int(os.environ["DMLC_TRACKER_PORT"]),
        dmlc_task_id=os.environ["DMLC_TASK_ID"],
    ):
        rank, world = xgb.collective.get_rank(), xgb.collective.get_world_size()
        inputs, targets = samples(1 + rank, rank / world, (rank + 1) / world)
        options = {"tree_method": "hist", "max_depth": 4, "seed": 0}
        booster = xgb.train(options, xgb.DMatrix(inputs, targets), num_boost_round=30)

    unseen, truth = samples(0, 0, 1)
    loss = np.mean((booster.inplace_predict(unseen) - truth) ** 2)
    shard, model = digest(inputs.tobytes()), digest(bytes(booster.save_raw()))
    print(f"rank {rank} of {world}: shard {shard}, loss {loss:.6f}, model {model}")


if __name__ == "__main__":
    main()
