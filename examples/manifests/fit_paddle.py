"""Fits y = 3x. Each rank has its own data, so only communication gives them equal slopes."""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
rank, world = dist.get_rank(), dist.get_world_size()
paddle.seed(rank)
line = paddle.nn.Linear(1, 1, bias_attr=False)
model = paddle.DataParallel(line)
optimizer = paddle.optimizer.SGD(learning_rate=0.1, parameters=model.parameters())
for _ in range(100):
    x = paddle.randn([64, 1])
    paddle.nn.functional.mse_loss(model(x), 3 * x + 0.1 * paddle.randn([64, 1])).backward()
    optimizer.step()
    optimizer.clear_grad()
print(f"rank {rank} of {world}: slope {line.weight.item():.6f}")
