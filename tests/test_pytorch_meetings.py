"""Whether ranks met, and how long they have to stop, with real torch."""

import json

import pytest

from savers import SAVER
from scratch import eventually

pytestmark = pytest.mark.frameworks

HEAD = """\
import datetime, os, sys, torch, torch.distributed as dist
rank, host, port = int(os.environ["RANK"]), os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
"""
OWN_RANKS = """
def child(n):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{rank}", rank=n, world_size=2)
    dist.barrier()
torch.multiprocessing.start_processes(child, nprocs=2, start_method="fork")
"""
LEFT_WAITING = """
if rank == 0:
    import oarlock, time
    while oarlock.Client().status("job").replicas[1].status != "succeeded":
        time.sleep(0.1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=1))
"""


def run(oarlock, code, status=0, command="python script.py", keys=None, **role):
    oarlock.write("script.py", HEAD + code)
    roles = {"worker": {"command": command, **(role or {"replicas": 2})}}
    job = {"name": "job", "framework": "pytorch", "roles": roles, **(keys or {})}
    oarlock("run", oarlock.write("job.json", json.dumps(job)), status=status)
    return oarlock.client.status("job").warnings


MEETINGS = {
    "a file, then an abrupt exit": """
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
dist.barrier(); dist.destroy_process_group(); os._exit(0)
""",
    "a device mesh": 'dist.init_device_mesh("cpu", (2,)); dist.barrier()',
    "RPC": """
import torch.distributed.rpc as rpc
options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"], _channels=["basic"])
rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options); rpc.shutdown()
""",
    "a bare store": "dist.TCPStore(host, int(port), 2, rank == 0)",
    "child processes": """
def child(_):
    dist.init_process_group("gloo"); dist.barrier()
torch.multiprocessing.start_processes(child, start_method="fork")
""",
}


@pytest.mark.parametrize("way", MEETINGS)
def test_ranks_that_met_are_not_warned_of(oarlock, way):
    assert run(oarlock, MEETINGS[way]) == ()


def test_a_meeting_in_an_earlier_attempt_counts(oarlock):
    code = 'if os.environ["OARLOCK_ATTEMPT"] == "1": dist.init_process_group("gloo"); sys.exit(1)'
    assert run(oarlock, code, keys={"max_restarts": 1, "restart_backoff": 0}) == ()


@pytest.mark.parametrize(
    ("code", "how", "cause"),
    [
        (
            "",
            {"command": "torchrun script.py", "processes": 2},
            "never called torch.distributed.init_process_group",
        ),
        (
            "torch.optim.Optimizer([torch.ones(1)], {})",
            {"command": "sh start.sh"},
            "never called torch.distributed.init_process_group",
        ),
        (
            'dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)',
            {},
            "each formed a group of one",
        ),
        ('dist.init_process_group("gloo")', {"command": "sh alone.sh"}, "--standalone"),
        (
            'assert sys.path[1] == os.path.expanduser("~/my src")',
            {"command": "export PYTHONPATH=lib; PYTHONPATH=~/'my src' python script.py"},
            "never called torch.distributed.init_process_group",
        ),
        (OWN_RANKS, {}, "formed a group of their own"),
        (
            LEFT_WAITING,
            {"status": 1},
            "worker-1 ended without calling init_process_group, where worker-0 waited",
        ),
    ],
    ids=[
        "under torchrun",
        "in a shell script",
        "groups of one",
        "standalone",
        "own path",
        "own ranks",
        "left waiting",
    ],
)
def test_ranks_that_stayed_apart(oarlock, code, how, cause):
    oarlock.write("start.sh", "python script.py")
    oarlock.write("alone.sh", "torchrun --standalone --nnodes 1 script.py")
    [warning] = run(oarlock, code, **how)
    assert "process group" in warning
    assert cause in warning


def test_ranks_have_the_whole_grace_period(oarlock):
    # By itself, torchrun kills them after 30 seconds.
    script = """
        import os, signal, time
        def save(*_):
            time.sleep(33)
            os.write(1, b"saved\\n")
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
        os.write(1, b"ready\\n")
        signal.pause()
    """
    flags = ("-f", "pytorch", "--processes", 2, "--grace-period", "2m")
    oarlock.write("save.py", script)
    jobs = [oarlock.submit(*flags, "--", program, "save.py") for program in ("python", "torchrun")]
    eventually(lambda: all(oarlock.log(job).count("ready") == 2 for job in jobs), 200)
    oarlock("stop", *jobs)
    for job in jobs:
        oarlock.client.wait(job, 200)
        assert oarlock.log(job).count("saved") == 2


LOADER = """
    import os, signal, time, torch
    terms = []
    batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
    next(batches)
    signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
    os.write(1, b"ready\\n")
    while not terms:
        time.sleep(0.01)
    time.sleep(1)
    for _ in range(10):
        next(batches)
    os.write(1, f"saved after {len(terms)}\\n".encode())
"""


@pytest.mark.parametrize("flag", ["-n", "--processes"])
def test_a_rank_with_a_data_loader_saves_when_it_is_stopped(oarlock, flag):
    script = oarlock.write("save.py", LOADER)
    job = oarlock.submit("-f", "pytorch", flag, 2, "--grace-period", "1h", "python", script)
    eventually(lambda: oarlock.log(job).count("ready") == 2, 200)
    oarlock("stop", job)
    assert oarlock.log(job).count("saved after 1") == 2, oarlock.log(job)


def test_under_torchrun_a_rank_saves_before_its_helpers_are_stopped(oarlock):
    oarlock.write("save.py", SAVER)
    oarlock.write(
        "rank.sh",
        """
        case $RANK in
        0) exec python save.py ;;
        1) python save.py; true ;;
        2) trap : TERM; python save.py ;;
        esac
        """,
    )
    flags = ("--processes", 3, "--grace-period", "1h")
    job = oarlock.submit(*flags, "--", "torchrun", "--no-python", "sh", "rank.sh")
    eventually(lambda: oarlock.log(job).count("up") == 3, 200)
    oarlock("stop", job)
    assert oarlock.log(job).count("saved after 1 TERM") == 3, oarlock.log(job)


def test_torchruns_own_restarts_end_a_rank_whole(oarlock):
    # Rank 1 can take the lock again only once all of its last round has gone.
    script = """
        round=$TORCHELASTIC_RESTART_COUNT
        if [ $RANK = 1 ]; then
          flock -w 60 lock sh -c "touch held-$round; [ $round = 2 ] || sleep 600" || touch left
        else
          until [ -e held-$round ] || [ -e left ]; do sleep 0.01; done; [ $round = 2 ]
        fi
    """
    command = "torchrun --nproc-per-node 2 --max-restarts 2 --no-python bash"
    oarlock("run", "-f", "pytorch", *command.split(), oarlock.write("rank.sh", script))
    assert not (oarlock.folder / "left").exists()


def test_an_older_torchrun_gets_the_grace_period_too(oarlock):
    # Its agent closes the ranks with a signal and no timeout; after a failure, with neither.
    script = """
        import signal, types
        from torch.distributed.elastic.multiprocessing.api import PContext
        class Ranks:
            _close = staticmethod(lambda death_sig, timeout: print("waits", timeout))
            __getattr__ = lambda self, name: ()
        PContext.close(Ranks(), signal.SIGTERM)
        PContext.close(Ranks())
    """
    oarlock.write("old.py", script)
    log = oarlock("run", "-f", "pytorch", "--grace-period", "2m", "--", "python", "old.py").stdout
    assert log.split() == ["waits", "120", "waits", "30"]
