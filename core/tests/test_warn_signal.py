"""`warn_signal`, on real processes."""

import pytest

from scratch import eventually

pytestmark = pytest.mark.slow

# Its forked child stands for a data loader's worker.
SAVER = """\
    import os, signal, sys, time
    def save(*_):
        time.sleep(0.5)
        os.write(1, b"saved by %s\\n" % (b"a rank" if child else b"a worker"))
        if sys.argv[1:]:
            sys.exit(0)
    signal.signal(signal.SIGUSR1, save)
    child = os.fork()
    os.write(1, b"ready\\n" * bool(child))
    time.sleep(600)
"""


@pytest.mark.parametrize(
    "launcher", ["python", pytest.param("torchrun", marks=pytest.mark.frameworks)]
)
def test_it_passes_shells_and_launchers_on_its_way_to_the_ranks(oarlock, launcher):
    oarlock.write("train.py", SAVER)
    # The workers outlive their ranks, and the signal is sent again meanwhile.
    script = f"trap 'sleep 2' EXIT; {launcher} train.py exit; echo the shell lived"
    flags = ("--processes", 2, "--timeout", "1h", "--warn-before", "3598s")
    done = oarlock("run", *flags, "--warn-signal", "sigusr1", "--", "bash", "-c", script)
    assert done.stdout.count("saved by a rank") == 2
    assert "a worker" not in done.stdout
    assert "the shell lived" in done.stdout
    assert "it ended after USR1 warned of its timeout" in done.stderr


def test_a_shell_with_a_trap_does_not_cut_the_checkpoint_short(oarlock):
    oarlock.write("train.py", SAVER)
    script = "trap 'echo trapped' USR1; python train.py exit & wait"
    job = oarlock.submit("--warn-signal", "USR1", "--grace-period", "1h", "--", "sh", "-c", script)
    eventually(lambda: oarlock.log(job))
    oarlock("suspend", job)
    assert oarlock.log(job) == "ready\nsaved by a rank\n"


def test_it_comes_first_in_a_preemption_and_a_suspension_but_not_in_a_stop(oarlock):
    oarlock.configure("[queues.default]\nmax = { jobs = 1 }\npreemption = true")
    flags = ("--warn-signal", "USR1", "--grace-period", "1h")
    job = oarlock.submit(*flags, oarlock.write("train.py", SAVER).name, "exit")

    def started(attempt):
        oarlock.until(job, "running", attempt)
        eventually(lambda: oarlock.log(job))

    started(1)
    oarlock("run", "--priority", "high", "true")
    started(2)
    oarlock("suspend", job)
    oarlock("resume", job)
    started(3)
    oarlock("stop", job)
    logs = [oarlock.log(job, attempt=number) for number in (1, 2, 3)]
    assert logs == ["ready\nsaved by a rank\n"] * 2 + ["ready\n"]


def test_term_follows_for_a_script_that_goes_on_or_has_no_handler(oarlock):
    flags = ("--warn-signal", "USR1", "--grace-period")
    stays = oarlock.submit(*flags, "4s", oarlock.write("train.py", SAVER).name)
    deaf = oarlock.submit(*flags, "1h", "--", "sh", "-c", "echo ready; exec sleep 600")
    eventually(lambda: oarlock.log(stays) and oarlock.log(deaf))
    oarlock("suspend", stays, deaf)
    assert oarlock.log(stays) == "ready\nsaved by a rank\n"
    assert "no process handles the warn_signal USR1" in oarlock.log(deaf)
    for job in (stays, deaf):
        assert oarlock.client.status(job).replicas[0].signal == "SIGTERM"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--warn-signal TERM", "use USR1 or USR2"),
        ("--warn-signal USR3", "is not a signal to warn with"),
        ("--warn-before 1m", "needs a signal to send"),
        ("--warn-signal USR1 --warn-before 2m --timeout 1m", "shorter than the timeout of 1m"),
    ],
)
def test_a_request_that_cannot_work_is_refused(oarlock, flags, words):
    assert words in oarlock("submit", *flags.split(), "true", status=2).stderr
    assert oarlock.json("list") == []
