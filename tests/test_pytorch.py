"""PyTorch jobs with real torch and gloo."""

import json
import re
import shlex
import sys
import tomllib

import pytest

from scratch import ROOT, eventually

pytestmark = pytest.mark.frameworks

EXAMPLE = ROOT / "examples" / "pytorch"
TRAIN = str(EXAMPLE / "train.py")
QUOTED = shlex.quote(TRAIN)
# Starting a few copies of torch is slow on a busy machine.
PATIENCE = 200
# Not to the log: torchrun adds a traceback there if the first node leaves its exit barrier early.
SHOW = """
    import json, os, pathlib, sys
    pathlib.Path(sys.argv[1] + os.environ["RANK"]).write_text(json.dumps({**os.environ}))
    """


def run(oarlock, roles, *, status=0, **keys):
    job = {"name": "job", "framework": "pytorch", "roles": roles, **keys}
    oarlock("run", oarlock.write("job.json", json.dumps(job)), status=status)
    return oarlock.client.status("job")


def assert_converged(log, world):
    ends = re.findall(r"rank (\d+) of (\d+): final loss (\S+), weights (\w+)", log)
    assert sorted((int(rank), int(of)) for rank, of, _, _ in ends) == [
        (rank, world) for rank in range(world)
    ], log
    [(loss, _)] = {(loss, weights) for _, _, loss, weights in ends}
    assert float(loss) < 0.01  # it starts near 1


def test_the_example_trains(oarlock):
    assert_converged(oarlock("run", EXAMPLE / "job.toml").stdout, world=3)
    [output] = oarlock.client.outputs("pytorch")
    assert [path.name for path in output.iterdir()] == ["checkpoint.pt"]


@pytest.mark.parametrize(
    ("roles", "world"),
    [
        pytest.param(
            {
                "master": {"command": ["python", TRAIN], "processes": 2},
                "worker": {"command": f"python {QUOTED}"},
            },
            3,
            id="master of two processes, worker of one",
        ),
        pytest.param(
            {
                "master": {"command": f"python {QUOTED}"},
                "worker": {
                    "command": ["python", "-m", "torch.distributed.run", TRAIN],
                    "processes": 2,
                },
            },
            3,
            id="master of one process, worker with its own torchrun of two",
        ),
    ],
)
def test_every_rank_ends_with_the_same_weights(oarlock, roles, world):
    assert_converged(oarlock.log(run(oarlock, roles).id), world)


def test_a_script_that_calls_torchrun_inside(oarlock):
    # The replicas meet only if the allocated port outranks the flag, which is no port at all.
    oarlock.write("launch.sh", f"torchrun --master-port 99999 {QUOTED}")
    roles = {"worker": {"command": "sh launch.sh", "replicas": 2}}
    job = run(oarlock, roles, options={"pytorch": {"launcher": "torchrun"}})
    assert_converged(oarlock.log(job.id), world=2)


def test_a_plain_replica_gets_what_torchrun_would_give_it(oarlock):
    oarlock.write("show.py", SHOW)

    def seen(program):
        run(oarlock, {"worker": {"command": [program, "show.py", program], "replicas": 2}})
        return json.loads((oarlock.folder / f"{program}1").read_text())

    plain, real = seen("python"), seen("torchrun")
    assert real.keys() - plain.keys() <= {
        "TORCHELASTIC_ERROR_FILE",
        "TORCHELASTIC_SIGNALS_TO_HANDLE",
    }
    counted = [name for name in real if re.search(r"(RANK|WORLD_SIZE|ROLE_NAME)$", name)]
    assert len(counted) >= 9
    assert {name: plain[name] for name in counted} == {name: real[name] for name in counted}
    assert real["TORCHELASTIC_RUN_ID"] == real["OARLOCK_JOB_ID"]


def test_several_processes_get_what_torchrun_would_give_them(oarlock):
    oarlock.write("show.py", SHOW)

    def seen(program):
        command = [program, "show.py", program]
        roles = {"master": {"command": command}, "worker": {"command": command, "processes": 2}}
        job = run(oarlock, roles)
        for rank in range(3):
            env = json.loads((oarlock.folder / f"{program}{rank}").read_text())
            # Each job has its own id and ports.
            port = env["OARLOCK_PEERS_MASTER"].rpartition(":")[2]
            yield {
                name: value.replace(job.id, "ID").replace(port, "PORT")
                for name, value in env.items()
                if not name.startswith("OARLOCK_") and name != "PYTHONPATH"
            }

    for ours, real in zip([*seen("python")], [*seen("torchrun")], strict=True):
        assert ours.keys() == real.keys()
        different = {name for name in real if ours[name] != real[name]}
        assert different == {"TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE"}
        assert ours["TORCHELASTIC_USE_AGENT_STORE"] == "False"


def test_a_job_that_asks_for_a_feature_of_torchrun_has_it_and_keeps_its_arguments(oarlock):
    oarlock.write("show.py", "import sys; print(sys.argv)")
    # torchrun would take --r for an option of its own, and the rest for templates.
    arguments = ["show.py", "--r", "$$", "${local_rank}", "--", "x"]
    roles = {"worker": {"command": [sys.executable, *arguments], "processes": 2}}
    log = oarlock.log(run(oarlock, roles, env={"PET_TEE": "3"}).id)
    assert all(f"[default{rank}]:{arguments}" in log for rank in range(2)), log


CRASH = """
    import os, signal, sys
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    try:
        dist.barrier()
        if dist.get_rank() == dist.get_world_size() - 1:
            if sys.argv[1] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("bad batch")
        dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("how", "processes", "verdict"),
    [
        ("raise", 1, r"worker-0 (exited with code 1:|raised) ValueError: bad batch"),
        ("kill", 1, r"worker-0 was killed by SIGKILL \(exit code 137\)"),
        ("raise", 2, r"worker-0 (exited with code 1:|raised) ValueError: bad batch( \(rank 2\))?"),
        ("kill", 2, r"worker-0 (exited with code 1:|raised) rank 2 was killed by SIGKILL"),
    ],
    ids=["exception", "SIGKILL", "exception in one of several", "SIGKILL in one of several"],
)
def test_the_verdict_names_the_rank_that_failed(oarlock, how, processes, verdict):
    oarlock.write("crash.py", CRASH)
    command = ["python", "crash.py", how]
    roles = {"master": {"command": command}, "worker": {"command": command, "processes": processes}}
    job = run(oarlock, roles, status=1)
    assert re.fullmatch(verdict, job.reason), oarlock.log(job.id)


def test_the_verdict_names_the_rank_that_failed_under_torchrun(oarlock):
    oarlock.write("crash.py", CRASH)
    job = run(oarlock, {"worker": {"command": "torchrun crash.py raise", "processes": 2}}, status=1)
    assert job.reason == "worker-0 exited with code 1: ValueError: bad batch (rank 1)"


def test_an_error_before_any_group_is_not_hidden_by_torchrun(oarlock):
    oarlock.write("early.py", "import os\nif os.environ['RANK'] == '1':\n    import absent")
    job = run(oarlock, {"worker": {"command": "torchrun early.py", "processes": 2}}, status=1)
    assert job.reason == (
        "worker-0 exited with code 1: ModuleNotFoundError: No module named 'absent' (rank 1)"
    )


def test_a_restart_resumes_from_the_checkpoint(oarlock):
    oarlock.write(
        "flaky.py",
        f"""
        import os, sys
        sys.path.insert(0, {str(EXAMPLE)!r})
        import model, train

        def samples(count, seed):
            first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
            if first and os.environ["RANK"] == "1" and seed == 90:
                raise OSError("unreadable shard")
            return model.samples(count, seed)

        train.samples = samples
        train.main()
        """,
    )
    role = {"command": "python flaky.py"}
    job = run(oarlock, {"master": role, "worker": role}, max_restarts=1, restart_backoff=0)
    assert (job.attempt, job.restarts) == (2, 1)
    messages = [event.message for event in oarlock.client.events(job.id)]
    assert any(re.match("worker-0 .*OSError: unreadable shard", text) for text in messages), (
        messages
    )
    log = oarlock.log(job.id, attempt=2)
    assert log.count("resuming at step 80 ") == 2
    assert "step 80: loss" not in log
    assert_converged(log, world=2)


def test_an_elastic_job_goes_from_two_ranks_to_four_and_back(oarlock):
    oarlock.configure('[scheduling]\ncooldown = "1h"')  # only `scale` resizes it
    keys = tomllib.loads((EXAMPLE / "elastic.toml").read_text())
    # It cannot finish before its third attempt, however slow the test is.
    keys["roles"]["worker"]["command"] += (
        " $([ $OARLOCK_ATTEMPT = 3 ] && echo --steps 400 --pause 0 || echo --steps 1000000)"
        " --save-every 10"
    )
    job = oarlock.client.submit({**keys, "working_dir": str(EXAMPLE)}).id

    def saved(attempt):
        return [int(n) for n in re.findall(r"step (\d+): loss", oarlock.log(job, attempt=attempt))]

    for attempt, size in ((1, 4), (2, 2)):
        oarlock.until(job, "running", attempt, PATIENCE)
        eventually(lambda attempt=attempt: saved(attempt), PATIENCE)
        oarlock("scale", "elastic", size)
    info = oarlock.client.wait(job, PATIENCE)

    assert (info.status, info.attempt, info.restarts) == ("succeeded", 3, 0), info.reason
    assert oarlock.log(job, attempt=1).count("of 2: starting at step 0 ") == 2
    for attempt, world in ((2, 4), (3, 2)):
        steps = re.findall(
            rf"of {world}: resuming at step (\d+)", oarlock.log(job, attempt=attempt)
        )
        last = saved(attempt - 1)[-1]
        # The stop can come between a checkpoint and the line that announces it.
        assert steps in ([str(last)] * world, [str(last + 10)] * world)
    assert_converged(oarlock.log(job, attempt=3), world=2)
