"""Restarts inside an allocation, and the verdicts of jobs that Slurm ends."""

import re
import shutil
import time

import pytest

from scratch import eventually
from slurm_lab import processes, run

# worker-1 fails until the attempt in $1, once the file in $0 exists. Its peer only waits.
FLAKY = """
echo "attempt $OARLOCK_ATTEMPT after $TORCHELASTIC_RESTART_COUNT in $OARLOCK_SLURM_JOB_ID"
until [ -e "$0" ]; do sleep 0.05; done
[ "$OARLOCK_ATTEMPT" -lt "$1" ] || { touch "$0.$RANK"; exec $2; }
[ "$RANK" = 0 ] && exec sleep 600
printf 'Traceback (most recent call last):\\nValueError: bad batch\\n'; exit 4
"""
# Slurm may signal `sleep` before the shell, which must then still be there for its own signal.
SAVER = """
trap 'echo $OARLOCK_ATTEMPT >>"$OARLOCK_OUTPUT_DIR/saved"; exit 0' TERM
[ "$OARLOCK_ATTEMPT" = 1 ] || exec cat "$OARLOCK_OUTPUT_DIR/saved"
echo up; while :; do sleep 600 & wait; done
"""


def flaky(lab, good_attempt, then="true", **keys):
    command = ["sh", "-c", FLAKY, str(lab.shared / "go"), str(good_attempt), then]
    job = lab.submit(command, role={"replicas": 2}, framework="pytorch", **keys)
    eventually(lambda: lab.oarlock.log(job).count("attempt 1") == 2)
    return job


@pytest.mark.both
def test_a_gang_restarts_with_nothing_alive_on_the_laptop_or_the_login_node(oarlock, lab):
    job = flaky(lab, 4, max_restarts=3)
    slurm_id = lab.slurm_id(job)
    lab.close_the_laptop()
    with lab.without("login"):
        (lab.shared / "go").touch()
        eventually(lambda: not run("squeue", "-h"))
    info = oarlock.client.wait(job)
    assert (info.status, info.attempt, info.restarts) == ("succeeded", 4, 3)
    cause = "worker-1 exited with code 4: ValueError: bad batch"
    assert lab.reasons(job)[:3] == [f"{cause} [max_restarts: {n} of 3]" for n in (1, 2, 3)]
    for n in range(1, 5):
        log = oarlock.log(job, attempt=n, replica="worker-0")
        assert log == f"attempt {n} after {n - 1} in {slurm_id}\n"


@pytest.mark.parametrize(
    ("keys", "attempts", "why"),
    [
        ({"max_restarts": 1}, 2, "max_restarts (1) used up"),
        ({"max_restarts": 5, "fatal_exit_codes": [4]}, 1, "not retried: a fatal error"),
    ],
)
def test_the_agent_restarts_no_more_often_than_the_host_would(oarlock, lab, keys, attempts, why):
    job = flaky(lab, 3, **keys)
    lab.close_the_laptop()
    (lab.shared / "go").touch()
    eventually(lambda: not run("squeue", "-h"))
    assert len([*lab.folder.glob("jobs/*/allocation-*/attempt-*")]) == attempts
    info = oarlock.client.wait(job)
    assert info.reason == f"worker-1 exited with code 4: ValueError: bad batch [{why}]"
    assert info.attempt == attempts


@pytest.mark.parametrize(("then", "status"), [("true", "succeeded"), ("sleep 600", "terminated")])
def test_a_late_stop_keeps_the_attempts_that_nobody_saw(oarlock, lab, then, status):
    job = flaky(lab, 3, then, max_restarts=5)
    lab.close_the_laptop()
    (lab.shared / "go").touch()
    eventually(lambda: len([*lab.shared.glob("go.*")]) == 2)
    eventually(lambda: then != "true" or not run("squeue", "-h"))
    info = oarlock.client.stop(job)
    assert (info.status, info.attempt) == (status, 3)
    assert "attempt 3" in oarlock.log(job)
    assert not processes("sleep 600")


def test_a_stop_while_the_login_node_is_down_loses_no_success(oarlock, lab):
    job = flaky(lab, 3, max_restarts=5)
    lab.close_the_laptop()
    with lab.without("login"):
        (lab.shared / "go").touch()
        eventually(lambda: not run("squeue", "-h"))
        oarlock.client.stop(job, wait=False)
        eventually(lambda: "cannot reach lab-login" in oarlock("status", job).stdout)
    info = oarlock.client.wait(job)
    assert (info.status, info.attempt) == ("succeeded", 3)


def test_a_late_eviction_runs_no_attempt_again(oarlock, lab):
    lab.configure("[queues.q]\nmax = { jobs = 1 }\npreemption = true")
    job = flaky(lab, 3, max_restarts=5, queue="q")
    lab.close_the_laptop()
    with lab.without("login"):
        (lab.shared / "go").touch()
        eventually(lambda: not run("squeue", "-h"))
        urgent = lab.submit("true", queue="q", priority=9)
        oarlock.until(job, "terminating")
    info = oarlock.client.wait(job)
    assert (info.status, info.attempt, info.restarts) == ("succeeded", 3, 2)
    assert oarlock.client.wait(urgent).status == "succeeded"


@pytest.mark.parametrize("verb", ["suspend", "stop"])
def test_a_stop_that_was_decided_but_came_late_loses_no_attempt(oarlock, lab, verb):
    job = flaky(lab, 3, max_restarts=5)
    [folder] = lab.folder.glob("jobs/*/allocation-*")
    [agent] = [one for one in processes("-IS", "agent.zip") if one.cmdline()[-1].endswith(".zip")]
    agent.suspend()
    getattr(oarlock.client, verb)(job, wait=False)
    eventually((folder / "stop").exists)
    lab.close_the_laptop()
    (folder / "stop").unlink()  # as if the controller had died just before it wrote this
    agent.resume()
    (lab.shared / "go").touch()
    eventually(lambda: not run("squeue", "-h"))
    oarlock("list")  # which starts a controller
    info = oarlock.until(job, "succeeded")
    assert (info.attempt, info.restarts) == (3, 2)
    assert "attempt 3" in oarlock.log(job)


def test_time_after_a_preemption_that_nobody_saw_is_not_running_time(oarlock, lab):
    job = lab.submit(SAVER, timeout=15, slurm={"partition": "spot"})
    eventually(lambda: oarlock.log(job))
    over_at = time.monotonic() + 16
    lab.close_the_laptop()
    with lab.full():
        eventually(lambda: time.monotonic() > over_at)
    assert (oarlock.client.wait(job).status, oarlock.log(job)) == ("succeeded", "1\n")


def test_a_renamed_job_that_prints_without_end_is_followed_and_stopped(oarlock, lab):
    oarlock.configure(f'log_max_size = "8Mi"\n{(oarlock.home / "config.toml").read_text()}')
    job = lab.submit("yes")
    oarlock.until(job, "running")
    run("scontrol", "update", f"job={lab.slurm_id(job)}", "name=other")
    oarlock("stop", job, timeout=60)
    assert lab.reasons(job) == ["stopped on request"]


def test_a_job_is_stopped_where_nothing_can_be_written(oarlock, lab):
    job = lab.submit("sleep 600")
    oarlock.until(job, "running")
    [folder] = lab.folder.glob("jobs/*/allocation-*")
    folder.chmod(0o500)
    assert oarlock.client.stop(job).status == "terminated"
    assert not processes("sleep 600")
    shutil.rmtree(folder)


def test_a_warning_signal_reaches_the_script(oarlock, lab):
    job = lab.submit("trap 'echo warned' USR1; echo up; while :; do sleep 0.1; done 2>/dev/null")
    eventually(lambda: oarlock.log(job))
    run("scancel", "--signal=USR1", lab.slurm_id(job))
    eventually(lambda: "warned" in oarlock.log(job))
    assert oarlock.client.stop(job).attempt == 1


def test_a_stop_during_the_pause_before_a_restart_frees_the_allocation(oarlock, lab):
    job = flaky(lab, 2, max_restarts=1, restart_backoff="1h")
    (lab.shared / "go").touch()
    oarlock.until(job, "pending", attempt=2)
    assert oarlock.client.stop(job).status == "terminated"
    assert not [*lab.shared.glob("go.*")]


def test_a_stalled_gang_restarts_in_its_allocation(oarlock, lab):
    script = 'echo $OARLOCK_SLURM_JOB_ID; [ "$OARLOCK_ATTEMPT" = 2 ] || sleep 600'
    job = lab.finish(script, stall_timeout=3, max_restarts=1)
    assert (job.status, lab.reasons(job.id)[0][:7]) == ("succeeded", "stalled")
    assert oarlock.log(job.id, attempt=1) == oarlock.log(job.id, attempt=2)


def test_a_gang_goes_on_without_a_replica_that_its_framework_can_spare(lab):
    script = '[ "$OARLOCK_INDEX" = 0 ] || exit 1; sleep 1'
    keys = {"framework": "spare", "role": {"replicas": 2}}
    source = """
        import oarlock
        class Spare(oarlock.ReplicatedJob):
            framework = "spare"
            def tolerates(self, job, failed, replicas):
                return True
            def succeeded(self, job, replicas):
                return replicas[0].status == "succeeded"
        oarlock_jobs = oarlock.hookimpl(lambda: [Spare])
        """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", lab.oarlock.install("spare", source)["PYTHONPATH"])
        job = lab.finish(script, **keys)
    assert (job.status, [r.status for r in job.replicas]) == ("succeeded", ["succeeded", "failed"])


@pytest.mark.both
def test_running_out_of_memory(lab):
    hog = ["python3", "-c", "data = b'x' * (600 << 20)"]
    job = lab.finish(hog, role={"resources": {"memory": "200Mi"}})
    assert re.fullmatch(r"worker-0 exited with code 137 \(SIGKILL\), out of memory", job.reason)


def test_the_timeout_counts_over_attempts_that_nobody_saw(oarlock, lab):
    job = lab.submit("echo up; sleep 3; exit 1", timeout=8, max_restarts=9)
    eventually(lambda: oarlock.log(job))
    lab.close_the_laptop()
    eventually(lambda: not run("squeue", "-h"))
    info = oarlock.client.wait(job)
    assert (info.reason.partition(" [")[0], info.attempt) == (
        "timed out: it ran for its timeout of 8s",
        3,
    )


@pytest.mark.both
@pytest.mark.parametrize("state", ["running", "pending"])
def test_someones_scancel_is_final_even_if_the_script_exits_cleanly(oarlock, lab, state):
    held = {"sbatch": ["--hold"]} if state == "pending" else {}
    job = lab.submit(SAVER, max_restarts=3, slurm=held)
    eventually(lambda: held or oarlock.log(job))
    run("scancel", slurm_id := lab.slurm_id(job))
    info = oarlock.client.wait(job)
    assert (info.status, info.attempt) == ("failed", 1)
    assert re.match(f"Slurm job {slurm_id} .*cancelled", info.reason)


@pytest.mark.both
def test_a_preempted_job_saves_and_is_submitted_again(oarlock, lab):
    job = lab.submit(SAVER, slurm={"partition": "spot"})
    eventually(lambda: oarlock.log(job))
    with lab.full():
        oarlock.until(job, "pending", attempt=2)
    info = oarlock.client.wait(job)
    assert (info.status, oarlock.log(job)) == ("succeeded", "1\n")
    assert re.fullmatch(
        r"Slurm job \d+ was preempted \[max_disruptions: 1 of 3\]", lab.reasons(job)[0]
    )


def test_a_job_that_an_administrator_requeues_runs_no_attempt_twice(oarlock, lab):
    job = lab.submit(SAVER)
    eventually(lambda: oarlock.log(job))
    run("scontrol", "update", f"job={lab.slurm_id(job)}", "requeue=1")
    run("scontrol", "requeue", lab.slurm_id(job))
    assert (oarlock.client.wait(job).attempt, oarlock.log(job)) == (2, "1\n")
    assert "was requeued by Slurm [max_disruptions" in lab.reasons(job)[0]


def test_at_the_partitions_time_limit_a_job_goes_on_only_if_it_has_a_timeout(oarlock, lab):
    longer = lab.submit(SAVER, timeout="1h", slurm={"partition": "short"}, grace_period=60)
    endless = lab.submit(SAVER, slurm={"partition": "short"}, max_restarts=3)
    info = oarlock.client.wait(longer)
    assert (info.status, info.restarts, oarlock.log(longer)) == ("succeeded", 0, "1\n")
    assert "goes on in a further allocation" in lab.reasons(longer)[0]
    info = oarlock.client.wait(endless)
    assert (info.status, info.attempt) == ("failed", 1)
    assert "reached its time limit; with a timeout" in info.reason
