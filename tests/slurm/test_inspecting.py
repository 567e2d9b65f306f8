"""Looking inside jobs on the cluster, and warning them."""

import contextlib
import os
import re
import sys

import pexpect
import psutil
import pytest

from scratch import BIN, eventually
from slurm_lab import processes, run

TRAIN = """\
import os, time
import torch, torch.distributed as dist

def read_next_shard():
    time.sleep(600)

dist.init_process_group("gloo")
print("step", flush=True)
while not os.path.exists(os.environ["GO"]):
    time.sleep(0.1)
if dist.get_rank() == 2:
    read_next_shard()
dist.all_reduce(torch.ones(1))
"""
NVIDIA_SMI = """\
#!/bin/sh
for n in 0 1 2 3; do echo "$n, GPU-$n, ${n}0, 100, 1000"; done
"""
BREAKS = """\
import os
answer = 41
if os.environ["OARLOCK_INDEX"] == "1":
    breakpoint()
print("answer", answer)
"""
# The shell around it has no handler, so the signal would kill that.
SAVER = """\
import os, signal, sys, time
saved = os.environ["OARLOCK_OUTPUT_DIR"] + "/saved" + os.environ["OARLOCK_INDEX"]
if os.path.exists(saved):
    sys.exit(print("resumed"))
def save(*_):
    time.sleep(int(os.environ["OARLOCK_INDEX"]))
    open(saved, "w").close()
    sys.exit(print("saved"))
signal.signal(signal.SIGUSR1, save)
print("up", flush=True)
time.sleep(600)
"""


@contextlib.contextmanager
def on_a_terminal(*args):
    options = {"encoding": "utf-8", "timeout": 60, "dimensions": (31, 101)}
    with pexpect.spawn(str(BIN / "oarlock"), [*map(str, args)], **options) as child:
        yield child


def ready(oarlock, job, count=1):
    eventually(lambda: oarlock.log(job).count("up") == count)
    return oarlock.until(job, "running")


def processes_of(job):
    found = []
    for process in processes():
        with contextlib.suppress(psutil.Error):
            found += [process] * any(job in value for value in process.environ().values())
    return found


def steps():
    return run("squeue", "--steps", "-h", "-o", "%j").split().count("oarlock-exec")


def test_stacks_name_the_rank_that_hangs_on_another_node(oarlock, lab):
    oarlock.write("train.py", TRAIN)
    job = lab.submit(
        'until [ -e "$GO" ]; do echo alive; sleep 0.5; done & exec python train.py',
        role={"replicas": 3},
        framework="pytorch",
        working_dir=str(oarlock.folder),
        env={"GO": str(lab.shared / "go")},
        slurm={"sbatch": ["--ntasks-per-node=1"]},
        stall_timeout=8,
    )
    eventually(lambda: all("step" in oarlock.log(job, replica=f"worker-{n}") for n in range(3)))
    report = oarlock.json("stack", job)
    assert (report["blamed"], report["unreached"]) == ([], {})
    assert sum(len(group["processes"]) for group in report["groups"]) == 3
    (lab.shared / "go").touch()
    info = oarlock.client.wait(job)
    assert len({replica.node for replica in info.replicas}) == 3
    verdict = "worker-2 is at train.py:5 in read_next_shard; the other 2 wait in all_reduce"
    assert verdict in info.reason
    assert verdict in oarlock("stack", job).stdout


@pytest.mark.parametrize("ssh", ["lab-login", None], ids=["over ssh", "on a login node"])
def test_exec_and_top_see_each_replica_as_its_setup_left_it(oarlock, lab, ssh):
    lab.configure(ssh=ssh)
    (tools := lab.shared / "tööls").mkdir()
    (tools / "nvidia-smi").write_text(NVIDIA_SMI)
    (tools / "nvidia-smi").chmod(0o755)
    job = lab.submit(
        "echo up; exec sleep 600",
        role={"replicas": 3, "resources": {"gpu": 2}},
        slurm={
            "setup": f"set -u; cd {tools}; export PATH=$PWD:$PATH TOKEN='hunter\n2'",
            "sbatch": ["--nodes=2"],
            "gpu_type": "lab",
        },
    )
    ready(oarlock, job, 3)
    script = 'echo "$TOKEN" $CUDA_VISIBLE_DEVICES ${SLURM_PROCID-none}; pwd; cat; echo no >&2'
    script += "; tr '\\0' '\\n' </proc/$PPID/environ | grep ^SLURM_STEP_GPUS; exit 7"
    words = ("exec", job, "--replica", "worker-1", "--", "sh", "-c", script)
    done = oarlock(*words, input="é\n", status=7)
    assert done.stdout == f"hunter\n2 2,3 none\n{tools}\né\nSLURM_STEP_GPUS=0,1,2,3\n"
    assert done.stderr == "no\n"
    modes = [path.stat().st_mode & 0o777 for path in lab.folder.rglob("environ*")]
    assert modes == [0o600] * 3

    [top] = oarlock.json("top", job)
    assert [[gpu["utilization"] for gpu in one["gpus"]] for one in top["replicas"]] == [
        [0, 10],
        [20, 30],
        [0, 10],
    ]
    assert all(one["memory"] > 0 and one["cpu"] < 0.5 for one in top["replicas"])

    with on_a_terminal("exec", job, "--", "sh") as shell:
        shell.sendline("stty size; sleep 601 & echo $CUDA_VISIBLE_DEVICES; wait")
        shell.expect(r"31 101\s+0,1")
        assert steps() == 1
        shell.kill(9)
    eventually(lambda: not (processes("oarlock-exec") or processes("sleep 601") or steps()))

    left_open = oarlock.start("exec", job, "--", "sh", "-c", "echo in; sleep 601")
    assert left_open.stdout.readline() == "in\n"
    info = oarlock.client.stop(job)
    assert (info.status, info.attempt, left_open.wait(60) > 0) == ("terminated", 1, True)
    assert not [*lab.folder.rglob("environ*"), *oarlock.home.rglob("environ*")]


def test_a_silent_node_hides_only_its_own_replicas(oarlock, lab):
    lab.configure("[options.inspect]\nusage_every = 0")  # so that `top` is all that asks
    job = lab.submit("echo up; sleep 600", role={"replicas": 2}, slurm={"sbatch": ["--nodes=2"]})
    node = ready(oarlock, job, 2).replicas[1].node
    tasks = [one for one in processes("agent.zip") if "SLURM_STEP_ID" in one.environ()]
    [task] = [one for one in tasks if one.environ()["SLURMD_NODENAME"] == node]
    task.suspend()
    try:
        [top] = oarlock.json("top", job)
    finally:
        task.resume()
    assert [one["problem"] for one in top["replicas"]] == ["", f"its node, {node}, does not answer"]
    assert not [*lab.folder.rglob("ask-*"), *lab.folder.rglob("answer-*")]

    next(lab.folder.glob("jobs/*/allocation-*/agent.json")).unlink()  # as under an older agent
    assert "an older Oarlock" in oarlock("exec", job, "--", "true", status=None).stderr
    assert "an older Oarlock" in oarlock("stack", job, status=1).stdout


@pytest.mark.parametrize("contained", [False, True], ids=["plain", "apptainer"])
def test_attach_to_a_breakpoint(oarlock, lab, contained):
    oarlock.write("breaks.py", BREAKS)
    keys = {"working_dir": str(oarlock.folder), "role": {"replicas": 2}}
    if contained:  # the host's programs, under another root
        (image := lab.shared / "image").mkdir()
        for folder in ("etc", "tmp", "proc", "sys", "dev", "run", "var/tmp", ".singularity.d/env"):
            (image / folder).mkdir(parents=True)
        for name, text in {"passwd": "", "group": "", "where": "inside\n"}.items():
            (image / "etc" / name).write_text(text)
        (image / ".singularity.d/env/90-environment.sh").write_text("export IMAGES=own\n")
        for name in ("bin", "lib", "lib64"):
            (image / name).symlink_to(f"usr/{name}")
        binds = {"/usr", sys.prefix, sys.base_prefix}
        for folder in binds:
            (image / folder[1:]).mkdir(parents=True, exist_ok=True)
        setup = f"PATH=$PATH:{os.environ['OARLOCK_TEST_APPTAINER']}/bin"
        setup += f"; export APPTAINER_BIND={','.join(binds)}"
        keys |= {"image": str(image), "slurm": {"setup": setup}}
    job = lab.submit([sys.executable, "breaks.py"], **keys)
    eventually(lambda: "waiting in breakpoint()" in oarlock.log(job))
    eventually(lambda: oarlock.client.status(job).replicas[0].status == "succeeded")
    assert "worker-1 waits in breakpoint() at breaks.py" in oarlock("stack", job).stdout
    if contained:
        script = "cat /etc/where; echo $IMAGES; ls"
        assert oarlock("exec", job, "--", "sh", "-c", script).stdout == "inside\nown\nbreaks.py\n"
    with on_a_terminal("attach", job) as debugger:
        debugger.expect_exact("(Pdb)")
        debugger.sendline("answer += 1")
        debugger.expect_exact("(Pdb)")
        debugger.sendline("continue")
        debugger.read()
    assert oarlock.client.wait(job).status == "succeeded"
    assert oarlock.log(job, replica="worker-1").endswith("answer 42\n")


def test_run_reads_a_pipe_or_a_terminal(oarlock, lab):
    lab.configure(setup="export AFTER=setup")
    text = "".join(f"{n} é\n" for n in range(50_000))
    assert oarlock("run", "-i", "--", "wc", "-c", input=text).stdout == f"{len(text.encode())}\n"
    script = "stty size; read name; echo hello $name after $AFTER"
    with on_a_terminal("run", "-i", "--", "sh", "-c", script) as child:
        child.expect("31 101")
        child.sendline("you")
        child.expect("hello you after setup")
        child.read()
    assert child.exitstatus == 0


def test_a_job_is_warned_before_each_end_that_can_be_foreseen(oarlock, lab):
    oarlock.write("save.py", SAVER)

    def submit(partition="short", **keys):
        keys |= {"role": {"replicas": 2}, "slurm": {"partition": partition}}
        command = "python save.py && echo lived"
        return lab.submit(command, working_dir=str(oarlock.folder), warn_signal="USR1", **keys)

    def logs(job, attempt):
        return {oarlock.log(job, attempt=attempt, replica=f"worker-{n}") for n in (0, 1)}

    warned = submit(timeout="1h", warn_before=30, grace_period=5)
    stopped = submit(timeout="1h", warn_before=1, grace_period=60)
    endless = submit(warn_before=30)
    timed = submit("main", timeout=60, warn_before=50)
    suspended = submit("main")
    # Slurm sends TERM to every process itself, so only one that can bear that is warned.
    bearing = "trap : TERM; trap 'echo warned; exit' USR1; echo up; while :; do sleep 0.1; done"
    cancelled = lab.submit(bearing, warn_signal="USR1")
    saved = {"up\nsaved\nlived\n"}

    ready(oarlock, suspended, 2)
    oarlock("suspend", suspended)
    oarlock.until(suspended, "suspended")
    oarlock("resume", suspended)
    ready(oarlock, cancelled)
    run("scancel", lab.slurm_id(cancelled))
    assert oarlock.client.wait(cancelled).status == "failed"
    assert "warned" in oarlock.log(cancelled)
    info = oarlock.client.wait(timed)
    assert (info.status, logs(timed, 1)) == ("succeeded", saved)
    assert ["warned of its timeout" in warning for warning in info.warnings] == [True]
    for job in (suspended, warned, stopped):
        info = oarlock.client.wait(job)
        assert (info.status, info.attempt, info.restarts) == ("succeeded", 2, 0)
        assert (logs(job, 1), logs(job, 2)) == (saved, {"resumed\nlived\n"})
    info = oarlock.client.wait(endless)
    assert (info.status, logs(endless, 1)) == ("failed", saved)
    assert "reached its time limit" in info.reason


def test_status_has_the_usage_of_attempts_that_nobody_saw(oarlock, lab):
    script = f"""
        echo up; until [ -e {lab.shared}/go ]; do sleep 0.05; done
        python -c "data = b'x' * (${{OARLOCK_ATTEMPT}}00 << 20)"; [ $OARLOCK_ATTEMPT = 3 ]"""
    job = lab.submit(script, max_restarts=2)
    ready(oarlock, job)
    lab.close_the_laptop()
    (lab.shared / "go").touch()
    eventually(lambda: not run("squeue", "-h"))
    assert oarlock.client.wait(job).status == "succeeded"
    usage = oarlock.client.status(job).usage
    assert [(one.attempt, (one.peak_memory >> 20) // 100) for one in usage] == [
        (n, n) for n in (1, 2, 3)
    ]
    assert re.search(r"(?i)peak", oarlock("status", job).stdout)
    assert oarlock.log(job) == "up\n"


def test_preload_imports_once_on_a_node_and_for_all_attempts(oarlock, lab):
    oarlock.write("heavy.py", "import os\nimporter = os.getpid()")
    script = """
        import os, sys, time, heavy
        print(heavy.importer, os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
        done = os.environ["OARLOCK_OUTPUT_DIR"]
        open(f"{done}/{os.getpid()}", "w").close()
        while len(os.listdir(done)) % 2:
            time.sleep(0.05)
        sys.exit(os.environ["OARLOCK_ATTEMPT"] == "1")"""
    oarlock.write("train.py", script)
    job = lab.finish(
        "python train.py",
        role={"replicas": 2, "resources": {"gpu": 1}},
        slurm={"sbatch": ["--nodes=1"], "setup": "python -c 'import os'"},
        working_dir=str(oarlock.folder),
        preload=["heavy"],
        max_restarts=1,
    )
    assert (job.status, job.attempt) == ("succeeded", 2), oarlock.log(job.id)
    logs = (oarlock.log(job.id, attempt=a, replica=f"worker-{n}") for a in (1, 2) for n in (0, 1))
    importers, pids, gpus = zip(*(log.split() for log in logs), strict=True)
    assert (len({*importers}), len({*importers, *pids}), gpus) == (1, 5, ("0", "1") * 2)
    eventually(lambda: not processes_of(job.id), 15)  # sooner than an idle parent leaves
