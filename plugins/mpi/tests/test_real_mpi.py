"""Jobs on the local runtime, with real Open MPI 4 and 5, MPICH and mpi4py."""

import re
import shutil
import socket

import psutil
import pytest

from mpi_installs import NAMES, RANK, facts, mpi_bin, mpi_path
from scratch import ROOT, eventually

pytestmark = pytest.mark.mpi
each_mpi = pytest.mark.parametrize("mpi", NAMES)


@pytest.fixture(autouse=True)
def program(oarlock):
    addresses = [found for each in psutil.net_if_addrs().values() for found in each]
    ipv4 = {found.address for found in addresses if found.family == socket.AF_INET}
    assert ipv4 == {"127.0.0.1"}, "these tests need a private network: use `tox -e mpi`"
    oarlock.write("rank.py", RANK)


def submit(oarlock, mpi, command, worker=None, *, env=None, options=None, **keys):
    roles = {"worker": {"command": command, "replicas": 2, **(worker or {})}}
    roles.update(keys.pop("roles", {}))
    job = {"framework": "mpi", "roles": roles, "options": {"mpi": options or {}}, **keys}
    return oarlock.client.submit({**job, "env": {"PATH": mpi_path(mpi), **(env or {})}}).id


def finish(oarlock, *args, **keys):
    job = oarlock.client.wait(submit(oarlock, *args, **keys), 200)
    print(oarlock.log(job.id))
    return job


@each_mpi
def test_a_plain_command_is_the_ranks_each_with_its_replicas_gpus_and_log(oarlock, mpi):
    oarlock.configure('[runtimes.local]\ntype = "local"\ngpus = ["0", "1", "2", "3"]\n')
    worker = {"processes": 2, "resources": {"gpu": 2}}
    local_rank = "MPI_LOCALRANKID" if mpi == "mpich" else "OMPI_COMM_WORLD_LOCAL_RANK"
    env = {"SHOW": f"CUDA_VISIBLE_DEVICES {local_rank}"}
    env.update(SLURM_JOBID="7", SLURM_NODELIST="localhost")  # as inside salloc
    job = finish(oarlock, mpi, ["python", "rank.py"], worker, env=env)
    assert (job.status, [*job.warnings]) == ("succeeded", [])
    assert [replica.status for replica in job.replicas] == ["succeeded"] * 2
    for name, gpus in [("worker-0", "0,1"), ("worker-1", "2,3")]:
        said = facts(oarlock.log(job.id, replica=name))
        assert said == [f"10 {name} {gpus} {local}" for local in (0, 1)]


@each_mpi
def test_a_script_that_calls_mpirun_runs_once_on_the_launcher(oarlock, mpi):
    script = """
        echo "once on $OARLOCK_ROLE"
        export EXPORTED=yes
        ! mpirun -n 2 sh -c 'exit 3' || exit 9
        mpirun python rank.py | tee kept
        ssh -o BatchMode=yes worker-1 'echo "reached $OARLOCK_INDEX"'
    """
    oarlock.write("job.sh", script)
    roles = {"launcher": {"command": "sh job.sh", "env": {"WHO": "launcher", "ONLY": "there"}}}
    env, worker = {"SHOW": "WHO ONLY EXPORTED"}, {"env": {"WHO": "worker"}}
    job = finish(oarlock, mpi, None, worker, roles=roles, env=env)
    assert (job.status, [*job.warnings]) == ("succeeded", [])
    log = oarlock.log(job.id, replica="launcher-0")
    assert (re.findall("once on .*", log), "reached 1" in log) == (["once on launcher"], True)
    kept = (oarlock.folder / "kept").read_text()
    assert facts(kept) == [f"3 worker-{index} worker - yes" for index in (0, 1)]


@pytest.mark.parametrize(
    ("mpi", "crash", "code", "words"),
    [
        ("openmpi4", "raise ValueError('boom')", 1, "exited with code 1: ValueError: boom"),
        ("openmpi5", "os.kill(os.getpid(), 11)", 139, "was killed by SIGSEGV"),
        ("mpich", "raise SystemExit(3)", 3, "exited with code 3"),
        ("mpich", "print('line\\n' * 9); os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
        ("mpich", "os._exit(0)", None, "exited first, with code 0"),
    ],
)
def test_a_crashed_rank_is_named_and_fails_its_own_replica(oarlock, mpi, crash, code, words):
    job = finish(oarlock, mpi, ["python", "rank.py", crash])
    assert (job.status, job.reason.split()[0]) == ("failed", "worker-1")
    assert f"rank 1 on worker-1 {words}" in job.reason
    assert code in (None, job.replicas[1].exit_code)


@each_mpi
def test_a_rank_that_crashes_under_the_commands_own_mpirun_is_named(oarlock, mpi):
    job = finish(oarlock, mpi, "cd . && mpiexec -n 2 python rank.py 'raise KeyError(7)'")
    assert job.reason.endswith("rank 1 on worker-1 exited with code 1: KeyError: 7")


@each_mpi
def test_a_call_of_mpirun_that_is_out_of_sight_is_refused(oarlock, mpi):
    hidden = f"import os; os.system('{mpi_bin(mpi)}/mpirun -n 2 touch started')"
    job = finish(oarlock, mpi, ["python", "-c", hidden])
    assert (job.status, 'set run = "once"' in job.reason) == ("failed", True)
    assert not (oarlock.folder / "started").exists()


def test_ranks_that_do_not_form_one_job_are_no_success(oarlock):
    job = finish(oarlock, "mpich", "$BIN/python rank.py", env={"BIN": str(mpi_bin("openmpi5"))})
    assert (job.status, "mpi4py sees 1 rank and not 2" in job.reason) == ("failed", True)
    job = finish(oarlock, "mpich", "false && mpirun true; echo alone")
    assert (job.status, "it started no rank" in job.reason) == ("failed", True)
    job = finish(oarlock, "mpich", "mpirun -n 1 true")
    assert [*job.warnings] == ["no rank ran on worker-1; check mpirun's -n and its hosts"]
    job = finish(oarlock, "mpich", "mpirun python rank.py 'raise KeyError(7)' | cat")
    assert [*job.warnings] == [
        "the command exited with 0, but rank 1 on worker-1 exited with code 1"
    ]


@each_mpi
def test_shell_text_gets_its_programs_mpirun_and_arguments_stay_the_programs(oarlock, mpi):
    other = "openmpi5" if mpi == "mpich" else "mpich"
    job = finish(oarlock, other, f"cd . && {mpi_bin(mpi)}/python rank.py")
    assert (job.status, facts(oarlock.log(job.id))) == ("succeeded", ["3 worker-0", "3 worker-1"])
    job = finish(oarlock, mpi, ["echo", "a", ":", "echo", "--mca", "b", "c"])
    # Not the launcher's log, where Open MPI now and then warns of a race of its own over setpgid.
    logs = [oarlock.log(job.id, replica=name) for name in ("worker-0", "worker-1")]
    assert logs == ["a : echo --mca b c\n"] * 2


@each_mpi
def test_a_rank_keeps_its_gpus_when_mpirun_hands_on_the_launchers(oarlock, mpi):
    oarlock.configure('[runtimes.local]\ntype = "local"\ngpus = ["0", "1"]\n')
    flags = "-genvall" if mpi == "mpich" else "-x CUDA_VISIBLE_DEVICES -x OARLOCK_INDEX"
    roles = {"launcher": {"command": f"mpirun {flags} python rank.py"}}
    worker, env = {"resources": {"gpu": 1}}, {"SHOW": "CUDA_VISIBLE_DEVICES"}
    job = finish(oarlock, mpi, None, worker, roles=roles, env=env)
    assert facts(oarlock.log(job.id)) == ["3 worker-0 0", "3 worker-1 1"]


@each_mpi
def test_each_rank_is_warned_once_and_has_the_grace_period_to_save(oarlock, mpi):
    saver = """
        import os, signal, time
        from mpi4py import MPI
        rank, heard = MPI.COMM_WORLD.rank, []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append("USR1"))
        signal.signal(signal.SIGTERM, lambda *_: heard.append("TERM"))
        open(f"up-{rank}-{os.environ['OARLOCK_ATTEMPT']}", "w").close()
        while not heard:
            time.sleep(0.02)
        # For a repeat to arrive, and longer than mpirun waits once another rank has gone.
        time.sleep(2.5 if "TERM" in heard and not rank else 0.5)
        print(f"saved {rank} after", *heard, flush=True)
        if "TERM" in heard:
            os._exit(143)
    """
    oarlock.write("saver.py", saver)
    job = submit(oarlock, mpi, ["python", "saver.py"], grace_period=200, warn_signal="USR1")
    eventually(lambda: len([*oarlock.folder.glob("up-*-1")]) == 2, 120)
    oarlock("suspend", job)
    oarlock.until(job, "suspended", timeout=120)
    oarlock("resume", job)
    eventually(lambda: len([*oarlock.folder.glob("up-*-2")]) == 2, 120)
    oarlock.client.stop(job)
    for attempt, name in [(1, "USR1"), (2, "TERM")]:
        saved = re.findall("saved .*", oarlock.log(job, attempt=attempt))
        assert sorted(saved) == [f"saved {rank} after {name}" for rank in (0, 1)]


def test_the_launcher_can_be_a_worker_that_finds_an_mpijobs_host_file(oarlock):
    command = "grep -c slots=2 /etc/mpi/hostfile; mpirun -hostfile /etc/mpi/hostfile python rank.py"
    options = {"launcher_is_worker": True, "worker_command": "before"}
    worker = {"replicas": 1, "processes": 2}
    roles = {"launcher": {"command": f"test -e prepared || exit 9; {command}"}}
    job = finish(
        oarlock, "openmpi4", "sleep 1; touch prepared", worker, roles=roles, options=options
    )
    log = oarlock.log(job.id)
    assert (job.status, log.splitlines()[0]) == ("succeeded", "2")
    assert facts(log) == ["10 launcher-0"] * 2 + ["10 worker-0"] * 2


def test_the_example_trains_from_the_command_line(oarlock):
    env = {"PATH": mpi_path("openmpi5")}
    shutil.copy(ROOT / "examples/mpi/train.py", ".")
    text = (ROOT / "examples/mpi/job.toml").read_text() + "[options.mpi]\ntag_output = true\n"
    log = oarlock("run", oarlock.write("job.toml", text), env=env).stdout
    ends = re.findall(r"\[rank (\d)\] rank \1 of 4: slope 3.000, intercept -2.000", log)
    assert sorted(ends) == [*"0123"]
