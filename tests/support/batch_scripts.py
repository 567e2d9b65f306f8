"""Batch scripts that the tests run on each runtime."""

import json
import re
import shutil

from scratch import ROOT

LIGHTNING = """\
#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1
srun python lit.py
"""
_MODEL = """\
import atexit, lightning, time, torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

atexit.register(time.sleep, 0.05)  # or gloo's threads may abort a Python that is ending

class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, inputs):
        return torch.nn.functional.mse_loss(self.layer(inputs), inputs.sum(1, keepdim=True))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)

torch.manual_seed(0)
inputs, model = torch.randn(1024, 4), Line()
trainer = lightning.Trainer(
    accelerator="cpu", num_nodes=2, devices=1, strategy="ddp", max_epochs=2, barebones=True
)
assert isinstance(trainer.strategy.cluster_environment, SLURMEnvironment)
trainer.fit(model, torch.utils.data.DataLoader(inputs, batch_size=32))
loss, weights = model.training_step(inputs).item(), model.layer.weight.sum().item().hex()
print(f"rank {trainer.global_rank} of {trainer.world_size}: final loss {loss:f}, weights {weights}")
"""


def write_training(oarlock, *kinds):
    """One script that trains in each of these ways in turn: `torchrun`, `tasks` or `lightning`."""
    example = ROOT / "examples/sbatch"
    shutil.copy(example / "train.py", oarlock.folder)
    oarlock.write("lit.py", _MODEL)
    texts = (LIGHTNING if k == "lightning" else (example / f"{k}.sh").read_text() for k in kinds)
    return oarlock.write("train.sbatch", "".join(f"{text}echo trained\n" for text in texts))


def check_trained(log, times):
    *parts, _ = log.split("trained\n")
    assert len(parts) == times, log
    for part in parts:
        ends = re.findall(r"rank (\d) of 2: final loss ([\d.]+), weights (\S+)", part)
        assert sorted(rank for rank, _, _ in ends) == ["0", "1"], log
        assert len({weights for _, _, weights in ends}) == 1
        assert max(float(loss) for _, loss, _ in ends) < 0.01


def write_job(oarlock, body, *, nodes=2, role=None, sbatch=None, shell="/bin/bash", **keys):
    options = {"sbatch": {"script": f"#!{shell}\n{body}\n", **(sbatch or {})}}
    roles = {"worker": {"replicas": nodes, **(role or {})}}
    job = {"framework": "sbatch", "roles": roles, "options": options, "restart_backoff": 0, **keys}
    return oarlock.write("job.json", json.dumps(job))


def printed(log):
    """The lines that a script has marked with `=`."""
    return [line[2:] for line in log.splitlines() if line.startswith("= ")]


TRAPPED = ["trapped", "passed on", "passed on", "ended with 0"]


def write_trapping(oarlock):
    """As with --signal=B:USR1. The warning is due from the start, and comes once it is handled."""
    body = """
    srun sh -c 'trap "echo = passed on; exit 0" USR2; touch up$SLURM_PROCID; sleep 600 & wait' &
    until [ -e up0 ] && [ -e up1 ]; do sleep 0.1; done
    trap 'echo = trapped; warned=1' USR1
    until [ "$warned" ]; do sleep 0.1; done
    kill -USR2 $!; wait $!; echo "= ended with $?"
    """
    keys = {"warn_signal": "USR1", "timeout": "10m", "warn_before": "599s"}
    return write_job(oarlock, body, sbatch={"signal_script": True}, **keys)
