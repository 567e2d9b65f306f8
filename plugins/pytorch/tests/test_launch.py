"""What each replica is told to run, and with which variables."""

import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

from oarlock import Client, InputError, Job, JobSpec, Replica
from oarlock_pytorch import PyTorch

TRAIN = "python train.py"
RUN = ["-m", "torch.distributed.run"]
EACH = ["--no-python", "--"]
TEE = {"PET_TEE": "3"}  # one of torchrun's own features


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.delenv("OARLOCK_CONFIG", raising=False)
    monkeypatch.delenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with Client(tmp_path / "home", warn=lambda _: None) as client:
        yield client


def job(launcher=None, **roles):
    options = {"pytorch": {"launcher": launcher}} if launcher else {}
    return {"framework": "pytorch", "roles": roles, "options": options}


def role(command=TRAIN, **keys):
    return {"command": command, **keys}


def column(replicas, name):
    return [replica["env"].get(name) for replica in replicas]


def as_written(command):
    return ["/bin/sh", "-c", command] if isinstance(command, str) else command


@pytest.mark.parametrize(
    ("roles", "names"),
    [
        ({"worker": role(replicas=3)}, ["worker-0", "worker-1", "worker-2"]),
        ({"worker": role(replicas=2), "master": role()}, ["master-0", "worker-0", "worker-1"]),
        ({"master": role()}, ["master-0"]),
    ],
)
def test_each_replica_is_a_rank_and_the_first_hosts_the_store(client, roles, names):
    replicas = client.dry_run(job(**roles))
    count, first = len(names), replicas[0]["env"]
    assert [replica["replica"] for replica in replicas] == names
    for name in ("RANK", "GROUP_RANK", "ROLE_RANK", "NODE_RANK", "PET_NODE_RANK"):
        assert column(replicas, name) == [str(rank) for rank in range(count)]
    for replica in replicas:
        assert replica["command"] == as_written(TRAIN)
        expected = {
            "MASTER_ADDR": first["OARLOCK_HOST"],
            "MASTER_PORT": first["OARLOCK_PORT"],
            "WORLD_SIZE": str(count),
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "TORCHELASTIC_RUN_ID": first["OARLOCK_JOB_ID"],
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        assert expected.items() <= replica["env"].items()


def test_addresses_come_from_the_runtime_and_sizes_from_the_attempt():
    keys = job(worker=role(min_replicas=1, max_replicas=4))
    spec = JobSpec.model_validate({**keys, "max_restarts": 5})
    attempt = Job(id="j", spec=spec, attempt=4, restarts=2, sizes={"worker": 2}, folder=Path())
    workers = [
        Replica(
            role="worker", index=n, rank=n, host=f"w{n}.j", ports={"rendezvous": 7}, job=attempt
        )
        for n in range(2)
    ]
    env = PyTorch(None, None).environment(workers[1], {"master": [], "worker": workers})
    assert (env["MASTER_ADDR"], env["MASTER_PORT"], env["WORLD_SIZE"]) == ("w0.j", "7", "2")
    assert (env["PET_RDZV_ENDPOINT"], env["PET_LOCAL_ADDR"]) == ("w0.j:7", "w1.j")
    assert (env["TORCHELASTIC_RESTART_COUNT"], env["TORCHELASTIC_MAX_RESTARTS"]) == ("2", "5")


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        (["python", "train.py"], ["python", *RUN]),
        (["/my env/bin/python3.12", "-m", "train"], ["/my env/bin/python3.12", *RUN]),
        ("SEED=1 '/my env/python' train.py > log", ["/my env/python", *RUN]),
        ("exec .venv/bin/python train.py", [".venv/bin/python", *RUN]),
        ("cd src && ../venv/bin/python train.py", ["torchrun"]),
        ("$(poetry env info -p)/bin/python train.py", ["torchrun"]),
        (["./train.sh"], ["torchrun"]),
        ("python train.py --launcher torchrun --fast", ["python", *RUN]),
        ("python -m train torchrun --fast", ["python", *RUN]),
        ("python train.py  # was: torchrun train.py", ["python", *RUN]),
        ("echo no torchrun here; python train.py", ["torchrun"]),
        ("python train.py 'unclosed", ["python", *RUN]),
    ],
)
def test_a_launcher_runs_on_the_commands_own_interpreter(client, command, launcher):
    [replica] = client.dry_run(job(worker=role(command, processes=2, env=TEE)))
    assert replica["command"] == [*launcher, *EACH, *as_written(command)]
    assert replica["env"]["PET_NPROC_PER_NODE"] == "2"
    assert "RANK" not in replica["env"]

    [replica] = client.dry_run(job(worker=role(command, processes=2)))
    words = replica["command"]
    assert words[:2] == [launcher[0].replace("torchrun", "python3"), "-S"]
    assert words[words.index("--") + 1 :] == as_written(command)
    assert len(" ".join(words)) < 600


@pytest.mark.parametrize("name", ["PET_MAX_RESTARTS", "TORCHELASTIC_ENABLE_FILE_TIMER"])
@pytest.mark.parametrize("where", ["job", "other role", "shell"])
def test_a_variable_for_torchrun_puts_every_role_under_it(client, monkeypatch, name, where):
    keys = job(master=role(), worker=role(processes=2))
    if where == "shell":
        monkeypatch.setenv(name, "1")
    else:
        (keys if where == "job" else keys["roles"]["master"])["env"] = {name: "1"}
    commands = [replica["command"] for replica in client.dry_run(keys)]
    assert commands == [["python", *RUN, *EACH, *as_written(TRAIN)]] * 2


@pytest.mark.parametrize("interpreter", ["~/python", "$HOME/python", '"${HOME}/python"'])
def test_the_shell_expands_the_interpreter(client, tmp_path, interpreter):
    (tmp_path / "python").symlink_to("/bin/echo")
    command = f"{interpreter} train.py"
    [replica] = client.dry_run(job(worker=role(command, processes=2, env=TEE)))
    shown = subprocess.check_output(replica["command"], env={"HOME": tmp_path}, text=True)
    assert shown == " ".join([*RUN, *EACH, *as_written(command)]) + "\n"


@pytest.mark.parametrize("argument", ["$RANK", "$$", "$$$x", "${local_rank}", "$$local_rank"])
def test_arguments_survive_the_templating_of_torchrun(client, argument):
    [replica] = client.dry_run(job(worker=role(["python", argument], processes=2, env=TEE)))
    assert Template(replica["command"][-1]).safe_substitute(local_rank="0") == argument


@pytest.mark.parametrize(
    "worker", [role(processes=3, env=TEE), role("torchrun --nproc 3 train.py")]
)
def test_one_role_under_torchrun_puts_the_other_under_it(client, worker):
    replicas = client.dry_run(job(master=role(), worker={**worker, "replicas": 2}))
    assert replicas[0]["command"] == ["python", *RUN, *EACH, *as_written(TRAIN)]
    assert column(replicas, "PET_NPROC_PER_NODE") == ["1", "3", "3"]
    assert column(replicas, "PET_NODE_RANK") == ["0", "1", "2"]
    assert column(replicas, "PET_NNODES") == ["3", "3", "3"]
    assert column(replicas, "WORLD_SIZE") == [None, None, None]


@pytest.mark.parametrize(
    "command",
    [
        "torchrun train.py",
        ["/env/bin/torchrun", "-m", "train", "--standalone"],
        "python -u -m torch.distributed.run train.py --nnodes 9",
        ["python3", "-m", "torch.distributed.launch", "--use-env", "train.py"],
        "python prepare.py&&A=1 exec torchrun \\\n  train.py",
        "python prepare.py # first\ntorchrun train.py",
        "uv run torchrun --nnodes=2 --node_rank $NODE_RANK --nproc-per-node gpu train.py",
        "torchrun --nnodes 1:4 --rdzv-backend c10d train.py",
        ["bash", "-lc", "cd src; torchrun train.py"],
    ],
)
def test_a_command_that_calls_torchrun_is_left_alone(client, command):
    replicas = client.dry_run(job(worker=role(command, replicas=2, processes=4)))
    assert [replica["command"] for replica in replicas] == [as_written(command)] * 2
    assert column(replicas, "PET_NPROC_PER_NODE") == ["4", "4"]


@pytest.mark.parametrize(
    ("launcher", "worker", "processes"),
    [
        (None, role("torchrun train.py"), 1),
        (None, role("torchrun train.py", resources={"gpu": 4}), 4),
        (None, role("torchrun train.py", resources={"gpu": 4}, processes=2), 2),
        (None, role("torchrun --nproc_per_node=1 train.py", resources={"gpu": 4}), 1),
        (None, role("torchrun --standalone --nproc-per-node 3 train.py"), 3),
        (None, role(resources={"gpu": 4}), 1),
        ("torchrun", role("./launch.sh", resources={"gpu": 4}), 4),
    ],
)
def test_processes_per_replica(client, launcher, worker, processes):
    [spec] = client.validate(job(launcher, worker=worker))
    assert spec.roles["worker"].processes == processes
    assert client.validate(spec) == [spec]
    [replica] = client.dry_run(spec)
    assert replica["command"] == as_written(worker["command"])
    assert replica["env"]["PET_NPROC_PER_NODE"] == str(processes)


def test_threads_are_shared_between_the_processes_that_a_flag_asks_for(client):
    worker = role("torchrun --nproc-per-node 4 train.py", resources={"cpu": 8})
    assert column(client.dry_run(job(worker=worker)), "OMP_NUM_THREADS") == ["2"]


def test_without_a_launcher_ranks_still_count_processes(client):
    keys = job("none", master=role(processes=2), worker=role(replicas=2, processes=3))
    replicas = client.dry_run(keys)
    assert [replica["command"] for replica in replicas] == [as_written(TRAIN)] * 3
    assert column(replicas, "RANK") == ["0", "2", "5"]
    assert column(replicas, "WORLD_SIZE") == ["8", "8", "8"]
    assert column(replicas, "LOCAL_WORLD_SIZE") == ["2", "3", "3"]
    assert column(replicas, "GROUP_RANK") == ["0", "1", "2"]


def test_a_job_may_tune_nccl_and_torchrun(client):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "PET_TEE": "3"}
    [replica] = client.dry_run(job(worker=role(env=env)))
    assert env.items() <= replica["env"].items()


def torchrun(flags, **keys):
    return job(worker=role(f"torchrun {flags} train.py", **keys))


@pytest.mark.parametrize(
    ("keys", "field", "message"),
    [
        (job(master=role(replicas=2)), "roles.master.replicas", "at most 1"),
        (job(workers=role()), "roles.workers", "did you mean 'worker'"),
        (job(worker=role(env={"RANK": "0"})), "roles.worker.env.RANK", "remove it"),
        (job("mpirun", worker=role()), "options.pytorch.launcher", "'torchrun' or 'none'"),
        (job(worker={"processes": 2}), "roles.worker.command", "if the image calls torchrun"),
        (torchrun("--nproc-per-node 4", processes=2), "roles.worker.processes", "remove one"),
        (torchrun("--nproc-per-node 0"), "roles.worker.command", "choose 1 to"),
        (torchrun("--standalone", replicas=2), "roles.worker.command", "train alone"),
        (torchrun("--nnodes=1", replicas=2), "roles.worker.command", "replicas, 2"),
        (torchrun("--nnodes 1:4", replicas=2), "roles.worker.command", "replicas, 2"),
        (torchrun("--nnodes 2", replicas=2, max_replicas=4), "roles.worker.command", "2 to 4"),
        (torchrun("--node_rank 0", replicas=2), "roles.worker.command", "same rank"),
    ],
)
def test_refusals_name_the_field(client, keys, field, message):
    with pytest.raises(InputError, match=message) as refusal:
        client.validate(keys)
    assert refusal.value.field == field


def test_loading_the_plugin_imports_neither_torch_nor_its_helpers():
    code = "import sys, oarlock_pytorch; print(*sorted(m for m in sys.modules if 'torch' in m))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert loaded == ["oarlock_pytorch", "oarlock_pytorch._job", "oarlock_pytorch._options"]
