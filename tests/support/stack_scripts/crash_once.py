"""Runs a script whose rank 1 fails at its 45th step of the first attempt, and counts the steps."""

import itertools
import os
import runpy
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)


def step(*_):
    if (next(steps), os.environ["RANK"], os.environ["OARLOCK_ATTEMPT"]) == (45, "1", "1"):
        raise OSError("unreadable shard")


register_optimizer_step_post_hook(step)
runpy.run_path(sys.argv[1], run_name="__main__")
print(f"took {next(steps) - 1} steps\n", end="")
