"""Collective training with real Paddle."""

import json
import re

import pytest

from scratch import ROOT

pytestmark = pytest.mark.frameworks

EXAMPLE = ROOT / "examples" / "paddle"
RESULT = re.compile(r"rank (\d+) of (\d+): final loss (\S+), weights (\w+)")


@pytest.fixture(autouse=True)
def _keep_the_checkout_clean(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def assert_two_ranks_converged_together(output):
    ranks, sizes, losses, digests = zip(*sorted(RESULT.findall(output)), strict=True)
    assert (ranks, sizes) == (("0", "1"), ("2", "2"))
    assert max(map(float, losses)) < 0.001
    assert digests[0] == digests[1]


def test_every_rank_ends_with_the_same_converged_weights(oarlock):
    assert_two_ranks_converged_together(oarlock("run", EXAMPLE / "job.toml").stdout)


def test_one_replica_may_be_the_launcher(oarlock):
    # Left to itself, it would wait for a second machine.
    launch = ["python", "-m", "paddle.distributed.launch", "--nnodes=2", "--nproc_per_node=2"]
    oarlock("run", "-f", "paddle", "--name", "launch", "--", *launch, EXAMPLE / "train.py")
    logs = oarlock.home / oarlock.client.status("launch").output_dir / "log"
    assert_two_ranks_converged_together("".join(p.read_text() for p in logs.glob("workerlog.*")))
    assert list(oarlock.folder.iterdir()) == []


def test_launchers_hidden_in_a_script_fail_with_the_fix(oarlock):
    oarlock.write("start.sh", f"python -m paddle.distributed.launch '{EXAMPLE / 'train.py'}'")
    result = oarlock("run", "-f", "paddle", "-n", 2, "--", "sh", "start.sh", status=1)
    assert "code 1: the Paddle launcher works only in a job of one replica" in result.stderr


@pytest.mark.parametrize(
    ("crash", "verdict"),
    [
        ('raise ValueError("bad batch")', "exited with code 1: ValueError: bad batch"),
        ("ctypes.string_at(0)", "was killed by SIGSEGV (exit code 139): FatalError: `Segmentation"),
    ],
    ids=["exception", "segfault"],
)
def test_a_crashing_rank_is_named(oarlock, crash, verdict):
    oarlock.write(
        "train.py",
        f"""
        import ctypes, resource
        import paddle, paddle.distributed as dist

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        dist.init_parallel_env()
        while True:
            dist.all_reduce(paddle.ones([4]))
            if dist.get_rank() == 1:
                {crash}
        """,
    )
    result = oarlock("run", "-f", "paddle", "-n", 2, "--", "python", "train.py", status=1)
    assert f"worker-1 {verdict}" in result.stderr


def test_a_replica_gets_what_the_launcher_would_give_it(oarlock):
    oarlock.write("show.py", "import json, os; print(json.dumps({**os.environ}))")
    launch = ["python", "-m", "paddle.distributed.launch", "--nproc_per_node=2", "show.py"]
    oarlock("run", "-f", "paddle", "--name", "launch", "--", *launch)
    logs = oarlock.home / oarlock.client.status("launch").output_dir / "log"
    real = json.loads((logs / "workerlog.1").read_text())
    oarlock("run", "-f", "paddle", "--name", "plain", "-n", 2, "--", "python", "show.py")
    plain = json.loads(oarlock.log("plain", replica="worker-1"))

    # One is Oarlock's setting for the launcher, and one a file for variables too long to pass.
    left_out = {"PADDLE_IPS", "PADDLE_BACKUP_ENV_PATH"}
    given = {name for name in real if name.startswith("PADDLE_")} - left_out
    assert "PADDLE_RANK_IN_NODE" in given
    assert given <= plain.keys()
    same = ["PADDLE_GLOBAL_RANK", "PADDLE_GLOBAL_SIZE", "PADDLE_AUTO_CLUSTER"]
    assert [plain[name] for name in same] == [real[name] for name in same]
    # Each replica is a node of one process.
    own = ["PADDLE_NNODES", "PADDLE_LOCAL_SIZE", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"]
    assert [plain[name] for name in own] == ["2", "1", "0", "0"]


OPTIMIZER = "paddle.optimizer.SGD(parameters=paddle.nn.Linear(1, 1).parameters())"


@pytest.mark.parametrize(
    ("command", "code", "warned"),
    [
        ("python train.py", "pass", True),
        ("sh start.sh", OPTIMIZER, True),
        ("sh start.sh", OPTIMIZER.replace("SGD", "AdamW"), True),
        ("python train.py", f"dist.fleet.init(is_collective=True); {OPTIMIZER}", False),
        ("python train.py", "dist.init_parallel_env(); dist.barrier(); os._exit(0)", False),
    ],
    ids=["imports", "trains", "AdamW", "fleet", "abrupt exit"],
)
def test_ranks_that_never_meet_are_warned_of(oarlock, command, code, warned):
    oarlock.write("train.py", f"import os, paddle, paddle.distributed as dist\n{code}")
    oarlock.write("start.sh", "python train.py")
    oarlock("run", "-f", "paddle", "--name", "job", "-n", 2, "--", *command.split())
    warnings = oarlock.client.status("job").warnings
    assert ["process group" in warning for warning in warnings] == [True] * warned
