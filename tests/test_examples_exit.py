"""A process group that outlives its script may abort the rank: see Limits in docs/pytorch.md."""

import subprocess
import sys

import pytest

from scratch import ROOT

pytestmark = pytest.mark.frameworks

WATCHED = """
import runpy, sys, weakref
import torch.distributed as dist

def destroy(original=dist.destroy_process_group):
    group = weakref.ref(dist.group.WORLD)
    original()
    print("group is", "kept" if group() else "freed")

dist.destroy_process_group = destroy
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.parametrize("command", ["manifests/fit_torch.py --steps=1", "sbatch/train.py"])
def test_an_example_that_runs_without_the_pytorch_plugin_frees_its_group(command, monkeypatch):
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    output = subprocess.check_output(
        [sys.executable, "-c", WATCHED, *command.split()], cwd=ROOT / "examples", text=True
    )
    assert output.endswith("group is freed\n")
