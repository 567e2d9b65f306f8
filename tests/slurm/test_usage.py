"""Usage on Slurm, by the agent's times."""

import pytest

from scratch import eventually
from slurm_lab import run

TIMED = """
date +%s.%N >>"$0.times"; until [ -e "$0" ]; do sleep 0.05; done
date +%s.%N >>"$0.times"; [ "$OARLOCK_ATTEMPT" = 3 ]
"""


def test_restarts_that_nobody_saw_count_and_the_wait_for_an_allocation_does_not(oarlock, lab):
    times = lab.shared / "go.times"
    with lab.full():
        command = ["sh", "-c", TIMED, str(lab.shared / "go")]
        job = lab.submit(command, role={"resources": {"cpu": 2}}, max_restarts=2, restart_backoff=1)
        lab.slurm_id(job)
        assert oarlock.json("usage") == []
    eventually(times.exists)
    lab.close_the_laptop()
    (lab.shared / "go").touch()
    eventually(lambda: not run("squeue", "-h"))
    [total] = oarlock.json("usage")
    assert oarlock.client.wait(job).attempt == 3
    attempts = [oarlock.client.attempts(job)[n].replicas[0] for n in range(3)]
    ran = sum(replica.finished_at - replica.started_at for replica in attempts)
    first, *_, last = map(float, times.read_text().split())
    span = attempts[-1].finished_at - attempts[0].started_at
    assert span >= last - first - 0.5
    # The pauses were 1 and 2 seconds, and starting each attempt takes a moment more.
    assert ran + 2.5 <= total["cpu_hours"] * 3600 / 2 <= span + 0.5
    assert oarlock.json("usage") == [pytest.approx(total)]
