"""What a Paddle job is given, and which jobs are refused."""

import subprocess
import sys

import pytest

from oarlock import InputError, Job, Replica
from oarlock_paddle import PaddleJob

ELASTIC = {"min_replicas": 1, "max_replicas": 3}
TOLERANT = {"fault_tolerant": True}
LAUNCH = "python -m paddle.distributed.launch train.py"


def job(options=None, **roles):
    """Each role is a number of replicas, or its keys."""
    tables = {name: r if isinstance(r, dict) else {"replicas": r} for name, r in roles.items()}
    return {
        "name": "My model!",
        "framework": "paddle",
        "options": {"paddle": options or {}},
        "roles": {name: {"command": ["train"], **table} for name, table in tables.items()},
    }


def environments(oarlock, keys):
    return {pod["replica"]: pod["env"] for pod in oarlock.client.dry_run(keys)}


@pytest.mark.parametrize("role", ["worker", "trainer"])
def test_collective_ranks_agree_on_their_endpoints(oarlock, role):
    ranks = list(environments(oarlock, job(**{role: 3})).values())
    endpoints = [env["PADDLE_CURRENT_ENDPOINT"] for env in ranks]
    assert len(set(endpoints)) == 3
    for rank, env in enumerate(ranks):
        assert env["PADDLE_TRAINER_ID"] == str(rank)
        assert env["PADDLE_TRAINERS_NUM"] == "3"
        assert env["PADDLE_TRAINER_ENDPOINTS"] == ",".join(endpoints)
        assert env["PADDLE_MASTER"] == endpoints[0]
        assert env["PADDLE_DISTRI_BACKEND"] == "gloo"
        assert not env.keys() & {"TRAINING_ROLE", "FLAGS_enable_pir_api", "FLAGS_selected_gpus"}


def test_a_gpu_rank_uses_the_first_device_that_it_sees(oarlock):
    oarlock.configure('[runtimes.local]\ntype = "local"\ncapacity = { gpu = 2 }')
    env = environments(oarlock, job(worker={"replicas": 2, "resources": {"gpu": 1}}))["worker-1"]
    assert (env["CUDA_VISIBLE_DEVICES"], env["FLAGS_selected_gpus"]) == ("1", "0")
    assert env["PADDLE_INIT_USE_GPU"] == "1"
    assert "PADDLE_DISTRI_BACKEND" not in env


def test_each_pserver_finds_itself_in_the_list(oarlock):
    envs = environments(oarlock, job(trainer=3, pserver=2))
    own = [f"{envs[n]['POD_IP']}:{envs[n]['PADDLE_PORT']}" for n in ("pserver-0", "pserver-1")]
    assert len(envs) == 5
    for name, env in envs.items():
        role, index = name.split("-")
        assert env["PADDLE_PSERVERS_IP_PORT_LIST"] == ",".join(own)
        assert env["TRAINING_ROLE"] == role.upper()
        assert env["PADDLE_TRAINERS_NUM"] == "3"
        assert env.get("PADDLE_TRAINER_ID") == (index if role == "trainer" else None)
        assert env["PADDLE_WITH_GLOO"] == ("1" if role == "trainer" else "0")
        assert env["FLAGS_enable_pir_api"] == "0"


def test_a_fault_tolerant_job_has_no_barriers(oarlock):
    pods = oarlock.client.dry_run(job(TOLERANT, pserver=1, trainer=2))
    assert [pod["env"]["PADDLE_WITH_GLOO"] for pod in pods] == ["0"] * 3
    assert [pod["command"] for pod in pods] == [["train"]] * 3


def test_training_job_variables_are_defaults(oarlock):
    trainer = {"replicas": 3, "resources": {"cpu": "10m"}, "env": {"PSERVERS": "mine"}}
    envs = environments(oarlock, job({"passes": 7}, pserver=2, trainer=trainer))
    expected = {
        "PADDLE_JOB_NAME": "My model!",
        "TRAINERS": "3",
        "PSERVERS": "2",
        "PADDLE_INIT_NUM_GRADIENT_SERVERS": "3",
        "PADDLE_INIT_NUM_PASSES": "7",
        "PADDLE_INIT_USE_GPU": "0",
        "PADDLE_INIT_TRAINER_COUNT": "1",
    }
    assert {name: envs["pserver-0"][name] for name in expected} == expected
    assert envs["trainer-0"]["PSERVERS"] == "mine"


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({}, {}),
        (TOLERANT, {"restart_limit": 5}),
        ({**TOLERANT, "restart_limit": 0}, {}),
    ],
)
def test_validate_shows_the_defaults(oarlock, given, added):
    (spec,) = oarlock.client.validate(job(given, pserver=1, trainer=1))
    assert spec.options["paddle"] == {"fault_tolerant": False, "passes": 1, **given, **added}
    assert oarlock.client.validate(spec) == [spec]


@pytest.mark.parametrize("keys", [job(trainer=ELASTIC), job(TOLERANT, pserver=1, trainer=ELASTIC)])
def test_jobs_that_may_be_elastic(oarlock, keys):
    assert oarlock.client.validate(keys)[0].elastic_role == "trainer"


@pytest.mark.parametrize(
    ("keys", "field", "fix"),
    [
        (job(pserver=1, trainer=ELASTIC), "roles.trainer.max_replicas", "fault_tolerant = true"),
        (job(TOLERANT, pserver=ELASTIC, trainer=1), "roles.pserver.max_replicas", "fixed number"),
        (job(TOLERANT, worker=2), "options.paddle.fault_tolerant", "max_restarts"),
        (job({"restart_limit": 1}, worker=2), "options.paddle.restart_limit", "max_restarts"),
        (job({"restart_limit": -1}, worker=1), "options.paddle.restart_limit", "equal to 0"),
        (job({"passes": True}, worker=1), "options.paddle.passes", "integer"),
        (job({"fault_tolerent": 1}, worker=1), "options.paddle.fault_tolerent", "'fault_tolerant'"),
        (job(master=1, worker=2), "roles.master", "add a trainer"),
        (job(master=1, pserver=1, trainer=1), "roles.master", "fault_tolerant = true"),
        (job(TOLERANT, master=2, pserver=1, trainer=1), "roles.master.replicas", "at most 1"),
        (job(trainer=1, worker=1), "roles.worker", "keep one"),
        (job(pserver=2), "roles", "add [roles.trainer]"),
        (job(worker={"env": {"PADDLE_MASTER": "x"}}), "roles.worker.env.PADDLE_MASTER", "remove"),
        (job(worker={"command": LAUNCH, **ELASTIC}), "roles.worker.command", "python train.py"),
        (
            job(worker={"command": "fleetrun --server_num=2 a.py"}),
            "roles.worker.command",
            "pserver",
        ),
    ],
)
def test_refusals_name_the_field_and_the_fix(oarlock, keys, field, fix):
    with pytest.raises(InputError) as refusal:
        oarlock.client.submit(keys)
    assert refusal.value.field == field
    assert fix in refusal.value.message
    assert oarlock.client.list() == []


@pytest.mark.parametrize(
    "command",
    [
        LAUNCH,
        LAUNCH.split(),
        ["bash", "-c", "cd src && python3 -u -mpaddle.distributed.fleet.launch train.py"],
        "/usr/bin/fleetrun train.py",
    ],
)
def test_the_launcher_runs_only_alone(oarlock, command):
    with pytest.raises(InputError, match="run the script itself"):
        oarlock.client.validate(job(worker={"replicas": 2, "command": command}))
    env = environments(oarlock, job(worker={"command": command}))["worker-0"]
    assert env["PADDLE_NNODES"] == "1"
    assert "PADDLE_TRAINER_ENDPOINTS" not in env


def test_a_script_that_is_named_like_the_launcher_is_not_refused(oarlock):
    assert len(environments(oarlock, job(worker={"replicas": 2, "command": "fleetrun.py"}))) == 2


def test_labels_and_addresses_as_on_a_cluster(oarlock, tmp_path):
    (spec,) = oarlock.client.validate(job(TOLERANT, master=1, pserver=1, trainer=1))
    sizes = dict.fromkeys(spec.roles, 1)
    attempt = Job(id="my-model-b2", spec=spec, attempt=1, sizes=sizes, folder=tmp_path)
    master, pserver, trainer = replicas = [
        Replica(role=role, index=0, rank=rank, host=f"{role}.svc", ports={"main": 7}, job=attempt)
        for rank, role in enumerate(sizes)
    ]
    paddle = PaddleJob(runtime=None, gang=None)
    assert paddle.labels(master) == {"paddle-job-master": "my-model-b2"}
    assert paddle.labels(pserver) == {"paddle-job-pserver": "my-model-b2"}
    assert paddle.labels(trainer) == {"paddle-job": "my-model-b2"}
    env = paddle.environment(pserver, {replica.role: [replica] for replica in replicas})
    assert env["PADDLE_PSERVERS_IP_PORT_LIST"] == "pserver.svc:7"
    assert (env["POD_IP"], env["PADDLE_PORT"]) == ("pserver.svc", "7")


def test_the_plugin_does_not_import_paddle():
    code = "import sys, oarlock_paddle; print({'paddle', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        (job(worker={"replicas": 2, "resources": {"gpu": 2}}), "-n 4 --gpu 1"),
        (job(worker={"command": "python train.py", "resources": {"gpu": 2}}), "-n 2 --gpu 1"),
        (job(worker={"replicas": 2, "resources": {"gpu": 1}}), None),
        (job(worker={"command": LAUNCH, "resources": {"gpu": 2}}), None),
        (job(worker={"command": "sh launch.sh", "resources": {"gpu": 2}}), None),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")  # the client repeats them
def test_gpus_that_no_rank_would_use(oarlock, keys, advice):
    [spec] = oarlock.client.validate(keys)
    warnings = PaddleJob(None, None).submission_warnings(spec)
    assert [warning.partition("use ")[2] for warning in warnings] == [advice] * bool(advice)


@pytest.mark.parametrize(
    ("command", "warned"),
    [
        ("python -c pass", True),
        (["python", "-c", "import os, pickle; pickle.dumps(os.system)"], True),
        ("true", False),
        ("python -I -c pass", False),
        ("python -c pass && PYTHONPATH=src python -c pass", False),
        ("python -c pass && /bin/true", False),
        ("""python -c 'import os\nos.system("true")'""", False),
    ],
)
def test_only_ranks_that_were_observed_are_warned_of(oarlock, command, warned):
    submitted = oarlock.client.submit(job(worker={"command": command, "replicas": 2}))
    info = oarlock.client.wait(submitted.id, 60)
    assert info.status == "succeeded"
    assert ["process group" in warning for warning in info.warnings] == [True] * warned
