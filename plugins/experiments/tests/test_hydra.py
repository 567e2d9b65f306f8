"""`hydra/launcher=oarlock`, with real Hydra."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from oarlock_experiments._functions.keywords import KEYWORDS
from scratch import ROOT, eventually
from serving import server as server

pytestmark = pytest.mark.slow

TRAIN = """
import json, os, time
import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("twice", lambda number: 2 * number)

@hydra.main(version_base=None)
def train(config):
    time.sleep(config.get("sleep", 0))
    data = open(hydra.utils.to_absolute_path("data.txt")).read()
    with open("model.txt", "w") as file:
        file.write(f"{data} {config.lr} {os.environ['NOTE']} {HydraConfig.get().job.id}")
    return 1 / config.lr + config.double

def spy(launch):
    def spied(*args, **keywords):
        returned = launch(*args, **keywords)
        seen = [[r.status.name, r.cfg.lr, repr(r._return_value), r.working_dir] for r in returned]
        json.dump(seen, open("returned.json", "w"))
        return returned
    return spied

launcher = Plugins.instance().class_name_to_class["hydra_plugins.oarlock_launcher.OarlockLauncher"]
launcher.launch = spy(launcher.launch)
train()
"""
SWEEP = [sys.executable, "train.py", "-m", "hydra/launcher=oarlock"]


def python_with_only_hydra(folder):
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for name in ("antlr4", "hydra", "omegaconf", "packaging", "yaml"):
        (packages / name).symlink_to(*importlib.util.find_spec(name).submodule_search_locations)
    return folder / "bin/python"


def test_the_example_runs(oarlock):
    shutil.copytree(ROOT / "examples/hydra", oarlock.folder, dirs_exist_ok=True)
    printed = subprocess.check_output([*SWEEP, "lr=0.1,0.01"], text=True)
    jobs = oarlock.client.jobs("train")
    assert [job.status for job in jobs] == ["succeeded"] * 2
    assert f"#1 : lr=0.01 ({jobs[1].id})" in printed
    [folder] = oarlock.folder.glob("multirun/*/*")
    assert "lr 0.01: loss 1.19" in (folder / "1/train.log").read_text()
    assert "lr 0.01: loss 1.19" in oarlock.log(jobs[1].id)


@pytest.mark.parametrize("remote", [False, True], ids=["local", "server"])
def test_values_failures_and_files_reach_the_sweeper(oarlock, server, remote):
    oarlock.configure("queues.small.max = { cpu = 1 }")
    oarlock.write("train.py", TRAIN)
    oarlock.write("data.txt", "data")
    laptop = {"OARLOCK_HOME": str(oarlock.folder.parent / "laptop")}
    env = {**os.environ, **(server.start().env | laptop if remote else {})}
    keys = ["queue=small", "cpu=500m", "max_parallel=2", "env={NOTE:hello}"]
    keys += [f"python='{python_with_only_hydra(oarlock.folder.parent / 'bare')}'"] if remote else []
    command = [*SWEEP, "+lr=0,4", "+double='${twice:${lr}}'", "hydra.job.chdir=true"]
    command += [f"hydra.launcher.{key}" for key in keys]
    result = subprocess.run(command, env=env, capture_output=True, text=True)

    assert result.returncode == 1
    for part in ("Error executing job with overrides: ['+lr=0'", "in train", "ZeroDivisionError"):
        assert part in result.stderr
    [folder] = oarlock.folder.glob("multirun/*/*")
    bad, good = json.loads(Path("returned.json").read_text())
    assert bad[:3] == ["FAILED", 0, "ZeroDivisionError('division by zero')"]
    assert (*good[:3], Path(good[3]).absolute()) == ("COMPLETED", 4, "8.25", folder / "1")
    jobs = oarlock.client.jobs("train")
    assert [(job.status, job.queue) for job in jobs] == [
        ("failed", "small"),
        ("succeeded", "small"),
    ]
    assert oarlock.client.sweep("train").max_parallel == 2
    for number, lr in enumerate([0, 4]):
        assert (folder / f"{number}/model.txt").read_text() == f"data {lr} hello {jobs[number].id}"
        assert (folder / f"{number}/.hydra/config.yaml").exists()


def test_ctrl_c_stops_the_jobs(oarlock):
    oarlock.write("train.py", TRAIN)
    with subprocess.Popen([*SWEEP, "+sleep=600,601", "hydra.launcher.max_parallel=1"]) as process:
        eventually(lambda: oarlock.client.list(statuses=["running"]))
        process.send_signal(signal.SIGINT)
    assert [job.status for job in oarlock.client.list()] == ["terminated"] * 2


def test_hydra_starts_without_oarlock_and_offers_every_keyword():
    code = """if True:
        import json, sys, hydra
        with hydra.initialize(version_base=None):
            config = hydra.compose(overrides=["hydra/launcher=oarlock"], return_hydra_config=True)
        print(json.dumps([[*config.hydra.launcher], [*sys.modules]]))
    """
    keys, modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert set(keys) == {"_target_", *KEYWORDS}
    assert [name for name in modules if name.startswith(("oarlock", "cloudpickle"))] == []
