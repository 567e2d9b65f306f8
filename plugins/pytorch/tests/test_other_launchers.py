"""Commands that call `accelerate launch`, `fabric run` or `deepspeed`, and doubtful requests."""

import re
import subprocess

import pytest

from oarlock import InputError
from oarlock_pytorch import PyTorch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the client repeats them

ONE_MACHINE = "--num_machines 1 --machine_rank 0"
ADDRESS = "--main_process_ip 127.0.0.1 --main_process_port PORT"
SECOND_OF_TWO = "--num_machines 2 --machine_rank 1 --num_processes {} "
SECOND_OF_TWO += f"--deepspeed_multinode_launcher standard {ADDRESS}"


@pytest.fixture(autouse=True)
def _gpus(oarlock):
    oarlock.configure('[runtimes.local]\ntype = "local"\ncapacity = { gpu = 16 }')


def job(command, launcher="auto", gpu=0, **keys):
    role = {"command": command, "resources": {"gpu": gpu}, **keys}
    options = {"pytorch": {"launcher": launcher}}
    return {"framework": "pytorch", "roles": {"worker": role}, "options": options}


def received(oarlock, keys):
    """The arguments with which the last replica calls its launchers, here a script that prints."""
    for name in ("accelerate", "fabric", "deepspeed"):
        oarlock.write(f"bin/{name}", '#!/bin/sh\nprintf "%s\\n" "$@"').chmod(0o755)
    replica = oarlock.client.dry_run(keys)[-1]
    env = {**replica["env"], "PATH": f"{oarlock.folder / 'bin'}:/usr/bin:/bin"}
    words = subprocess.check_output(replica["command"], env=env, text=True).splitlines()
    return ["PORT" if word == env["MASTER_PORT"] else word for word in words]


@pytest.mark.parametrize(
    ("keys", "arguments", "processes"),
    [
        (
            job("accelerate launch --num_processes 2 s.py", processes=2),
            f"launch --num_processes 2 {ONE_MACHINE} {ADDRESS} s.py",
            2,
        ),
        (
            job(["accelerate", "launch", "--cpu", "s.py", "--num_processes", "9"], gpu=4),
            f"launch --cpu {ONE_MACHINE} --num_processes 4 {ADDRESS} s.py --num_processes 9",
            4,
        ),
        (
            job("accelerate launch --config_file c s.py", gpu=4),
            f"launch --config_file c {ONE_MACHINE} {ADDRESS} s.py",
            1,
        ),
        (
            job("accelerate launch --config_file c s.py", processes=2),
            f"launch --config_file c {ONE_MACHINE} --num_processes 2 {ADDRESS} s.py",
            2,
        ),
        (
            job("fabric run --node-rank $RANK --num-nodes $WORLD_SIZE s.py", replicas=2, gpu=3),
            "run --node-rank 1 --num-nodes 2 --devices 3 s.py",
            3,
        ),
        (job("accelerate launch -m s"), f"launch -m {ONE_MACHINE} {ADDRESS} s", 1),
        (
            job("cd . && accelerate launch \\\n --num_processes=4 s.py", replicas=2),
            f"launch --num_processes=4 {SECOND_OF_TWO.format(4)} s.py",
            2,
        ),
        (
            job("""sh -c "accelerate launch --num_processes 2 s.py" """, replicas=2, gpu=2),
            f"launch --num_processes 2 {SECOND_OF_TWO.format(4)} s.py",
            2,
        ),
        (job("accelerate launch --num_processes 1 s.py"), "launch --num_processes 1 s.py", 1),
        (
            job("fabric run --strategy ddp s.py", replicas=2, processes=3),
            "run --strategy ddp --devices 3 --num-nodes 2 --node-rank 1 s.py",
            3,
        ),
        (
            job("fabric run s.py --fast --devices 0,1"),
            "run --num-nodes 1 --node-rank 0 s.py --fast --devices 0,1",
            2,
        ),
        (job("deepspeed s.py", gpu=2, processes=2), "--master_port PORT s.py", 2),
        (job("deepspeed s.py", processes=2), "--master_port PORT --num_gpus 2 s.py", 2),
        (
            job("deepspeed --num_gpus=2 s.py", gpu=2),
            "--num_gpus=2 --master_port PORT --num_gpus -1 s.py",
            2,
        ),
        (
            job("deepspeed a.py; deepspeed b.py", gpu=2),
            "--master_port PORT a.py --master_port PORT b.py",
            2,
        ),
    ],
)
def test_one_launcher_is_told_the_size_and_the_port(oarlock, keys, arguments, processes):
    assert received(oarlock, keys) == arguments.split()
    [spec] = oarlock.client.validate(keys)
    assert spec.roles["worker"].processes == processes
    assert oarlock.client.validate(spec) == [spec]


def test_arguments_stay_as_they_are(oarlock):
    arguments = ["s.py", "two words", "$HOME", "'", "$(false)", *"abcdefgh"]
    keys = job(["accelerate", "launch", *arguments], replicas=2)
    assert received(oarlock, keys) == ["launch", *SECOND_OF_TWO.format(2).split(), *arguments]


@pytest.mark.parametrize(
    "command",
    [
        "pip install deepspeed accelerate && python s.py",
        "conda run -n deepspeed python s.py",
        "uv run --with deepspeed s.py",
        "python s.py --strategy deepspeed config.py",
        "cd deepspeed; python s.py accelerate launch x",
    ],
)
def test_a_launcher_that_is_only_mentioned_is_not_one(oarlock, command):
    [replica] = oarlock.client.dry_run(job(command, processes=2))
    assert replica["command"][-4:] == ["--", "/bin/sh", "-c", command]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (job("accelerate launch --num_processes 4 s.py", processes=2), "remove one"),
        (job("accelerate launch --num_processes 3 s.py", replicas=2), "between 2 replicas"),
        (job("accelerate launch --num_machines 3 s.py", replicas=2), "replicas, 2"),
        (job("fabric run --node-rank 0 s.py", replicas=2), "same rank"),
        (job("fabric run --devices 4 s.py", processes=2), "--devices 4; remove one"),
        (job("deepspeed s.py", replicas=2), "train alone"),
    ],
)
def test_flags_that_contradict_the_job(oarlock, keys, message):
    with pytest.raises(InputError, match=message):
        oarlock.client.validate(keys)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        (job("python s.py", processes=4, gpu=1), "1 GPU for 4 processes.*use --gpu 4"),
        (job("python s.py", gpu=2), "2 GPUs for 1 process;.*use --processes 2"),
        (job("python s.py", gpu=4, processes=2), "use --processes 4$"),
        (job("torchrun --nproc-per-node 4 s.py", gpu=2), "use --gpu 4"),
        (job("torchrun --nproc-per-node 1 s.py", gpu=2), "leave out .* --nproc-per-node"),
        (job("deepspeed --num_gpus 1 s.py", gpu=2), "leave out .* --num_gpus"),
        (job("python s.py", gpu=2, processes=2), None),
        (job("python s.py", gpu=1, replicas=4), None),
        (job("python s.py", processes=4), None),
        (job("torchrun s.py", gpu=2), None),
        (job("torchrun --nproc-per-node $N s.py", gpu=4, processes=2), None),
        (job("accelerate launch s.py", gpu=2), None),
        (job("sh launch.sh", "torchrun", gpu=2), None),
        (job("python s.py", "kubeflow", gpu=2), None),
    ],
)
def test_gpus_and_processes_that_do_not_match(oarlock, keys, advice):
    [spec] = oarlock.client.validate(keys)
    warnings = PyTorch(None, None).submission_warnings(spec)
    assert len(warnings) == bool(advice)
    assert all(re.search(advice, warning) for warning in warnings), warnings


def test_a_pytorchjob_does_not_look_like_torchrun(oarlock):
    env = oarlock.client.dry_run(job("python s.py", "kubeflow", replicas=2))[1]["env"]
    assert (env["LOCAL_RANK"], env.get("TORCHELASTIC_RUN_ID")) == ("0", None)


def test_no_variable_moves_a_job_to_cpus(oarlock):
    env = oarlock.client.dry_run(job("python s.py", replicas=2))[0]["env"]
    assert not env.keys() & {"ACCELERATE_USE_CPU", "LT_ACCELERATOR", "PL_TRAINER_ACCELERATOR"}
