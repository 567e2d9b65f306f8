"""What an `Executor` must do on any cluster."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from oarlock_experiments import Executor, JobError
from scratch import eventually


def check_calls(oarlock, **keywords):
    oarlock.write("factor", "3")

    def call(n):  # nested, so that it travels by value
        if n == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if n == "sleep":
            time.sleep(600)
        return int(Path("factor").read_text()) // n, sys.version_info[:2]

    with Executor(grace_period=0, **keywords) as executor:
        good, raised, killed, slow = executor.submit_all(call, [1, 0, "kill", "sleep"])
        eventually(slow.running, 90)
        assert slow.cancel()
    assert good.result() == (3, sys.version_info[:2])
    assert isinstance(raised.exception(), ZeroDivisionError)
    assert "read_text()) // n" in str(raised.exception().__cause__)
    with pytest.raises(JobError, match=r"SIGKILL|137"):
        killed.result()
    oarlock.until(slow.job_id, "terminated")


def check_gangs(**keywords):
    def train(fail):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
        if fail and dist.get_rank() == 1:
            raise LookupError("bad batch")
        dist.barrier()
        return dist.get_rank(), int(total)

    with Executor(1, nnodes=2, **keywords) as executor:
        good, raised = executor.submit_all(train, [False, True])
    assert good.result() == (0, 3)
    assert repr(raised.exception()) == "LookupError('bad batch')"
