"""Ordinary jobs on real Slurm, over ssh, as an unprivileged user."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest

from scratch import ROOT, eventually
from serving import Server
from slurm_lab import NODES, processes, run

NASTY = """a "b" 'c' $(touch hacked) `touch hacked` \\ ; # %j é\n#SBATCH --partition=spot"""


def test_a_job_runs_in_its_snapshot_and_only_what_it_wrote_stays(oarlock, lab, monkeypatch):
    monkeypatch.setenv("LAPTOP_SECRET", "hunter2")
    oarlock.write(
        "say.sh", 'id -un; echo "${LAPTOP_SECRET-unset}"; echo 1 >"$OARLOCK_OUTPUT_DIR/a"'
    )
    result = oarlock("run", "--name", "job", "--", "sh", "say.sh")
    assert result.stdout == "lab\nunset\n"
    info = oarlock.json("status", "job")
    assert info["replicas"][0]["node"] in NODES
    left = lab.folder / "jobs" / info["id"]
    assert [path.relative_to(left).as_posix() for path in left.rglob("*")] == ["output", "output/a"]
    assert info["output_dir"] == str(left / "output")

    [snapshot] = lab.folder.glob("snapshots/*")
    sent = snapshot.stat().st_ino
    again = lab.finish("echo model >model.pt", working_dir=str(oarlock.folder))
    assert [path.stat().st_ino for path in lab.folder.glob("snapshots/*")] == [sent]
    assert (lab.folder / "jobs" / again.id / "code/model.pt").exists()

    lab.configure(ssh="nowhere.invalid")
    assert oarlock("logs", info["id"]).stdout == "lab\nunset\n"
    oarlock("delete", info["id"])
    assert (left / "output/a").exists()


def test_a_large_snapshot_arrives_whole_and_the_default_folder_is_in_the_home(oarlock, lab):
    lab.configure(folder=None)
    (oarlock.folder / "data").write_bytes(os.urandom(3 << 20))
    log = oarlock("run", "--", "sh", "-c", "md5sum data; pwd").stdout
    assert log.startswith(run("md5sum", "data") + f"\n{os.environ['LAB_HOME']}/oarlock/jobs/")


def test_text_stays_text(oarlock, lab):
    comment = NASTY.partition("\n")[0]
    script = 'printf "%s|%s" "$1" "$TEXT"; until [ -e "$0" ]; do sleep 0.1; done'
    job = lab.submit(
        ["sh", "-c", script, str(lab.shared / "go"), NASTY],
        name=comment,
        env={"TEXT": NASTY},
        slurm={"sbatch": [f"--comment={comment}"], "setup": "true"},
    )
    eventually(lambda: oarlock.log(job) == f"{NASTY}|{NASTY}")
    assert run("squeue", "-h", "-o", "%P %k") == f"main {comment}"
    (lab.shared / "go").touch()
    assert oarlock.client.wait(job).status == "succeeded"
    assert not [*lab.shared.parent.rglob("hacked")]


def test_replicas_get_their_resources_and_their_own_gpus(oarlock, lab):
    say = (
        'echo "$(hostname) [$CUDA_VISIBLE_DEVICES] ${OMP_NUM_THREADS-} ${SLURM_NTASKS-}"; sleep 600'
    )
    worker = {"command": say, "replicas": 5, "resources": {"gpu": 2, "cpu": 2, "memory": "1Gi"}}
    roles = {"worker": worker, "helper": {"command": say, "resources": {"memory": "512Mi"}}}
    job = lab.submit(None, roles=roles, timeout="30m", slurm={"gpu_type": "lab"})
    eventually(lambda: oarlock.log(job).count("\n") == 6)
    shown = lab.show(job)
    assert (shown["NumCPUs"], shown["MinMemoryCPU"], shown["TimeLimit"]) == (
        "15",
        "512M",
        "00:30:00",
    )
    assert oarlock.log(job, replica="helper-0").split()[1:] == ["[]"]
    nodes = {one.name: one.node for one in oarlock.until(job, "running").replicas}
    seen = set()
    for name in (f"worker-{n}" for n in range(5)):
        host, gpus, threads = oarlock.log(job, replica=name).split()
        assert (host, threads) == (nodes[name], "2")
        seen |= {(host, gpu) for gpu in json.loads(gpus)}
    assert len(seen) == 10
    quota = oarlock.client.nodes()
    assert (quota.total.gpu, quota.idle.gpu) == (12, 2)


def test_replicas_can_be_given_a_node_each(lab):
    role = {"replicas": 3, "resources": {"gpu": 1}}
    job = lab.finish("true", role=role, slurm={"sbatch": ["--ntasks-per-node=1"]})
    assert (job.status, {replica.node for replica in job.replicas}) == ("succeeded", set(NODES))


def test_workers_wait_for_a_service_on_another_node(oarlock, lab):
    job = oarlock.json("run", ROOT / "examples/command/job.toml")
    assert {one["node"] for one in job["replicas"]} == set(NODES)
    assert [one["status"] for one in job["replicas"]] == ["terminated", *["succeeded"] * 3]


def test_setup_runs_first_and_its_failure_is_named(oarlock, lab):
    oarlock.write("activate", 'echo "activated $#"; export PYTHONPATH=/other FOUND=yes')
    lab.configure(setup="false")
    check = 'import os, sys; print(os.environ["FOUND"], os.environ["RANK"], "/other" in sys.path)'
    keys = {"framework": "pytorch", "working_dir": str(oarlock.folder)}
    job = lab.finish(["python3", "-c", check], slurm={"setup": "source ./activate"}, **keys)
    assert oarlock.log(job.id) == "activated 0\nyes 0 True\n"
    job = lab.finish("echo ran", slurm={"setup": "ls /absent\ntrue"})
    assert re.match(r"worker-0 exited with code 2, in its setup; [^|]*/absent[^|]*$", job.reason)
    assert "ran" not in oarlock.log(job.id)
    job = lab.finish(["absent"], slurm={"setup": "true"})
    assert job.reason.endswith("127: oarlock: cannot run absent: not found after setup")
    assert lab.finish("echo ran", slurm={"setup": "exit 0"}).status == "failed"


def test_logs_follow_and_jobs_suspend_resume_scale_and_stop(oarlock, lab):
    save = "trap 'echo saved; exit 0' TERM; echo \"up $OARLOCK_REPLICAS\"; sleep 600 & wait"
    job = lab.submit(save, role={"min_replicas": 1, "max_replicas": 2})
    follower = oarlock.start("logs", "-f", job, "--replica", "worker-0")
    size = follower.stdout.readline().split()[-1]
    oarlock("suspend", job)
    oarlock.until(job, "suspended")
    assert oarlock.log(job, replica="worker-0") == f"up {size}\nsaved\n"
    eventually(lambda: not run("squeue", "-h"))
    oarlock("resume", job)
    oarlock.until(job, "running", attempt=2)
    oarlock("scale", job, 3 - int(size))
    oarlock.until(job, "running", attempt=3)
    eventually(lambda: f"up {3 - int(size)}" in oarlock.log(job))
    oarlock("stop", job)
    assert oarlock.client.status(job).status == "terminated"
    assert not processes("sleep 600")
    assert follower.communicate()[0].count("saved") == 3


def test_a_forced_stop_skips_the_grace_period(oarlock, lab):
    job = lab.submit("trap '' TERM; setsid sleep 600 & echo up; sleep 600", grace_period="1h")
    eventually(lambda: oarlock.log(job))
    oarlock("stop", "--force", job, timeout=60)
    assert not processes("sleep 600")


def test_a_rotated_log_comes_home_with_its_end(oarlock, lab):
    config = (oarlock.home / "config.toml").read_text()
    oarlock.configure(f'log_max_size = "1Mi"\n{config}')
    job = lab.finish("seq 200000; sleep 1; seq 200001 900000")
    lines = oarlock.log(job.id).splitlines()[1:]
    assert lines == [str(n) for n in range(900001 - len(lines), 900001)]
    kept = sum(path.stat().st_size for path in oarlock.home.glob("jobs/*/attempt-1/*/log.*"))
    assert 1 << 19 < kept <= 1 << 20


def test_a_waiting_job_says_why_and_until_when_and_can_be_stopped(oarlock, lab):
    with lab.full():
        job = lab.submit("true", timeout="1m")
        said = lab.says(job, "estimated start")
        assert "waits for enough free resources (Resources)" in said
        assert time.strftime("%b", time.localtime(time.time() + 600)) in said
        assert oarlock.client.stop(job).status == "terminated"
        assert not lab.slurm_ids(job, "pending")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"slurm": {"partition": "gpu"}}, "invalid partition.*partitions: main, short, spot"),
        ({"role": {"resources": {"gpu": 5}}}, "no nodes can hold its replicas"),
        ({"slurm": {"sbatch": ["--no-such-flag"]}}, "no-such-flag"),
    ],
)
def test_what_slurm_refuses_fails_with_its_cause(lab, keys, words):
    job = lab.finish("true", max_restarts=3, **keys)
    assert (job.status, job.attempt) == ("failed", 1)
    assert re.match(f"could not start: Slurm refused it: .*{words}", job.reason)


@pytest.mark.accounting
def test_accounts_and_their_limits(oarlock, lab):
    assert "Invalid account" in lab.finish("true", slurm={"account": "arts"}).reason
    run("sacctmgr", "-i", "modify", "user", "lab", "set", "MaxSubmitJobs=1")
    try:
        eventually(lambda: "MaxSubmitJobs=1(" in run("scontrol", "show", "assoc_mgr"))
        first = lab.submit("sleep 600", slurm={"account": "science"})
        oarlock.until(first, "running")
        second = lab.submit("true")
        lab.says(second, "as many jobs in Slurm as the site allows")
        oarlock("stop", first)
        assert oarlock.client.wait(second).status == "succeeded"
    finally:
        run("sacctmgr", "-i", "modify", "user", "lab", "set", "MaxSubmitJobs=-1")


def test_a_taken_port_costs_no_restart(oarlock, lab):
    with lab.full():
        job = lab.submit("echo $OARLOCK_PORT", slurm={"sbatch": ["-w n2"]})
        [plan] = eventually(lambda: [*lab.folder.glob("jobs/*/allocation-*/plan.json")])
        [port] = json.loads(plan.read_text())["replicas"]["worker-0"]["ports"]
        hold = (
            f"import socket, sys; s = socket.create_server(('', {port})); print(); sys.stdin.read()"
        )
        command = ["ip", "netns", "exec", "n2", shutil.which("python3"), "-uc", hold]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        holder.stdout.readline()
    with holder:
        info = oarlock.client.wait(job)
    assert (info.status, info.attempt, info.restarts) == ("succeeded", 2, 0)
    assert f"port {port} is taken on n2" in lab.reasons(job)[0]
    assert oarlock.log(job) != f"{port}\n"


def test_the_dry_run_is_a_script_that_sbatch_accepts(oarlock, lab):
    flags = ("-f", "pytorch", "-n", 2, "--gpu", 1, "--timeout", "90s")
    script = oarlock("run", "--dry-run", *flags, "--", "python", "train.py", NASTY).stdout
    (lab.shared / "job.sh").write_text(script)
    lab.as_user("sbatch", "--test-only", "job.sh")
    assert "#SBATCH --time=2\n" in script
    assert "\n#SBATCH --partition" not in script
    assert not lab.folder.exists()


def test_through_a_server_a_user_needs_grants_and_gets_none_of_its_variables(oarlock, lab):
    lab.configure('[options.server]\nenv = { SERVERS = "own" }')
    server = Server(oarlock).start()
    try:

        def run_as(grants, *flags, status=0):
            token = server.create_token(f"user{len(grants)}", grants=grants)
            env = {**server.env, "OARLOCK_TOKEN": token}
            return oarlock("run", *flags, oarlock.folder / "job.toml", env=env, status=status)

        oarlock.write("job.toml", 'roles.w.command = "echo ${SERVERS-unset} $HOME; ls"')
        assert "needs the grant runtime.slurm" in run_as([], status=None).stderr
        assert run_as(["runtime.slurm"]).stdout == f"unset {os.environ['LAB_HOME']}\njob.toml\n"
    finally:
        server.close()


def test_doctor_and_nodes(oarlock, lab):
    checks = {c["name"]: c["detail"] for c in oarlock.json("doctor")}
    assert checks["runtime hpc: login"].startswith("lab-login, Python 3.6")
    assert re.search(r"n3 .* 4", oarlock("nodes").stdout)
    for options, words in [
        ({"partition": "gpu"}, "invalid partition"),
        ({"folder": "/etc/oarlock"}, "Permission denied"),
        ({"python": "python2.9"}, "cannot run Python on lab-login: .*python2.9"),
        ({"ssh": "lab-jump", "ssh_config": "absent"}, "absent"),
    ]:
        lab.configure(**options)
        assert re.search(words, oarlock("doctor", status=1).stdout)


def test_an_image_runs_under_apptainer_and_is_stopped_gracefully(oarlock, lab):
    image = lab.shared / "image"
    for folder in ("etc", "tmp", "proc", "sys", "dev", "run", "var/tmp"):
        (image / folder).mkdir(parents=True)
    for program in ("/bin/sh", "/bin/cat", "/bin/sleep"):
        for path in (program, *re.findall(r"/\S+", run("ldd", program))):
            run("install", "-D", path, f"{image}{path}")
    for name, text in {"passwd": "", "group": "", "where": "inside\n"}.items():
        (image / "etc" / name).write_text(text)
    oarlock.write("shipped", "code\n")
    save = """trap 'sleep 1; echo saved >"$OARLOCK_OUTPUT_DIR/a"; exit' TERM"""
    job = lab.submit(
        f"{save}; cat /etc/where shipped; echo $CUDA_VISIBLE_DEVICES; sleep 600 & wait",
        image=str(image),
        working_dir=str(oarlock.folder),
        role={"resources": {"gpu": 2}},
        slurm={"setup": f"PATH=$PATH:{os.environ['OARLOCK_TEST_APPTAINER']}/bin"},
    )
    eventually(lambda: oarlock.log(job).endswith("inside\ncode\n0,1\n"))
    assert oarlock.client.stop(job).warnings == ()
    assert (lab.folder / "jobs" / job / "output/a").read_text() == "saved\n"


def test_an_image_is_said_to_be_ignored(oarlock, lab):
    result = oarlock("run", "--image", "pytorch/pytorch", "--", "echo", "hi")
    assert "pytorch/pytorch is ignored, as this cluster has no Apptainer" in result.stderr
    assert result.stdout == "hi\n"
