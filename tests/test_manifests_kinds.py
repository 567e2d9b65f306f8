"""What a Job, JobSet, TrainJob, MPIJob or RayJob means as a job."""

import copy
import csv
import json
import re
import tomllib

import pytest

from foreign import manifest, replica
from kinds import (
    INDEX,
    batch_job,
    convert,
    gossiping_job_set,
    indexed,
    job_set,
    label,
    mpi_job,
    pod,
    ray_job,
    replicated,
    runtime,
    shell,
    sizes,
    step,
    train_job,
)
from oarlock import Client, InputError, Source
from oarlock_manifests import ManifestReader
from oarlock_manifests._convert import as_toml
from scratch import ROOT

SAMPLES = ROOT.parent / "shared/data/more-manifests"


def gpus(count):
    return {"limits": {"nvidia.com/gpu": count}}


def test_the_public_samples_convert():
    if not SAMPLES.is_dir():
        pytest.skip("the public manifests are other people's files, and not beside this checkout")
    rows = csv.DictReader((SAMPLES / "SOURCES.tsv").read_text().splitlines(), delimiter="\t")
    rows = [row for row in rows if row["file"].endswith(".yaml")]
    assert rows
    for row in rows:
        jobs = ManifestReader().read(Source.read(SAMPLES / row["file"]), lambda _: None)
        found = {name: role["replicas"] for job in jobs for name, role in job["roles"].items()}
        counts = re.findall(r"(?:([\w-]+)=)?(\d+)", row["expected_replicas"])
        names = {"": "worker", "node": "worker"}
        assert found == {names.get(name, name.lower()): int(n) for name, n in counts}, row["file"]
        assert [tomllib.loads(as_toml(job)) for job in jobs] == jobs


# Job


@pytest.mark.parametrize(
    ("spec", "replicas", "sweep"),
    [
        ({}, 1, None),
        ({"parallelism": 3}, 3, None),
        ({"parallelism": 9, "completions": 3}, 3, None),
        ({"completions": 3}, 1, {"grid": {"index": "0..2"}, "max_parallel": 1}),
        ({"parallelism": 2, "completions": 5}, 1, {"grid": {"index": "0..4"}, "max_parallel": 2}),
    ],
)
def test_a_job_is_a_gang_or_a_sweep(spec, replicas, sweep):
    [job], _ = convert(batch_job(**spec))
    assert (sizes(job), job.sweep, job.max_restarts) == ({"worker": replicas}, sweep, 6)
    assert job.env == {}


def test_each_point_of_a_sweep_has_its_index_and_keeps_its_braces(oarlock):
    script = 'echo "$JOB_COMPLETION_INDEX $(N) {index} ${HOSTNAME##*-}"'
    job = indexed(3, shell(script, env=[label("N", INDEX)]), parallelism=2)
    ended = oarlock.json("run", "-", input=json.dumps(job))
    assert [oarlock.log(point["id"]) for point in ended] == [
        f"{n} {n} {{index}} {n}\n" for n in range(3)
    ]


def test_a_jobs_policies():
    rules = [
        {"action": "Count", "onExitCodes": {"operator": "In", "values": [3]}},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [4]}},
        {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [1]}},
        {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]},
    ]
    spec = {"backoffLimit": 2, "activeDeadlineSeconds": 90, "ttlSecondsAfterFinished": 5}
    spec |= {"suspend": True, "successPolicy": {"rules": [{"succeededCount": 1}]}}
    [job], warnings = convert(indexed(2, podFailurePolicy={"rules": rules}, **spec))
    assert (job.max_restarts, job.timeout, job.ttl, job.suspend) == (2, 90, 5, True)
    assert (job.fatal_exit_codes, job.max_disruptions) == ((2, *range(5, 256)), 0)
    assert re.findall(r"(?m)^spec\.(\S+):", warnings) == [
        *("backoffLimit", "podFailurePolicy.rules[1]", "successPolicy")
    ]
    [job], _ = convert(indexed(2, pod({"activeDeadlineSeconds": 7}), backoffLimit=0))
    assert job.timeout == 7


@pytest.mark.parametrize(
    ("word", "becomes"),
    [
        ("demo-1.net", "$(OARLOCK_HOST_WORKER_1)"),
        ("tcp://demo-0.net.team.svc.cluster.local:80", "tcp://$(OARLOCK_HOST_WORKER_0):80"),
        ("demo-0.net,demo-1.net", "$(OARLOCK_HOST_WORKER_0),$(OARLOCK_HOST_WORKER_1)"),
        ("--master_addr=demo-0", "--master_addr=$(OARLOCK_HOST_WORKER_0)"),
        ("demo-$(JOB_COMPLETION_INDEX).net", "$(OARLOCK_HOST)"),
        ("${A:-demo-0.net}", "${A:-$(OARLOCK_HOST_WORKER_0)}"),
        ("--host=leader", "--host=$(OARLOCK_HOST_WORKER_1)"),
        *((word, word) for word in ("demo-0", "demo-0.pt", "/data/demo-0.net", "leader")),
    ],
)
def test_host_names(word, becomes):
    selector = {"job-name": "demo", INDEX: "1"}
    service = manifest("v1", "Service", {"name": "leader"}, selector=selector)
    [job], warnings = convert(service, indexed(2, pod({"subdomain": "net"}, command=["a", word])))
    assert job.roles["worker"].command == ("a", becomes)
    assert "will not resolve" not in warnings


@pytest.mark.parametrize("word", ["f'demo-{i}.net'", "demo-2.net"])
def test_a_host_name_that_cannot_be_replaced_is_named(word):
    _, warnings = convert(indexed(2, pod({"subdomain": "net"}, command=["a", word])))
    assert re.search(r"names a pod as in 'demo-.*will not resolve", warnings)


@pytest.mark.parametrize(("word", "port"), [("a", "$(OARLOCK_PORT_WORKER_0)"), ("-p=99", "99")])
def test_the_masters_port_is_allocated_unless_it_is_written_elsewhere(word, port):
    env = [{"name": "MASTER_ADDR", "value": "demo-0.net"}, {"name": "MASTER_PORT", "value": "99"}]
    [job], _ = convert(indexed(2, pod({"subdomain": "net"}, command=[word], env=env)))
    assert job.env["MASTER_PORT"] == port


# JobSet


def test_a_job_set_runs_here_as_it_does_once_converted(oarlock):
    path = oarlock.write("set.json", json.dumps(gossiping_job_set()))
    converted = oarlock.write("set.toml", oarlock("convert", path).stdout)
    assert oarlock.json("validate", converted) == oarlock.json("validate", path)
    job = oarlock.json("run", path)["id"]
    for name, labels in {"boss-0": "boss 0 0 0", "work-1-1": "work 1 2 1"}.items():
        assert oarlock.log(job, replica=name).split() == [
            *f"demo {labels} 0".split(),
            *["127.0.0.1"] * 6,
        ]


def test_jobs_that_must_complete_first_make_a_pipeline(oarlock):
    jobs = [
        replicated("server", template=shell("test -e fetched; exec sleep 600")),
        replicated("fetch", template=shell("touch fetched")),
        replicated(
            "work", 1, 2, shell("test -e fetched"), {"fetch": "Complete", "server": "Ready"}
        ),
    ]
    document = job_set(*jobs, successPolicy={"targetReplicatedJobs": ["work"]})
    (first, last), warnings = convert(document)
    assert (sizes(first), sizes(last)) == ({"fetch": 1}, {"server": 1, "work": 2})
    assert (first.after, last.after, last.name) == ((), (first.name,), "demo")
    assert "does not wait for server" in warnings
    ended = oarlock.json("run", oarlock.write("set.json", json.dumps(document)))
    assert [job["status"] for job in ended] == ["succeeded"] * 2


FAIL_ON_7 = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [7]}}]}
ENDS_IT = {"action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}


@pytest.mark.parametrize(
    ("retries", "policy", "restarts", "fatal"),
    [
        (2, {}, 2, (7,)),
        (0, {"maxRestarts": 3}, 3, ()),
        (0, {"maxRestarts": 3, "rules": [ENDS_IT]}, 3, (7,)),
        (0, {"maxRestarts": 3, "rules": [{"action": "FailJobSet"}]}, 0, (7,)),
    ],
)
def test_a_job_sets_restarts(retries, policy, restarts, fatal):
    one = replicated("a", backoffLimit=retries, podFailurePolicy=FAIL_ON_7)
    [job], warnings = convert(job_set(one, failurePolicy=policy))
    assert (job.max_restarts, job.fatal_exit_codes, warnings) == (restarts, fatal, "")


def test_a_deadline_that_would_begin_anew_at_a_restart_is_named():
    one = replicated("a", activeDeadlineSeconds=60)
    [job], warnings = convert(job_set(one, failurePolicy={"maxRestarts": 3}))
    assert (job.timeout, "covers all restarts together" in warnings) == (60, True)


@pytest.mark.parametrize(
    ("script", "warns"),
    [
        ("H=$(hostname); echo ${H##*-}", True),
        ("echo ${HOSTNAME: -1}", True),
        ("H=$(hostname); echo on $H ${HOSTNAME:-here}", False),
    ],
)
def test_a_rank_that_is_cut_from_the_host_name_gets_a_warning(script, warns):
    _, warnings = convert(indexed(2, shell(script)))
    assert ("reads the pod's host name" in warnings) == warns


# TrainJob


@pytest.mark.parametrize(
    ("trainer", "processes"),
    [
        ({}, 1),
        ({"resourcesPerNode": {"requests": {"cpu": "1500m"}, "limits": {"cpu": 4}}}, 2),
        ({"resourcesPerNode": {"limits": {"cpu": 8, "nvidia.com/gpu": 4}}}, 4),
        ({"resourcesPerNode": {"limits": {"cpu": 8, "amd.com/gpu": 2}}}, 2),
        ({"resourcesPerNode": gpus(4), "numProcPerNode": 1}, 1),
        ({"resourcesPerNode": gpus(4), "numProcPerNode": "auto"}, 4),
        ({"numProcPerNode": 3}, 3),
        ({"numProcPerNode": 3, "command": ["torchrun", "--nproc-per-node=2", "a.py"]}, 2),
        ({"numProcPerNode": 3, "command": ["torchrun", "a.py", "--num_processes", "2"]}, 3),
        ({"numProcPerNode": 3, "command": ["sh", "-c", "prep --nproc 8 && torchrun a.py"]}, 3),
    ],
)
def test_torchrun_gets_the_train_jobs_size(oarlock, trainer, processes):
    oarlock.configure('[runtimes.prod]\ntype = "kubernetes"\n')
    path = oarlock.write("job.json", json.dumps(train_job(numNodes=2, **trainer)))
    with Client(oarlock.home, warn=lambda _: None) as client:
        pods = [each for each in client.dry_run(path, runtime="prod") if each["kind"] == "Pod"]
    envs = [{v["name"]: v.get("value") for v in p["spec"]["containers"][0]["env"]} for p in pods]
    names = ("PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE")
    found = [[int(env[name]) for name in names] for env in envs]
    assert found == [[2, 0, processes], [2, 1, processes]]


def own_runtime():
    env = [{"name": "A", "value": "1"}, {"name": "B", "value": "1"}]
    resources = {"limits": {"memory": "1Gi", "nvidia.com/gpu": 1}}
    return runtime(
        "torch-distributed",
        step("dataset-initializer", "dataset-initializer"),
        step("node", "trainer", {"dataset-initializer": "Complete"}, env=env, resources=resources),
        numNodes=3,
        torch={},
    )


def patched(spelling):
    pod_spec = {"nodeSelector": {"a": "b"}, "containers": [{"name": "node", "workingDir": "/w"}]}
    job = {"name": "node", "template": {"spec": {"template": {"spec": pod_spec}}}}
    entry = {
        "podSpecOverrides": {"targetJobs": [{"name": "node"}], **pod_spec},
        "podTemplateOverrides": {"targetJobs": [{"name": "node"}], "spec": pod_spec},
        "runtimePatches": {
            "manager": "a.b/c",
            "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [job]}}},
        },
    }[spelling]
    spec = {spelling: [entry], "initializer": {"dataset": {"storageUri": "hf://a/b"}}}
    return train_job(spec=spec, env=[{"name": "B", "value": "2"}], resourcesPerNode=gpus(2))


@pytest.mark.parametrize("spelling", ["podSpecOverrides", "podTemplateOverrides", "runtimePatches"])
def test_a_train_job_patches_the_runtime_in_its_file(spelling):
    (fetch, train), warnings = convert(own_runtime(), patched(spelling))
    assert (fetch.env["STORAGE_URI"], train.after, warnings) == ("hf://a/b", (fetch.name,), "")
    assert (train.framework, sizes(train), train.image) == ("pytorch", {"worker": 3}, "image")
    assert train.roles["worker"].resources.quantities() == {"memory": "1Gi", "gpu": 2}
    assert (train.env["A"], train.env["B"]) == ("1", "2")
    assert train.options["kubernetes"]["pod_patch"]["spec"] == {
        "nodeSelector": {"a": "b"},
        "containers": [{"name": "main", "workingDir": "/w"}],
    }


def test_a_runtime_comes_from_a_further_file(oarlock):
    own = json.dumps(runtime("mine", numNodes=2, jax={}))
    command = ["sh", "-c", "echo $JAX_PROCESS_ID of $JAX_NUM_PROCESSES at $JAX_COORDINATOR_ADDRESS"]
    path = oarlock.write("job.json", json.dumps(train_job("mine", command=command)))
    further = oarlock.write("runtime.json", own)
    assert "mine is not in the file" in oarlock("run", path, status=2).stderr
    assert "together with the file of the job" in oarlock("run", further, status=2).stderr
    assert oarlock.json("convert", "-", path, input=own)["roles"]["worker"]["replicas"] == 2
    assert "with 2 worker" in oarlock("validate", path, further).stdout
    assert "1 of 2 at 127.0.0.1:" in oarlock("run", path, "-", input=own).stdout


def test_an_mpi_runtime_of_ones_own():
    [job], _ = convert(mpi_runtime(), train_job("mine", numNodes=4, env=[{"name": "A"}]))
    assert (job.framework, sizes(job)) == ("mpi", {"launcher": 1, "worker": 3})
    assert job.roles["launcher"].command == ("torchrun", "train.py")
    by_hand = runtime("mine", step("launcher", "trainer"), replicated("worker", 2), mpi={})
    [job], warnings = convert(by_hand, train_job("mine"))
    assert (job.framework, sizes(job)) == ("command", {"launcher": 1, "worker": 2})
    assert "has no job named node" in warnings


def test_the_other_stock_runtimes():
    [job], _ = convert(train_job("xgboost-distributed", numNodes=2, resourcesPerNode=gpus(4)))
    assert job.env["DMLC_NUM_WORKER"] == "8"
    for nodes in (1, 3):
        keys = {"numNodes": nodes, "resourcesPerNode": gpus(4), "command": ["mpirun", "a"]}
        [job], warnings = convert(train_job("deepspeed-distributed", **keys))
        assert (job.framework, sizes(job), warnings) == ("mpi", {"worker": nodes}, "")
        worker = job.roles["worker"]
        assert (worker.processes, worker.resources.gpu, job.options["mpi"]) == (
            4,
            4,
            {"run": "once"},
        )
    keys = {"command": ["tune", "run"], "args": ["model.lora_attn_modules=[q]"]}
    (fetch, tune), warnings = convert(train_job("torchtune-qwen2.5-1.5b", **keys))
    assert sizes(fetch) == {"dataset-initializer": 1, "model-initializer": 1}
    assert tune.roles["worker"].command[3:6] == (
        *("lora_finetune_distributed", "--config", "qwen2_5/1.5B_lora"),
    )
    assert "first create initializer-demo" in warnings


# MPIJob


def test_an_mpi_job():
    policy = {"activeDeadlineSeconds": 60}
    worker = replica(2, command=None, resources=gpus(4))
    [job], warnings = convert(mpi_job(worker, slotsPerWorker=4, runPolicy=policy))
    assert (sizes(job), job.roles["worker"].processes) == ({"launcher": 1, "worker": 2}, 4)
    assert (job.framework, job.timeout, job.max_restarts, warnings) == ("mpi", 60, 6, "")
    assert convert(mpi_job(version="v1"))[0][0].max_restarts == 0
    [job], _ = convert(mpi_job(runLauncherAsWorker=True))
    assert (sizes(job), job.options["mpi"]) == ({"worker": 3}, {"run": "once"})
    [job], _ = convert(mpi_job(worker, runLauncherAsWorker=True))
    assert job.options["mpi"] == {"launcher_is_worker": True}
    waits = {"name": "wait", "command": ["cat", "/etc/mpi/hostfile"]}
    launcher = replica(pod={"initContainers": [waits, {"name": "fetch"}]})
    [job], warnings = convert(mpi_job(launcher=launcher))
    kept = job.roles["launcher"].options["kubernetes"]["pod_patch"]["spec"]["initContainers"]
    assert (kept, "initContainers[wait]: is left out" in warnings) == ([{"name": "fetch"}], True)
    assert sizes(convert(mpi_job(replica(None)))[0][0]) == {"worker": 1}


LEFT = "prep; true ; true "


@pytest.mark.parametrize(
    ("container", "command", "when"),
    [
        ({"command": None, "args": ["/usr/sbin/sshd", "-De"]}, None, None),
        ({"command": ["sleep", "365d"]}, None, None),
        ({"command": ["/entrypoint.sh", "/usr/sbin/sshd", "-De"]}, None, None),
        ({"command": ["sh", "-c", "mkdir -p /var/run/sshd; /usr/sbin/sshd -D -p 22;"]}, None, None),
        (
            {"command": ["sh", "-c", "pip install a && exec /usr/sbin/sshd -D 2>&1"]},
            ("sh", "-c", "pip install a && true "),
            "before",
        ),
        *(
            ({"command": ["sh", "-c", f"prep; sshd; {wait}"]}, ("sh", "-c", LEFT), "before")
            for wait in ("sleep 600", "tail -F log", "while [ ! -f done ]; do sleep 5; done")
        ),
        ({"command": ["sh", "-c", "sshd; serve"]}, ("sh", "-c", "true ; serve"), None),
        ({"command": ["serve", "sshd.conf"]}, ("serve", "sshd.conf"), None),
    ],
)
def test_workers_do_without_sshd(container, command, when):
    probe = {"readinessProbe": {"tcpSocket": {"port": 22}}}
    [job], warnings = convert(mpi_job(replica(2, **container, **probe)))
    assert job.roles["worker"].command == command
    assert job.options.get("mpi", {}).get("worker_command") == when
    assert job.roles["worker"].options == {}
    assert "readinessProbe: is left out" in warnings


# RayJob


def test_a_ray_job():
    throttled = pod(command=None, resources={"requests": {"cpu": 1}, "limits": {"cpu": "2500m"}})
    groups = [
        {"replicas": 2, "numOfHosts": 4, "rayStartParams": {"num-gpus": 0}},
        {"replicas": 9, "maxReplicas": 3, "template": throttled},
        {"minReplicas": 2},
        {"replicas": 0},
    ]
    environment = "pip: [emoji]\nenv_vars: {A: 1.10}"
    spec = {"runtimeEnvYAML": environment, "backoffLimit": 2, "activeDeadlineSeconds": 60}
    [job], warnings = convert(ray_job(*groups, entrypointNumGpus=1, **spec))
    assert sizes(job) == {"head": 1, "g0": 8, "g1": 3, "g2": 2}
    assert (job.framework, job.max_restarts, job.timeout) == ("ray", 2, 60)
    assert [role.command for role in job.roles.values()] == ["python train.py", None, None, None]
    assert job.options["ray"] == {"runtime_env": {"pip": ["emoji"], "env_vars": {"A": "1.10"}}}
    assert job.roles["g0"].options["ray"] == {"start_params": {"num-gpus": "0"}}
    assert job.roles["g1"].options["ray"] == {"start_params": {"num-cpus": "3"}}
    assert "spec.entrypointNumGpus: has no equivalent" in warnings


def test_a_ray_jobs_cluster_and_command_may_stand_elsewhere():
    cluster = ray_job({"replicas": 0, "maxReplicas": 4})["spec"]["rayClusterSpec"]
    cluster = manifest("ray.io/v1", "RayCluster", enableInTreeAutoscaling=True, **cluster)
    submitter = shell("ray job submit --address=$ADDRESS -- python a.py --b")
    spec = {"clusterSelector": {"ray.io/cluster": "demo"}, "submitterPodTemplate": submitter}
    [job], warnings = convert(cluster, manifest("ray.io/v1", "RayJob", **spec))
    assert (sizes(job), job.roles["head"].command) == ({"head": 1, "g0": 1}, "python a.py --b")
    assert "keeps its starting size" in warnings


@pytest.mark.parametrize("command", ["python a.py 2>&1", 'python -c "import a; a.b(1 | 2)"'])
def test_what_a_ray_job_submits_is_kept_whole(command):
    submitter = shell(f"ray job submit -- {command} | tee log")
    [job], _ = convert(ray_job(entrypoint="", submitterPodTemplate=submitter))
    assert job.roles["head"].command == command


def test_a_ray_jobs_entrypoint_is_the_shells_to_expand(oarlock):
    head = {"template": pod(command=None, env=[{"name": "date", "value": "wrong"}])}
    document = ray_job(cluster={"headGroupSpec": head}, entrypoint="echo $$ $(date)")
    path = oarlock.write("job.json", json.dumps(document))
    assert "echo $$ $(date)" in oarlock("run", "--dry-run", path).stdout


# Bad input

PEER = pod({"subdomain": "net"}, command=["a", "demo-0.net"])
BIG = pod(command=["a" * 5000])


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (indexed(0), "spec: runs no pod"),
        (indexed(3000), "spec.parallelism: 3000 pods at once are above the limit"),
        (indexed(10**6, parallelism=1), "spec.completions: expected a number from 0 to 100000"),
        (indexed(4, PEER, parallelism=2), "'demo-0.net', which need not run at the same time"),
        (job_set(replicated("a", 100, 100)), "has 10000 pods at once"),
        (job_set(replicated("a", 1000, 2, BIG)), "over the limit of 2 MiB"),
        (job_set(replicated("a", completions=2), replicated("b")), "parallelism: is below"),
        (job_set(replicated("a", needs={"b": "Ready"})), "dependsOn: expected an earlier"),
        (
            job_set(
                replicated("a"),
                replicated("b", needs={"a": "Ready"}),
                replicated("c", needs={"a": "Ready", "b": "Complete"}),
            ),
            "needs b to complete, but",
        ),
        (train_job("mine"), "spec.runtimeRef.name: the ClusterTrainingRuntime mine is not in"),
        (train_job(kind="TrainingRuntime"), "the TrainingRuntime torch-distributed is not in"),
        (train_job(numNodes="$N"), "spec.trainer.numNodes: '$N' is an unexpanded"),
        (patched("podSpecOverrides"), "initializer.dataset: the runtime has no dataset-init"),
        (mpi_job(launcher=replica(2)), "Launcher.replicas: a job has only one"),
        (ray_job(entrypoint=None), "spec.entrypoint: is required"),
        (ray_job(clusterSelector={"ray.io/cluster": "a"}), "the RayCluster a too"),
        (ray_job(runtimeEnvYAML="[" * 99 + "]" * 99), "spec.runtimeEnvYAML: is nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_field(document, message):
    with pytest.raises(InputError, match=re.escape(message)):
        convert(document)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))


def mpi_runtime():
    jobs = step("node", ""), step("launcher", "trainer", {"node": "Ready"})
    return runtime("mine", *jobs, numNodes=2, mpi={"runLauncherAsNode": True})


@pytest.mark.parametrize(
    "documents",
    [
        [indexed(2, pod({"initContainers": [{"name": "a"}]}), podFailurePolicy=FAIL_ON_7)],
        [
            job_set(
                replicated("a", 2, 2),
                replicated("b", needs={"a": "Complete"}),
                coordinator={"replicatedJob": "b"},
                failurePolicy={"rules": [ENDS_IT]},
                volumeClaimPolicies=[{"templates": [{"metadata": {"name": "a"}}]}],
            )
        ],
        [own_runtime(), patched("runtimePatches")],
        [mpi_runtime(), train_job("mine")],
        [mpi_job(replica(command=None, args=["sshd"]), runLauncherAsWorker=True)],
        [ray_job({"replicas": 1, "rayStartParams": {"a": "b"}}, runtimeEnvYAML="a: b")],
    ],
    ids=lambda documents: documents[-1]["kind"],
)
def test_any_value_anywhere_is_read_or_refused(documents, monkeypatch):
    monkeypatch.setattr("oarlock_manifests._frameworks.find_framework", lambda _: None)  # for speed
    documents, refused = json.loads(json.dumps(documents)), 0
    assert convert(*documents)
    for *parents, last in [*places(documents)][1:]:
        for value in (None, "", "$X", 0, True, [], [None], [[1]], {}, {"a": [1]}):
            table = changed = copy.deepcopy(documents)
            for key in parents:
                table = table[key]
            table[last] = value
            try:
                ManifestReader().read(Source("test", json.dumps(changed)), lambda _: None)
            except InputError:
                refused += 1
    assert refused


def test_slurm_names_what_only_a_pod_can_have(oarlock):
    oarlock.configure('[runtimes.hpc]\ntype = "slurm"')
    volumes = {"volumes": [{"name": "data", "emptyDir": {}}]}
    template = pod(volumes, workingDir="/app", envFrom=[{"secretRef": {"name": "keys"}}])
    file = oarlock.write("job.json", json.dumps(batch_job(template)))
    warnings = oarlock("validate", file, "--runtime", "hpc").stderr
    assert re.findall(r"(\w+): does not apply on Slurm", warnings) == [
        "envFrom",
        "volumes",
        "workingDir",
    ]
