"""Looking inside real pods, giving them input, and warning them."""

import contextlib
import hashlib
import random
import shutil
import subprocess

import pexpect

from oarlock_inspect._session_client import SessionProcess
from oarlock_kubernetes import _streams
from scratch import BIN, eventually

UNPRIVILEGED = {
    "runAsNonRoot": True,
    "runAsUser": 1234,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
PATCH = {"spec": {"containers": [{"name": "main", "securityContext": UNPRIVILEGED}]}}
DATA = random.Random(0).randbytes(3 << 20)
DIGEST = hashlib.sha256(DATA).hexdigest()

# Rank 0 prints until it is told to stop, so that the stall comes when the test is ready for it.
TRAIN = """\
import os, threading, time
def tick():
    while not os.path.exists("quiet"):
        print("tick"); time.sleep(1)
if os.environ["RANK"] == "0":
    threading.Thread(target=tick, daemon=True).start()
import torch, torch.distributed as dist
def read_next_shard():
    print("reading"); time.sleep(600)
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    answer = 41
    print("pausing"); breakpoint()
    read_next_shard()
dist.all_reduce(torch.ones(1))
"""

# It counts its warnings, and forks as a data loader does.
SAVER = """\
import os, signal, sys, time
def save(*_):
    print("saved by", who); time.sleep(1); sys.exit(0)
who = "the parent"
signal.signal(signal.SIGUSR1, save)
if os.fork():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    print("up")
else:
    who = "a worker"
time.sleep(600)
"""

FORKED = """\
import os, signal, sys, time
early = "torch" in sys.modules
import torch, torch.distributed as dist
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned\\n") and os._exit(0))
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
os.write(1, f"preloaded {early}, total {total.item()}\\n".encode()); time.sleep(600)
"""


def on_a_terminal(*args):
    child = pexpect.spawn(
        str(BIN / "oarlock"), [*args], dimensions=(31, 91), encoding="utf-8", timeout=60
    )
    return contextlib.closing(child)


def status_of(child):
    child.expect(pexpect.EOF)
    return child.wait()


def test_the_rank_that_hangs_is_named_in_unprivileged_pods(oarlock, lab):
    script = oarlock.write("train.py", TRAIN)
    keys = {"framework": "pytorch", "stall_timeout": 6, "working_dir": str(script.parent)}
    job = lab.submit("python train.py", 2, options={"kubernetes": {"pod_patch": PATCH}}, **keys)
    eventually(lambda: "pausing" in oarlock.log(job), 120)

    report = oarlock.json("stack", job)
    assert report["verdict"].startswith("worker-1 waits in breakpoint() at train.py:1")
    (usage,) = oarlock.json("top", job)
    assert [row["memory"] > 50 << 20 for row in usage["replicas"]] == [True, True]
    assert "42" in oarlock("attach", job, input="p answer + 1\ncontinue\n").stdout
    eventually(lambda: "reading" in oarlock.log(job))

    oarlock("exec", job, "--", "touch", "quiet")
    info = lab.wait(job)
    assert (
        "worker-1 is at train.py:9 in read_next_shard; the other waits in all_reduce" in info.reason
    )
    (used,) = oarlock.json("status", job)["usage"]
    assert used["replicas"] == 2  # though they were stopped
    assert (used["cpu_time"] > 1, 50 << 20 < used["peak_memory"] < 1 << 30) == (True, True)


def test_commands_run_in_an_image_with_only_busybox(oarlock, lab, tmp_path, monkeypatch):
    tools = tmp_path / "bin"
    tools.mkdir()
    subprocess.run([shutil.copy("/bin/busybox", tools), "--install", tools], check=True)
    volumes = [{"path": "/bin", "host_path": str(tools)}, {"path": "/usr"}]
    # It writes and reads a large file, which is no part of its memory.
    command = """cd $OARLOCK_OUTPUT_DIR; head -c 100000000 /dev/zero >big; cat big >/dev/null
        trap 'rm big; echo warned; exit' USR1; echo up; sleep 600 & wait"""
    options = {"kubernetes": {"pod_patch": PATCH, "volumes": volumes}}
    job = lab.submit(command, options=options, env={"PATH": "/bin"}, warn_signal="USR1")
    eventually(lambda: oarlock.log(job) == "up\n", 120)

    assert "not found" in oarlock("exec", job, "--", "python", status=127).stderr
    (row,) = oarlock.json("top", job)[0]["replicas"]
    assert (row["cpu"] < 0.5, 0 < row["memory"] < 20 << 20) == (True, True)
    with on_a_terminal("exec", job) as shell:
        shell.sendline("stty size; exit 3")
        shell.expect("31 91")
        assert status_of(shell) == 3

    def sleepers():
        return oarlock("exec", job, "--", "ps").stdout.count("sleep 777")

    with contextlib.closing(SessionProcess(oarlock.client, job, command=["sleep", "777"])):
        eventually(sleepers)
    assert not sleepers()

    # The protocol of clusters before 1.30 cannot close a command's input.
    monkeypatch.setattr(_streams, "PROTOCOLS", [_streams.V4])
    with contextlib.closing(SessionProcess(oarlock.client, job, command=["sha256sum"])) as process:
        process.write(DATA)
        process.close_input()
        assert b"".join(data for _, data in iter(process.read, None)).split()[0].decode() == DIGEST

    oarlock("suspend", job)
    (used,) = oarlock.until(job, "suspended").usage
    assert (oarlock.log(job, attempt=1), 0 < used.peak_memory < 20 << 20) == ("up\nwarned\n", True)
    lab.kubectl(
        "patch", "role", "oarlock", "--type=json", "-p", '[{"op": "remove", "path": "/rules/2"}]'
    )
    refusal = oarlock("run", "-i", "--runtime", "prod", "--", "cat", status=None)
    assert "needs permission to get pods/exec" in refusal.stderr


def test_piped_input_arrives_whole_or_the_job_says_so(oarlock, lab):
    run = [BIN / "oarlock", "run", "-i", "--runtime", "prod", "--name"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([*run, "whole", "--", "sha256sum"], **pipes) as whole,
        subprocess.Popen([*run, "cut", "--", "cat"], **pipes) as cut,
    ):
        cut.stdin.write(b"part\n")
        cut.stdin.flush()
        assert cut.stdout.readline() == b"part\n"
        cut.kill()
        assert whole.communicate(DATA, 120)[0].split()[0].decode() == DIGEST
    assert (whole.returncode, lab.wait("whole").warnings) == (0, ())
    assert "may have read only a part" in lab.wait("cut").warnings[0]


def test_a_shell_on_a_terminal_has_job_control(oarlock, lab):
    with on_a_terminal(
        "run", "-i", "--runtime", "prod", "-e", "PS1=ready> ", "--", "bash", "--norc"
    ) as shell:
        shell.expect("ready> ")  # which is not a whole line
        resumes = "signal(SIGCONT, lambda *_: print(7 * 7)); print(6 * 7); time.sleep(600)"
        shell.sendline(f"stty size; python -c 'import time; from signal import *; {resumes}'")
        shell.expect(r"31 91\s+42")
        shell.sendcontrol("z")
        shell.expect("Stopped")
        shell.sendline("fg")
        shell.expect(r"\s49\s")
        shell.sendcontrol("c")
        shell.expect("ready> ")
        shell.sendline("echo code $?; exit 5")
        shell.expect("code 130")
        assert status_of(shell) == 1
    (info,) = oarlock.client.list()
    assert (info.replicas[0].exit_code, oarlock.log(info.id).count("code 130")) == (5, 1)


def test_suspensions_and_evictions_warn_and_a_stop_does_not(oarlock, lab):
    folder = str(oarlock.write("save.py", SAVER).parent)
    job = lab.submit("python save.py; true", warn_signal="USR1", working_dir=folder)

    def started(attempt):
        oarlock.until(job, "running", attempt, 120)
        eventually(lambda: oarlock.log(job, attempt=attempt))

    started(1)
    oarlock("suspend", job)
    oarlock.until(job, "suspended")
    oarlock("resume", job)
    started(2)
    lab.kubectl("delete", "pod", f"{job}-2-worker-0", "--wait=false")
    started(3)
    oarlock("stop", job)
    logs = [oarlock.log(job, attempt=attempt).splitlines()[1:] for attempt in (1, 2, 3)]
    assert logs == [["saved by the parent"], ["saved by the parent"], ["terminated"]]


def test_preloaded_ranks_meet_are_seen_and_are_warned(oarlock, lab):
    oarlock.write("train.py", FORKED)
    flags = ["-f", "pytorch", "--processes", 2, "--preload", "torch", "--warn-signal", "USR1"]
    job = oarlock.submit("--runtime", "prod", *flags, "--", "python", "train.py")
    eventually(lambda: oarlock.log(job).count("total") == 2, 120)
    assert oarlock.log(job).count("preloaded True, total 3") == 2
    assert oarlock.json("stack", job)["verdict"].startswith("all 2 are at train.py:8")
    oarlock("suspend", job)
    oarlock.until(job, "suspended")
    assert oarlock.log(job, attempt=1).count("warned") == 2
