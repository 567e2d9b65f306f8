"""Collective training with real Paddle."""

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
