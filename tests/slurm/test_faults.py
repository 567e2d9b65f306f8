"""Machines that fail, answers that are lost, and logins that lapse."""

import os
import re
import time

import pexpect
import pytest

from chaos_slurm import SlurmRound
from scratch import BIN, eventually
from slurm_lab import processes, run

ONCE = 'echo "up on $(hostname)"; [ "$OARLOCK_ATTEMPT" != 1 ] || sleep 600'


@pytest.fixture
def on_the_path(lab):
    """Puts a script before a program of the login node, until the test ends."""
    rc, folder = lab.shared.parent / ".bashrc", lab.shared / "bin"
    before = rc.read_text()
    rc.write_text(f"{before}\nPATH={folder}:$PATH\n")
    folder.mkdir()

    def put(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    yield put
    rc.write_text(before)


@pytest.mark.parametrize("victim", [0, 1], ids=["the agent's node", "another node"])
def test_a_node_dies(oarlock, lab, victim):
    job = lab.submit(ONCE, role={"replicas": 2})
    node = oarlock.until(job, "running").replicas[victim].node
    with lab.without(node):
        info = oarlock.client.wait(job)
    assert (info.status, info.attempt) == ("succeeded", 2)
    assert node not in {replica.node for replica in info.replicas}
    cause = rf"worker-{victim} was lost: node {node} failed \(Slurm job \d+\)"
    assert re.fullmatch(rf"{cause} \[max_disruptions: 1 of 3\]", lab.reasons(job)[0])


def test_jobs_ride_out_a_minute_without_slurms_controller(oarlock, lab):
    script = f'until [ -e {lab.shared}/go ]; do sleep 0.1; done; [ "$OARLOCK_ATTEMPT" = 2 ]'
    restarted, steady = lab.submit(script, max_restarts=1), lab.submit("sleep 600")
    for job in (restarted, steady):
        oarlock.until(job, "running")
    # Slurm saves its jobs every few seconds, and forgets the rest in a power cut.
    eventually(lambda: steady.encode() in (lab.shared.parents[1] / "state/job_state").read_bytes())
    with lab.without("ctl"):
        back_at = time.monotonic() + 60
        late = lab.submit(f"echo ran >>{lab.shared}/late")
        (lab.shared / "go").touch()
        assert oarlock.client.wait(restarted, timeout=50).status == "succeeded"
        lab.says(late, "Slurm's controller does not answer", 70)
        eventually(lambda: time.monotonic() > back_at, 70)
    info = oarlock.client.wait(late)
    assert (info.status, info.attempt) == ("succeeded", 1), info.reason
    assert (lab.shared / "late").read_text() == "ran\n"
    assert oarlock.until(steady, "running").attempt == 1


def test_the_login_node_goes_down_under_a_running_controller(oarlock, lab):
    script = f'echo a; until [ -e {lab.shared}/go ]; do sleep 0.1; done; [ "$OARLOCK_ATTEMPT" = 2 ]'
    job = lab.submit(script, max_restarts=1)
    oarlock.until(job, "running")
    eventually(lambda: oarlock.log(job))
    with lab.without("login"):
        (lab.shared / "go").touch()
        eventually(lambda: "lab-login" in oarlock("status", job).stdout, 90)
        assert (oarlock.client.status(job).status, oarlock.log(job)) == ("running", "a\n")
        late = lab.submit("true")
    assert [oarlock.client.wait(one).status for one in (job, late)] == ["succeeded"] * 2
    assert len(lab.reasons(job)) == 2


@pytest.mark.parametrize("found", ["in the queue", "too late"])
def test_an_sbatch_whose_answer_is_lost_runs_the_job_once(oarlock, lab, on_the_path, found):
    first = (
        "/usr/bin/sbatch --begin=now+5" if found == "in the queue" else f"echo >{lab.shared}/held"
    )
    late = f'[ -e {lab.shared}/held ] && /usr/bin/sbatch "$@" >/dev/null'
    lose = (
        f'{first} "$@"; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'
    )
    on_the_path("sbatch", f'mkdir {lab.shared}/lost && {{ {lose}; }}; {late}; /usr/bin/sbatch "$@"')
    job = lab.finish(f"echo ran >>{lab.shared}/runs; sleep 2")
    assert (job.status, job.attempt) == ("succeeded", 1)
    assert (lab.shared / "runs").read_text() == "ran\n"
    assert len(lab.slurm_ids(job.id)) <= (1 if found == "in the queue" else 2)


@pytest.mark.both
def test_verdicts_long_after_slurm_has_forgotten(oarlock, lab):
    script = f"echo up; until [ -e {lab.shared}/go ]; do sleep 0.1; done"
    done, cancelled, preempted = (
        lab.submit(script),
        lab.submit(ONCE),
        lab.submit(ONCE, slurm={"partition": "spot"}),
    )
    held = lab.submit("true", slurm={"sbatch": ["--hold"]})
    eventually(lambda: all(map(oarlock.log, (done, cancelled, preempted))))
    lab.says(held, "you are holding it")
    oarlock.switch_off()
    (lab.shared / "go").touch()
    run("scancel", lab.slurm_id(cancelled), lab.slurm_id(held))
    with lab.full():
        pass
    eventually(lambda: not lab.slurm_ids(), 120)
    ends = [oarlock.client.wait(job) for job in (done, cancelled, preempted, held)]
    assert [job.status for job in ends] == ["succeeded", "failed", "succeeded", "failed"]
    assert "cancelled outside Oarlock" in ends[1].reason
    assert "was preempted" in lab.reasons(preempted)[0]
    assert ("cancelled outside" if lab.accounting else "probably cancelled") in ends[3].reason


def test_a_jump_host(oarlock, lab):
    lab.configure(ssh="lab-jump")
    assert oarlock("run", "--", "echo", "hi").stdout == "hi\n"


def test_a_login_that_prompts_is_made_once_and_renewed_by_doctor(oarlock, lab):
    def with_password(*args):
        with pexpect.spawn(str(BIN / "oarlock"), [*args], encoding="utf-8", timeout=60) as child:
            child.expect("password:")
            child.sendline("lab")
            said = child.read()
        assert child.exitstatus == 0, said

    def failed_logins():
        log = (lab.shared.parents[1] / "log/login").read_text()
        return log.count("Connection closed by authenticating user")

    lab.configure(ssh="lab-password")
    assert "run `oarlock doctor` in a terminal" in oarlock("doctor", status=1).stdout
    wait = f"until [ -e {lab.shared}/go ]; do sleep 0.1; done"
    with_password("submit", "--name", "job", "--", "sh", "-c", wait)
    oarlock.until("job", "running")
    assert oarlock("run", "--", "echo", "hi").stdout == "hi\n"

    before = failed_logins()
    lab.disconnect()
    eventually(lambda: "run `oarlock doctor`" in oarlock("status", "job").stdout)
    (lab.shared / "go").touch()
    eventually(lambda: not run("squeue", "-h"))
    assert failed_logins() == before + 1
    with_password("doctor")
    assert oarlock.client.wait("job").status == "succeeded"
    lab.disconnect()
    with_password("cp", f"job:{lab.shared}/go", "copy")
    assert (oarlock.folder / "copy").exists()


def test_on_the_login_node_slurm_is_called_directly_with_the_shells_variables(lab):
    config = f'[runtimes.hpc]\ntype = "slurm"\nfolder = "{lab.shared}/direct"'
    (lab.shared / "config.toml").write_text(config)
    (lab.shared / "code").mkdir()
    # As inside an interactive job, whose settings must not reach the next.
    env = [f"OARLOCK_HOME={lab.shared}/home", "MINE=kept", "SLURM_NTASKS=9", "SBATCH_ARRAY_INX=1-3"]
    command = [BIN / "oarlock", "run", "--config", "../config.toml", "--runtime", "hpc", "-n", 2]
    log = lab.as_user(
        "env", "-C", "code", *env, *command, "--", "sh", "-c", "echo $MINE $(hostname)"
    )
    assert sorted(re.findall(r"kept (\w+)", log)) == ["n1", "n2"]
    eventually(lambda: not processes(f"{lab.shared}/config.toml") and not processes("exec(sys.std"))


@pytest.mark.parametrize("tool", ["apptainer", "pyxis"])
def test_containers_through_stand_ins(oarlock, lab, on_the_path, tool):
    note = f'printf "%s\\n" "$@" >>{lab.shared}/called'
    if tool == "apptainer":
        on_the_path(
            "apptainer",
            f'{note}; until [ "$1" = docker://ghcr.io/a/b:1 ]; do shift; done; shift; exec "$@"',
        )
    else:
        drop = 'for w; do shift; case $w in --container-*) ;; *) set -- "$@" "$w"; esac; done'
        help = '[ "$1" = --help ] && exec echo --container-image'
        on_the_path("srun", f'{help}; {note}; {drop}; exec /usr/bin/srun "$@"')
    job = lab.finish("echo hi", image="ghcr.io/a/b:1", role={"resources": {"gpu": 1}})
    assert (job.warnings, oarlock.log(job.id)) == ((), "hi\n")
    own = lab.folder / "jobs" / job.id
    expected = {
        "apptainer": ["exec", "--nv", "--bind", str(own), "--pwd", f"{own}/code"],
        "pyxis": ["--container-image=ghcr.io#a/b:1", f"--container-mounts={own}:{own}"],
    }
    assert "\n".join(expected[tool]) in (lab.shared / "called").read_text()
    after = lab.finish('echo "$OARLOCK_INPUT_DIR"', image="ghcr.io/a/b:1", after=[job.id])
    assert oarlock.log(after.id) == f"{own}/output\n"
    mount = {"apptainer": f"--bind\n{own}/output\n", "pyxis": f",{own}/output:{own}/output\n"}
    assert mount[tool] in (lab.shared / "called").read_text()
    # With no namespaces to join, as under an Apptainer that is setuid, it starts a container.
    running = lab.submit("echo up; sleep 600", image="ghcr.io/a/b:1")
    eventually(lambda: oarlock.log(running))
    oarlock.until(running, "running")
    assert oarlock("exec", running, "--", "echo", "a guest").stdout == "a guest\n"
    started = "docker://ghcr.io/a/b:1\necho\na guest\n" in (lab.shared / "called").read_text()
    assert started == (tool == "apptainer")


class TestChaos:
    @pytest.fixture
    def tmp_path(self, tmp_path):
        """Where the nodes see it."""
        path = type(tmp_path)(os.environ["LAB_HOME"], tmp_path.name)
        path.mkdir()
        return path

    def test_the_guarantees_hold_while_our_processes_and_connections_are_killed(self, oarlock, lab):
        chaos = SlurmRound(oarlock, seed=1, slurm=lab)
        assert chaos.run(kills=20) == []
        assert chaos.kills.keys() == {"command", "controller", "connection", "supervisor"}
