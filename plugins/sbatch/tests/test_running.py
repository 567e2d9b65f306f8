"""Scripts as real processes on this machine, with the stand-ins."""

import os

import pytest

from batch_scripts import TRAPPED, printed, write_job, write_trapping
from old_python import python36
from scratch import eventually


def run(oarlock, body, *, status=0, env=None, **keys):
    job = oarlock.json("run", write_job(oarlock, body, **keys), status=status, env=env)
    return job, oarlock.log(job["id"])


@pytest.mark.parametrize("old", [False, pytest.param(True, marks=pytest.mark.old_python)])
def test_a_script_runs_once_and_its_steps_everywhere(oarlock, old):
    body = r"""
    nodes=($(scontrol show hostnames))
    echo "= ${nodes[*]} $(hostname) $SLURM_NTASKS $SLURM_TASKS_PER_NODE $1"
    export TEXT='é "$(x)" {y}'; unset HOME; mkdir sub; cd sub
    srun -l sh -c 'echo $(hostname) $OARLOCK_INDEX $SLURM_LOCALID ${HOME-gone} ${PWD##*/} $TEXT' |
      sort | sed 's/^/= /'
    echo "= $(srun -N1 -n1 -w "${nodes[1]}" hostname --ip-address)"
    fed=$(seq 50000 | srun sha1sum | uniq -c | xargs | cut -c1-9)
    echo "= $fed $(seq 50000 | sha1sum | cut -c1-7)"
    srun -o 'out-%t' printenv SLURM_NODEID; echo "=" $(cat out-*)
    srun yes | head -n 1 >/dev/null; echo error >&2
    """
    path = os.environ["PATH"]
    env = {"PATH": f"{os.path.dirname(python36())}:{path}", "LC_ALL": "C"} if old else {}
    sbatch = {"asked": ["ntasks"], "ntasks": 3, "arguments": ["a $b"], "output": "logs/%x.out"}
    job, log = run(oarlock, body, role={"processes": 2}, sbatch=sbatch, env=env)
    *lines, digests, files = printed(log)
    assert lines == [
        "127.0.0.1 127.0.0.2 127.0.0.1 3 2,1 a $b",
        '0: 127.0.0.1 0 0 gone sub é "$(x)" {y}',
        '1: 127.0.0.1 0 1 gone sub é "$(x)" {y}',
        '2: 127.0.0.2 1 0 gone sub é "$(x)" {y}',
        "127.0.0.2",
    ]
    assert digests.split() == ["3", *[digests[-7:]] * 2]
    assert (files, job["warnings"]) == ("0 0 1", [])
    assert (oarlock.folder / "logs/job.out").read_text() == log


def test_background_steps_share_out_nodes_and_gpus_and_wait_their_turn(oarlock):
    oarlock.configure('[runtimes.local]\ntype = "local"\ncapacity = { cpu = 4, gpu = 4 }')
    body = """
    for n in 1 2 3 4; do
      srun -N1 -n1 --gres=gpu:1 sh -c 'touch "on-$SLURMD_NODENAME-$CUDA_VISIBLE_DEVICES"
        until [ -e go ]; do sleep 0.05; done' &
    done
    until [ $(ls on-* 2>/dev/null | wc -l) = 4 ]; do sleep 0.05; done
    echo "=" on-*
    srun -N1 -n1 test -e go 2>waiting & fifth=$!
    until [ -s waiting ]; do sleep 0.05; done
    srun --overlap -N1 -n1 touch go
    wait $fifth; echo "= $?"; wait
    """
    _, log = run(oarlock, body, role={"processes": 2, "resources": {"gpu": 2}})
    assert printed(log) == ["on-127.0.0.1-0 on-127.0.0.1-1 on-127.0.0.2-2 on-127.0.0.2-3", "0"]


def test_a_late_write_to_a_task_that_has_ended_stops_no_other(oarlock):
    """On a busy machine a task can end before srun has sent it the end of its input."""
    oarlock.write(
        "slow_srun.py",
        """
        import os, runpy, sys
        files = os.environ["OARLOCK_SBATCH_FILES"]
        sys.path.append(files)
        import oarlock_rsh as rsh

        def close(channel, close=rsh.Channel.close):
            channel.hang_up()
            try:
                channel.send(rsh.STDIN)
            except BrokenPipeError:
                close(channel)

        rsh.Channel.close = close
        runpy.run_path(files + "/main.py", run_name="__main__")
        """,
    )
    body = """
    python slow_srun.py srun sh -c '[ $SLURM_PROCID = 0 ] && exit 3
      until grep -q "task 0" errors; do sleep 0.05; done; echo = finished' 2>errors
    echo "= $?"
    """
    job, log = run(oarlock, body)
    assert printed(log) == ["finished", "3"]
    assert "srun exited with code 3" in job["warnings"][0]


def test_what_cannot_be_done_is_named_and_slurm_is_never_reached(oarlock):
    oarlock.write("real/srun", "#!/bin/sh\necho = reached").chmod(0o755)
    body = """
    module load cuda
    sbatch next.sh; echo "= $?"
    PATH=$PWD/real:$PATH
    srun -N1 --cpu-bind=cores echo = ran
    srun --mpi=pmix echo = ran; srun --multi-prog x; srun -N3 true
    conda-missing activate
    echo "= ${SLURM_CPUS_PER_TASK-unset} ${SECRET-unset} $KEPT $(cat "$SLURM_CONF")"
    """
    env = {"SLURM_CPUS_PER_TASK": "9", "SLURM_CONF": "/elsewhere", "SECRET": "1", "KEPT": "2"}
    job, log = run(oarlock, body, env=env, sbatch={"export": ["KEPT"]})
    assert printed(log) == [
        "1",
        "ran",
        "unset unset 2 Oarlock_is_running_this_script_without_Slurm",
    ]
    expected = [
        *("`module load cuda` did nothing", "`sbatch next.sh` failed", "--cpu-bind is ignored"),
        *("--mpi=pmix works only on Slurm", "--multi-prog works only on Slurm", "it has 2 nodes"),
        *("conda-missing: command not found", "srun used none but the first"),
    ]
    assert len(job["warnings"]) == len(expected), job["warnings"]
    for words, warning in zip(expected, job["warnings"], strict=True):
        assert words in warning


def test_a_crash_is_named_and_the_restart_forgets_its_warnings(oarlock):
    oarlock.write(
        "task.py",
        """
        import os, time
        if os.environ["SLURM_PROCID"] == "1":
            raise ValueError("bad shard")
        time.sleep(600)
        """,
    )
    body = """
    echo "= $SLURM_JOB_ID ${SLURM_RESTART_COUNT-first}"
    [ "$SLURM_RESTART_COUNT" ] || { module load x; srun -lK python task.py; exit; }
    srun true
    """
    job, log = run(oarlock, body, shell="/bin/sh -e", max_restarts=1)
    number = int(printed(oarlock.log(job["id"], attempt=1))[0].removesuffix(" first"))
    assert printed(log)[-1] == f"{number} 1"
    assert "ValueError: bad shard" in oarlock.client.attempts(job["id"])[0].reason
    assert job["warnings"] == []


def test_tasks_are_warned_once_and_save_when_stopped(oarlock):
    oarlock.write(
        "task.py",
        """
        import os, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (os.write(1, b"= saved\\n"), sys.exit()))
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"= warned\\n"))
        while True:
            time.sleep(0.05)
        """,
    )
    keys = {"warn_signal": "USR1", "timeout": "1h", "warn_before": "3599s", "grace_period": 100}
    job = oarlock.submit(write_job(oarlock, "srun python task.py", **keys))
    eventually(lambda: printed(oarlock.log(job)).count("warned") == 2, 120)
    oarlock("stop", job)
    assert sorted(printed(oarlock.log(job))) == ["saved"] * 2 + ["warned"] * 2


@pytest.mark.parametrize(
    "command", [["srun", "printenv", "SLURM_PROCID"], "srun printenv SLURM_PROCID"]
)
def test_a_command_can_be_the_body(oarlock, command):
    job = {"framework": "sbatch", "roles": {"worker": {"replicas": 2, "command": command}}}
    assert sorted(oarlock.log(oarlock.client.run(job).id).split()) == ["0", "1"]


def test_a_trap_is_warned_and_can_pass_that_on(oarlock):
    job = oarlock.client.wait(oarlock.submit(write_trapping(oarlock)), timeout=200)
    assert printed(oarlock.log(job.id)) == TRAPPED
