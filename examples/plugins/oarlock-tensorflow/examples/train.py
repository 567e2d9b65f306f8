"""Fits a linear model with parameter servers. Every role runs this file."""

import os
from pathlib import Path

import tensorflow as tf

TRUTH = [[1.0], [2.0], [3.0], [4.0]]
CHECKPOINTS = Path(os.environ.get("OARLOCK_OUTPUT_DIR", "."), "checkpoints")
Resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver


def loss(weights: tf.Variable, seed: int | tf.Tensor) -> tf.Tensor:
    inputs = tf.random.stateless_normal([128, len(TRUTH)], seed=[seed, 0])
    return tf.reduce_mean((tf.matmul(inputs, weights) - tf.matmul(inputs, TRUTH)) ** 2)


def new_weights() -> tf.Variable:
    return tf.Variable(tf.zeros_like(TRUTH))


def coordinate(resolver: Resolver) -> None:
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    with strategy.scope():
        weights = new_weights()

    @tf.function
    def step(seed: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            error = loss(weights, seed)
        weights.assign_sub(0.1 * tape.gradient(error, weights))

    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    checkpoint = tf.train.Checkpoint(weights=weights)
    for epoch in range(3):
        for batch in range(20):
            coordinator.schedule(step, args=(tf.constant(1 + 20 * epoch + batch),))
        coordinator.join()
        checkpoint.save(CHECKPOINTS / "model")
    print(f"final loss {loss(weights, 0):.6f}, weights on {weights.device}")


def evaluate() -> None:
    weights = new_weights()
    for path in tf.train.checkpoints_iterator(str(CHECKPOINTS)):
        tf.train.Checkpoint(weights=weights).restore(path).expect_partial()
        print(f"{Path(path).name} has loss {loss(weights, 0):.6f}")


def main() -> None:
    resolver = Resolver()
    if resolver.task_type == "chief":
        coordinate(resolver)
    elif resolver.task_type == "evaluator":
        evaluate()
    else:
        cluster = resolver.cluster_spec()
        tf.distribute.Server(cluster, resolver.task_type, resolver.task_id, "grpc").join()


if __name__ == "__main__":
    main()
