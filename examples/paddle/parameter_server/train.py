"""Asynchronous SGD with parameter servers. Pservers and trainers both run this script."""

import contextlib
import os
import tempfile

import numpy as np

FEATURES = 8
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES).reshape(FEATURES, 1)
TRUE_BIAS = 0.5


def samples(seed, count):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(count, FEATURES))
    return inputs, inputs @ TRUE_WEIGHTS + TRUE_BIAS + random.normal(scale=0.01, size=(count, 1))


def write_shard(path, seed):
    """Paddle's slot format: for each variable, its length and then its values."""
    with open(path, "w") as file:
        for inputs, target in zip(*samples(seed, 4000), strict=True):
            print(FEATURES, *inputs, 1, *target, file=file)


def held_out_loss(weights, bias):
    inputs, targets = samples(seed=1000, count=500)
    return np.mean((inputs @ np.array(weights) + np.array(bias) - targets) ** 2)


def main():
    # Importing fleet already writes to the current directory, so it waits for the chdir.
    import paddle
    from paddle.distributed import fleet

    paddle.enable_static()
    paddle.seed(0)
    fleet.init()

    inputs = paddle.static.data("inputs", [None, FEATURES], "float32")
    targets = paddle.static.data("targets", [None, 1], "float32")
    layer = paddle.nn.Linear(FEATURES, 1)
    loss = paddle.nn.functional.mse_loss(layer(inputs), targets)
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    fleet.distributed_optimizer(paddle.optimizer.SGD(0.01), strategy).minimize(loss)

    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()  # never returns: Oarlock stops it when the trainers are done
        return

    index = fleet.worker_index()
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()

    # Only train_from_dataset talks to the pservers; an Executor.run loop would learn nothing.
    write_shard("shard.txt", seed=index)
    dataset = paddle.distributed.QueueDataset()
    dataset.init(batch_size=16, thread_num=1, use_var=[inputs, targets], pipe_command="cat")
    dataset.set_filelist(["shard.txt"])

    scope = paddle.static.global_scope()
    parameters = [scope.find_var(p.name).get_tensor() for p in (layer.weight, layer.bias)]
    print(f"trainer {index}: first loss {held_out_loss(*parameters):.6f}")
    for number in range(1, int(os.environ["PADDLE_INIT_NUM_PASSES"]) + 1):
        executor.train_from_dataset(paddle.static.default_main_program(), dataset)
        print(f"trainer {index}: pass {number} loss {held_out_loss(*parameters):.6f}")
    print(f"trainer {index}: final loss {held_out_loss(*parameters):.6f}")
    fleet.stop_worker()


if __name__ == "__main__":
    # Paddle leaves http.log and *.prototxt in the current directory.
    with (
        tempfile.TemporaryDirectory(dir=os.environ.get("OARLOCK_OUTPUT_DIR")) as scratch,
        contextlib.chdir(scratch),
    ):
        main()
