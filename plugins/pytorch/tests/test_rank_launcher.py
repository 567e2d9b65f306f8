"""Replicas of several processes, with programs that need no torch."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pexpect
import pytest

from oarlock import Job, JobSpec, Replica
from oarlock_pytorch import PyTorch
from savers import SAVER, WRAPPERS
from scratch import BIN, alive, eventually

CLOSED = "RuntimeError('Connection closed by peer')"
HEAD = """\
import os, pathlib, signal, sys, time
rank = int(os.environ["RANK"])
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
def mark(name):
    pathlib.Path(name).touch()
"""


def submit(oarlock, command, processes=2, replicas=1, **keys):
    role = {"command": command, "processes": processes, "replicas": replicas}
    return oarlock.client.submit({"framework": "pytorch", "roles": {"worker": role}, **keys}).id


def run(oarlock, code, **keys):
    """The job once it has ended, and its log."""
    job = submit(oarlock, ["python", "-c", HEAD + code], **keys)
    return oarlock.client.wait(job, 100), oarlock.log(job)


def test_ranks_are_numbered_through_replicas_and_roles(oarlock):
    names = "RANK ROLE_RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE"
    command = "echo " + " ".join(f"${name}" for name in names.split())
    roles = {"master": {"command": command}}
    roles["worker"] = {"command": command, "replicas": 2, "processes": 2}
    job = oarlock.client.submit({"framework": "pytorch", "roles": roles}).id
    assert oarlock.client.wait(job, 100).status == "succeeded"
    assert sorted(oarlock.log(job).splitlines()) == [
        "0 0 5 0 1 0 3",
        "1 1 5 0 2 1 3",
        "2 2 5 1 2 1 3",
        "3 3 5 0 2 2 3",
        "4 4 5 1 2 2 3",
    ]


def test_ranks_are_numbered_again_after_a_resize(oarlock):
    oarlock.configure('[scheduling]\ncooldown = "1h"')  # only `scale` resizes it
    command = "echo $RANK/$WORLD_SIZE; [ $OARLOCK_ATTEMPT = 2 ] || sleep 600"
    role = {"command": command, "processes": 2, "replicas": 1, "min_replicas": 1, "max_replicas": 2}
    job = oarlock.client.submit({"framework": "pytorch", "roles": {"worker": role}}).id
    eventually(lambda: sorted(oarlock.log(job).split()) == ["0/2", "1/2"])
    oarlock("scale", job, 2)
    assert oarlock.client.wait(job, 100).status == "succeeded"
    assert sorted(oarlock.log(job, attempt=2).split()) == [f"{rank}/4" for rank in range(4)]


@pytest.mark.parametrize("program", [["python", "-m", "show"], ["./show.py"]])
def test_arguments_stay_as_they_are(oarlock, program):
    script = f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[1:]))"
    oarlock.write("show.py", script).chmod(0o755)
    arguments = ["--r", "$$", "${local_rank}", "--", "A=1", "", "é\n"]
    job = submit(oarlock, [*program, *arguments])
    oarlock.client.wait(job, 100)
    assert [*map(json.loads, oarlock.log(job).splitlines())] == [arguments] * 2


def test_lines_are_not_torn(oarlock):
    code = """
for _ in range(20):
    for _ in range(100):
        os.write(1 + rank % 2, str(rank).encode() * 100)
        os.sched_yield()
    os.write(1 + rank % 2, b"\\n")
os.write(1, b"end")
"""
    lines = run(oarlock, code, processes=3)[1].splitlines()
    assert sorted(lines) == sorted([str(n) * 10_000 for n in range(3)] * 20 + ["end"] * 3)


def test_an_unfinished_line_shows_while_its_rank_runs(oarlock):
    code = HEAD + "print('\\r50%' if rank else 'name? ', end=''); wait_for('seen')"
    job = submit(oarlock, ["python", "-c", code])
    eventually(lambda: "50%" in oarlock.log(job) and "name? " in oarlock.log(job))
    oarlock.write("seen", "")
    assert oarlock.client.wait(job, 100).status == "succeeded"


@pytest.mark.parametrize(
    ("failure", "verdict"),
    [
        ("raise ValueError('bad batch')", "code 1: ValueError: bad batch (rank 1)"),
        (
            "print('no data'); sys.exit(7)",
            "code 7: rank 1 exited with code 7; its last output was: no data",
        ),
        ("sys.exit(7)", "code 7: rank 1 exited with code 7"),
        ("os.kill(os.getpid(), 9)", "code 1: rank 1 was killed by SIGKILL"),
        ("os.kill(os.getpid(), 15)", "code 143 (SIGTERM): rank 1 was killed by SIGTERM"),
    ],
)
def test_a_crash_stops_the_siblings_and_is_not_buried_by_them(oarlock, failure, verdict):
    code = f"""
def leave(*_):
    print("saving\\n" * 20_000)
    raise KeyError("stopped")
if rank == 0:
    signal.signal(signal.SIGTERM, leave)
    mark("ready")
    wait_for("nothing")
wait_for("ready")
{failure}
"""
    job, log = run(oarlock, code, grace_period="1h")
    assert (job.status, job.reason) == ("failed", f"worker-0 exited with {verdict}")
    assert log.count("saving") == 20_000


def test_a_broken_connection_that_comes_first_is_not_the_cause(oarlock):
    code = f"""
if rank == 0:
    pathlib.Path("partial").write_text(str(os.getpid()))
    os.rename("partial", "pid")
    raise {CLOSED}
wait_for("pid")
while os.path.exists("/proc/" + pathlib.Path("pid").read_text()):
    time.sleep(0.01)
try:
    raise ValueError("bad batch")
finally:
    raise {CLOSED}
"""
    job, _ = run(oarlock, code)
    assert job.reason == "worker-0 exited with code 1: ValueError: bad batch (rank 1)"


def test_a_replica_whose_ranks_are_slow_to_stop_is_still_named(oarlock):
    code = f"""
if rank == 2:
    signal.signal(signal.SIGTERM, lambda *_: mark("stopping"))
    mark("ready")
    wait_for("judged")
elif rank == 3:
    wait_for("ready")
    os.kill(os.getpid(), 9)
else:
    wait_for("stopping")
    raise {CLOSED}
"""
    job = submit(oarlock, ["python", "-c", HEAD + code], replicas=2, grace_period="1h")
    eventually(lambda: "rank 3 was killed by SIGKILL" in oarlock.client.status(job).reason)
    oarlock.write("judged", "")
    assert oarlock.client.wait(job, 100).reason.startswith("worker-1 ")


def test_a_sibling_that_ignores_term_is_killed_after_the_grace_period(oarlock):
    code = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
mark(str(rank))
wait_for("0" if rank else "nothing")
sys.exit(3)
"""
    job, _ = run(oarlock, code, grace_period=1)
    assert job.reason == "worker-0 exited with code 3: rank 1 exited with code 3"


@pytest.mark.parametrize(
    ("failure", "fatal", "attempts"),
    [("sys.exit(42)", 42, 1), ("os.kill(os.getpid(), 9)", 137, 1), ("sys.exit(3)", 143, 2)],
)
def test_fatal_exit_codes_match_only_a_ranks_own_end(oarlock, failure, fatal, attempts):
    keys = {"fatal_exit_codes": [fatal], "max_restarts": 1, "restart_backoff": 0}
    job, _ = run(oarlock, f"{failure} if rank else wait_for('nothing')", **keys)
    assert (job.status, job.attempt) == ("failed", attempts)


def test_a_missing_program_is_named(oarlock):
    job = oarlock.client.wait(submit(oarlock, ["./absent"]), 100)
    assert re.search("code 127.* cannot run ./absent: No such file", job.reason)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_rank_gets_term_once_and_saves(oarlock, wrapper):
    job = submit(oarlock, WRAPPERS[wrapper], env={"SAVER": SAVER}, grace_period="1h")
    eventually(lambda: oarlock.log(job).count("up") == 2)
    oarlock("stop", job)
    assert oarlock.log(job).count("saved after 1 TERM") == 2, oarlock.log(job)


def test_ranks_that_never_meet_are_warned_of(oarlock):
    [warning] = run(oarlock, "")[0].warnings
    assert "never formed one process group" in warning


def test_standard_input_reaches_the_ranks(oarlock):
    command = ("run", "-i", "--processes", 2, "--", "sh", "-c", '[ "$RANK" = 0 ] || cat')
    assert "typed" in oarlock(*command, input="typed\n").stdout


def test_ranks_have_the_terminal(oarlock):
    code = HEAD + "if rank: raise ValueError(input(f'{os.isatty(1)}? '))"
    arguments = ["run", "-i", "--name", "job", "--processes", "2", "--", "python", "-c", code]
    with pexpect.spawn(str(BIN / "oarlock"), arguments, encoding="utf-8", timeout=100) as terminal:
        terminal.expect_exact("True? ")
        terminal.sendline("typed")
        terminal.expect(pexpect.EOF)
    assert oarlock.client.status("job").reason.endswith("ValueError: typed (rank 1)")


@pytest.fixture
def start(tmp_path):
    """Starts a replica as a runtime would that has no files, no start-up code and no supervisor."""
    started = []

    def start(command, **env):
        roles = {"worker": {"command": command, "processes": 2}}
        spec = JobSpec.model_validate({"framework": "pytorch", "roles": roles, "grace_period": 600})
        job = Job(id="j", spec=spec, attempt=1, sizes={"worker": 1}, folder=Path())
        replica = Replica(
            role="worker", index=0, rank=0, host="h", ports={"rendezvous": 7}, job=job
        )
        framework = PyTorch(SimpleNamespace(capabilities=()), None)
        peers = {"master": [], "worker": [replica]}
        assert not framework.replica_files(replica)
        env |= framework.default_environment(replica, peers) | framework.environment(replica, peers)
        env |= {"PATH": f"{BIN}:{os.defpath}", "TMPDIR": str(tmp_path)}
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        started.append(
            subprocess.Popen(framework.command(replica), env=env, cwd=tmp_path, **options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_the_launcher_needs_nothing_of_the_runtime(start, tmp_path):
    (tmp_path / "ctypes.py").write_text("raise SystemExit('the project stood in for a module')")
    script = 'echo $RANK $OMP_NUM_THREADS $OARLOCK_RANK_LAUNCHER; touch "$TORCHELASTIC_ERROR_FILE"'
    replica = start(script)
    assert sorted(replica.stdout) == ["0 1\n", "1 1\n"]
    assert replica.wait() == 0
    assert os.listdir(tmp_path) == ["ctypes.py"]


def test_a_setting_for_torchrun_in_the_image_is_not_ignored_in_silence(start):
    [line] = start("true", PET_TEE="3").stdout
    assert "PET_TEE is for torchrun" in line


@pytest.mark.parametrize("wrapper", ["alone", "then another command"])
def test_term_for_the_replicas_group_reaches_each_rank_once_and_is_no_success(start, wrapper):
    replica = start(WRAPPERS[wrapper], SAVER=SAVER)
    assert [replica.stdout.readline() for _ in range(2)] == ["up\n"] * 2
    os.killpg(replica.pid, signal.SIGTERM)
    assert replica.stdout.read() == "saved after 1 TERM\n" * 2
    assert replica.wait() == 143


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_other_signals_are_passed_on(start, number):
    code = f"signal.signal({number}, lambda n, _: sys.exit(print(n))); print(flush=True)\n"
    replica = start(["python", "-c", HEAD + code + "wait_for('nothing')"])
    assert [replica.stdout.readline() for _ in range(2)] == ["\n"] * 2
    replica.send_signal(number)
    assert replica.stdout.read() == f"{number}\n" * 2
    assert replica.wait() == 128 + number


def test_what_the_ranks_leave_behind_is_ended(start):
    replica = start("setsid sleep 600 & echo $!")
    pids = [*map(int, replica.stdout)]
    assert (replica.wait(), [*map(alive, pids)]) == (0, [False, False])


def test_ranks_die_with_their_launcher(start):
    replica = start("echo $$; exec sleep 600")
    pids = [int(replica.stdout.readline()) for _ in range(2)]
    replica.kill()
    eventually(lambda: not any(map(alive, pids)))
