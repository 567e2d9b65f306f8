"""`top`, what `status` keeps of each attempt, and idle GPUs."""

import os

import pytest

from scratch import eventually

pytestmark = pytest.mark.slow

MIB = 1 << 20
# Two processes, each with 100 MiB of its own.
HUNGRY = """\
    import os, sys, time
    child = os.fork()
    held = os.urandom(1 << 20) * 100
    print("ready")
    while time.process_time() < 0.5 or not os.path.exists("done"):
        pass
    if child:
        os.wait()
        sys.exit(os.environ["OARLOCK_ATTEMPT"] == "1")
"""


def test_top_is_live_and_status_keeps_each_attempt(oarlock, terminal):
    assert oarlock.json("top") == []
    job = oarlock.submit("--max-restarts", 1, oarlock.write("a.py", HUNGRY).name)
    idle = oarlock.submit("-n", 2, "sleep", 600)
    oarlock.until(idle, "running")
    eventually(lambda: oarlock.log(job).count("ready") == 2)
    busy, sleeping = oarlock.json("top")
    assert (busy["id"], busy["name"], sleeping["id"]) == (job, "a", idle)
    (replica,) = busy["replicas"]
    assert (replica["role"], replica["index"], replica["gpus"]) == ("worker", 0, [])
    assert 0 < replica["cpu"] < 2.2
    assert 200 * MIB < replica["memory"] < 240 * MIB
    assert [(one["index"], one["cpu"]) for one in sleeping["replicas"]] == [(0, 0), (1, 0)]

    child = terminal(f"exec oarlock top {job}")
    for _ in range(3):
        child.expect(rf"{job} +worker-0 +\d\.\d\d +2\d\dMi")
    oarlock.write("done", "")
    child.expect_exact("is not running")
    oarlock("wait", job)
    first, second = oarlock.json("status", job)["usage"]
    assert (first["attempt"], second["attempt"], first["role"]) == (1, 2, "worker")
    assert 200 * MIB < first["peak_memory"] < 240 * MIB
    assert 100 * MIB < second["peak_memory"] < 240 * MIB
    assert 1 <= second["cpu_time"] < first["cpu_time"]
    assert "PEAK MEMORY" in oarlock("status", job).stdout


def test_a_job_sees_its_own_gpus_and_is_marked_while_they_idle(oarlock):
    oarlock.configure(
        '[runtimes.local]\ncapacity = { gpu = 3 }\n[options.inspect]\nidle_gpus_after = "1s"'
    )
    cards = oarlock.folder / "cards"
    tool = f"#!/bin/sh\ncase $1 in *utilization*) cat {cards} ;; esac"
    oarlock.write("bin/nvidia-smi", tool).chmod(0o755)
    rows = "0, GPU-a, 97, 2048, 81920\n1, GPU-b, {}, 512, 81920\n2, GPU-c, 0, [N/A], 81920\n"
    cards.write_text(rows.format(0))
    env = {"PATH": f"{oarlock.folder}/bin:{os.environ['PATH']}"}
    job = oarlock.submit("-n", 2, "--gpu", 1, "sleep", 600, env=env)
    eventually(lambda: "idle" in oarlock.client.status(job).reason)
    assert "1 of its 2 GPUs has been idle for over 1s" in oarlock("list").stdout
    assert [one["gpus"] for one in oarlock.json("top", job)[0]["replicas"]] == [
        [{"index": 0, "utilization": 97, "memory": 2048 * MIB, "memory_total": 81920 * MIB}],
        [{"index": 1, "utilization": 0, "memory": 512 * MIB, "memory_total": 81920 * MIB}],
    ]
    assert "97%      2.0Gi/80.0Gi" in oarlock("top").stdout
    cards.write_text(rows.format(55))
    eventually(lambda: not oarlock.client.status(job).reason)
