"""What a manifest means as a job, and what its replicas and pods get."""

import copy
import json
import re
import tomllib

import pytest
import yaml

import oarlock as api
from foreign import (
    REFUSED,
    install_frameworks,
    kubeflow,
    manifest,
    public_examples,
    replica,
    volcano,
)
from oarlock import InputError, JobSpec, Source
from oarlock_manifests import ManifestReader
from oarlock_manifests._convert import as_toml

PROD = '[runtimes.prod]\ntype = "kubernetes"\ngang_scheduler = "none"\n'


def read(document):
    """The file's jobs and its warnings."""
    text, warnings = document if isinstance(document, str) else json.dumps(document), []
    return ManifestReader().read(Source("test", text), warnings.append), warnings


def one(document):
    [job], warnings = read(document)
    return JobSpec.model_validate(job), warnings


@pytest.fixture
def render(oarlock):
    """By name, the local replicas or the pods. The warnings are in `render.warnings`."""
    oarlock.configure(PROD)

    def render(document, runtime="local", **overrides):
        path, render.warnings = oarlock.write("job.json", json.dumps(document)), []
        with api.Client(oarlock.home, warn=render.warnings.append) as client:
            made = client.dry_run(path, runtime=runtime, **overrides)
        if runtime == "local":
            return {each["replica"]: each for each in made}
        return {each["spec"]["hostname"]: each for each in made if each["kind"] == "Pod"}

    return render


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def from_field(name, path):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def test_the_public_examples_convert_and_read_back():
    for path, counts in public_examples().items():
        if path.name in REFUSED:
            with pytest.raises(InputError, match=REFUSED[path.name]):
                read(path.read_text())
            continue
        [job], _ = read(path.read_text())
        sizes = {name: role["replicas"] for name, role in job["roles"].items()}
        names = {"ps": "pserver"} if job["framework"] == "paddle" else {}
        assert sizes == {names.get(name, name.lower()): int(n) for name, n in counts}, path
        assert tomllib.loads(as_toml(job)) == job
        JobSpec.model_validate(job)


# Policies


def test_the_run_policy():
    policy = {"backoffLimit": 4, "activeDeadlineSeconds": 5400, "ttlSecondsAfterFinished": 0}
    policy |= {"suspend": True, "schedulingPolicy": {"queue": "q", "priorityClass": "high"}}
    roles = {"Worker": replica(2, {"terminationGracePeriodSeconds": 45}, "ExitCode")}
    job, warnings = one(kubeflow(roles=roles, runPolicy=policy))
    assert (job.max_restarts, job.timeout, job.ttl, job.grace_period) == (4, 5400, 0, 45)
    assert (job.suspend, job.queue, job.priority) == (True, "q", 100)
    assert job.fatal_exit_codes == tuple(range(1, 128))
    assert warnings == []
    kubedl = kubeflow(roles=roles, **policy) | {"apiVersion": "training.kubedl.io/v1alpha1"}
    assert one(kubedl) == (job, [])


@pytest.mark.parametrize(
    ("restart", "limit", "restarts", "warned"),
    [("Never", None, 0, 0), ("Never", 2, 0, 1), ("OnFailure", 0, 0, 0), (None, None, 3, 1)],
)
def test_restarts(restart, limit, restarts, warned):
    roles = {"Worker": replica(restart=restart)}
    job, warnings = one(kubeflow(roles=roles, runPolicy={"backoffLimit": limit}))
    assert job.max_restarts == restarts
    assert [w.partition(":")[0] for w in warnings] == ["spec.runPolicy.backoffLimit"] * warned


def test_queue_labels_choose_the_queue_and_stay_off_the_pods(render):
    labels = {"kueue.x-k8s.io/queue-name": "q", "kueue.x-k8s.io/priority-class": "mine", "a": 1}
    job = kubeflow(metadata={"labels": labels})
    known = manifest("scheduling.k8s.io/v1", "PriorityClass", {"name": "mine"}) | {"value": 7}
    spec, _ = one(yaml.safe_dump_all([known, job]))
    assert (spec.queue, spec.priority, spec.labels) == ("q", 7, {"a": "1"})
    assert "class mine is unknown" in one(job)[1][0]
    assert "kueue" not in json.dumps(render(job, "prod", queue="default"))
    annotated = kubeflow(metadata={"annotations": {"scheduling.volcano.sh/queue-name": "v"}})
    assert one(annotated)[0].queue == "v"


def scripted(script, replicas=1):
    return replica(
        replicas, {"terminationGracePeriodSeconds": 1}, "Never", command=["sh", "-c", script]
    )


AFTER_MASTER = "until oarlock status $OARLOCK_JOB_ID | grep -q 'master-0.*succeeded'; do :; done"


@pytest.mark.parametrize(
    ("roles", "spec", "status"),
    [
        ({"Master": scripted("true"), "Worker": scripted("sleep 600", 2)}, {}, 0),
        ({"Master": scripted("true"), "Worker": scripted(f"{AFTER_MASTER}; exit 3")}, {}, 0),
        ({"Master": scripted("sleep 600"), "Worker": scripted("exit 3")}, {}, 1),
        ({"Worker": scripted("[ $RANK = 1 ] || sleep 600", 2)}, {"elasticPolicy": {}}, 0),
    ],
    ids=["workers hang", "a worker fails later", "a worker fails first", "elastic"],
)
def test_a_pytorchjob_ends_by_kubeflows_rule(oarlock, roles, spec, status):
    path = oarlock.write("job.json", json.dumps(kubeflow(roles=roles, **spec)))
    oarlock("run", path, status=None)
    assert oarlock.client.list()[0].status == ("succeeded", "failed")[status]


def test_workers_may_finish_after_the_master(oarlock):
    worker = replica(restart="Never", command=["sh", "-c", f"{AFTER_MASTER}; echo saved"])
    worker["template"]["spec"]["terminationGracePeriodSeconds"] = 120
    roles = {"Master": scripted("true"), "Worker": worker}
    path = oarlock.write("job.json", json.dumps(kubeflow(roles=roles)))
    assert "saved" in oarlock("run", path).stdout


def test_a_minimum_makes_the_largest_role_elastic():
    job, [warning] = one(volcano({"ps": replica(1), "work": replica(4)}, minAvailable=3))
    assert [(r.replicas, r.bounds) for r in job.roles.values()] == [(1, (1, 1)), (4, (2, 4))]
    assert warning.startswith("spec.minAvailable: makes work elastic")


def test_volcanos_policies():
    done = {"policies": [{"event": "TaskCompleted", "action": "CompleteJob"}]}
    policies = [
        {"events": ["PodFailed", "PodEvicted"], "action": "RestartJob"},
        {"exitCode": 9, "action": "TerminateJob"},
        {"event": "PodPending", "action": "AbortJob"},
    ]
    tasks = {"ps": replica(), "work": replica() | done}
    job, warnings = one(volcano(tasks, policies=policies, maxRetry=5, plugins={"ssh": []}))
    assert (job.max_restarts, job.max_disruptions, job.fatal_exit_codes) == (5, 5, (9,))
    assert [role.service for role in job.roles.values()] == [True, False]
    assert [w.partition(":")[0] for w in warnings] == ["spec.policies[2]", "spec.plugins.ssh"]


# Variables


@pytest.mark.parametrize("command", [["torchrun", "t.py"], ["sh", "start.sh"]])
def test_pytorch_replicas_get_kubeflows_variables(render, command):
    roles = {"Worker": replica(2, command=command), "Master": replica(command=command)}
    made = render(kubeflow(roles=roles, nprocPerNode="2"))
    keys = ("RANK", "WORLD_SIZE", "PET_NODE_RANK", "PET_NNODES", "PET_NPROC_PER_NODE")
    assert [made["worker-1"]["env"][key] for key in keys] == ["2", "6", "2", "3", "2"]
    assert made["master-0"]["env"]["RANK"] == "0"
    assert made["master-0"]["command"] == command


def test_an_elastic_pytorch_job(render):
    policy = {"minReplicas": 1, "maxReplicas": 4, "maxRestarts": 9}
    policy["rdzvConf"] = [{"key": "timeout", "value": 60}]

    def job(nodes):
        roles = {"Worker": replica(2, command=["torchrun", f"--nnodes={nodes}", "t.py"])}
        return kubeflow(roles=roles, elasticPolicy=policy)

    worker = one(job("1:4"))[0].roles["worker"]
    assert (worker.replicas, worker.bounds) == (2, (1, 4))
    env = render(job("1:4"))["worker-1"]["env"]
    keys = ("PET_RDZV_BACKEND", "PET_RDZV_CONF", "PET_MAX_RESTARTS")
    assert [env[key] for key in keys] == ["c10d", "timeout=60", "9"]
    assert not any("nnodes" in warning for warning in render.warnings)
    assert len(render(job(2))) == 2
    assert "keeps its starting size" in render.warnings[0]
    with pytest.raises(InputError, match="--nnodes 3 is not"):
        render(job(3))


def test_references_expand_as_in_kubernetes(render):
    env = variables(A="1", B="$(A)$(C)", C="$$(A)", MASTER_PORT=1, H="tcp://demo-master-0:5")
    env += [from_field("IP", "status.podIP")]
    env += [from_field("N", "metadata.labels['training.kubeflow.org/replica-index']")]
    args = ["$(B)", "$(C)", "$(RANK)/$(N)", "$(date)", "$(IP)", "$(H)", "/runs/demo-master-0", 1.5]
    job = kubeflow(roles={"Master": replica(), "Worker": replica(2, env=env, args=args)})
    assert render(job)["worker-1"]["command"] == [
        *("train", "1$(C)", "$(A)", "2/1", "$(date)", "127.0.0.1", "tcp://127.0.0.1:5"),
        *("/runs/demo-master-0", "1.5"),
    ]
    assert sum("env[MASTER_PORT]" in warning for warning in render.warnings) == 1
    main = render(job, "prod")["worker-1"]["spec"]["containers"][0]
    names = [variable["name"] for variable in main["env"]]
    assert from_field("IP", "status.podIP") in main["env"]
    assert names.index("OARLOCK_HOST_MASTER_0") < names.index("A") < names.index("B")
    assert "$(IP)" in main["command"]


def test_a_framework_says_which_of_a_manifests_variables_it_replaces(oarlock):
    env = variables(MASTER_PORT=1, TF_CONFIG="{}", PET_RDZV_BACKEND="c10d", PL_TRAINER_DEVICES=2)
    roles = {"Worker": replica(2, env=env, restart="Never")}
    job, [warning] = one(kubeflow(roles=roles))
    assert [*job.env] == ["TF_CONFIG", "PET_RDZV_BACKEND", "PL_TRAINER_DEVICES"]
    assert warning.startswith("env[MASTER_PORT]: is replaced")
    text = json.dumps(kubeflow("TFJob", roles))
    job = oarlock.json("convert", "-", input=text, env=install_frameworks(oarlock))
    assert [*job["env"]] == ["MASTER_PORT", "PET_RDZV_BACKEND", "PL_TRAINER_DEVICES"]


def test_a_broken_plugin_does_not_hide_a_frameworks_variables(tmp_path, monkeypatch):
    for name, entry in (("malformed", "no equals sign"), ("absent", "pytorch = no_such_module")):
        info = tmp_path / f"site/{name}-1.dist-info"
        info.mkdir(parents=True)
        (info / "entry_points.txt").write_text(f"[oarlock]\n{entry}\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert one(worker_with(env=variables(RANK=1, A=2)))[0].env == {"A": "2"}


def test_nested_references_are_bounded(render):
    env = variables(V0="x" * 100, **{f"V{n + 1}": f"$(V{n})" * 10 for n in range(20)})
    with pytest.raises(InputError, match=r"env\.V4: expands to over 128 KiB"):
        render(kubeflow(roles={"Worker": replica(env=env)}))


def test_an_xgboost_job_needs_its_plugin_and_gets_its_ranks(oarlock):
    path = oarlock.write("job.json", json.dumps(kubeflow("XGBoostJob")))
    assert re.search("'xgboost'.*Install.*oarlock-xgboost", oarlock("run", path, status=2).stderr)
    made = oarlock.json("run", path, "--dry-run", env=install_frameworks(oarlock))
    master, _, last = (each["env"] for each in made)
    assert (master["RANK"], last["RANK"], last["WORLD_SIZE"]) == ("0", "2", "3")
    assert last["MASTER_PORT"] == master["OARLOCK_PORT"]
    assert last["WORKER_ADDRS"] == "127.0.0.1,127.0.0.1"


@pytest.mark.parametrize(("kind", "first"), [("XGBoostJob", "Master"), ("TFJob", "Chief")])
def test_the_example_plugins_run_their_kinds_until_the_first_role_ends(oarlock, kind, first):
    said = ["sh", "-c", 'echo "ran $RANK$TF_CONFIG"']
    roles = {first: replica(command=said), "Worker": replica(2, command=["sleep", "600"])}
    job, env = json.dumps(kubeflow(kind, roles)), install_frameworks(oarlock)
    assert re.search(r'ran (0|.*"type": "chief")', oarlock("run", "-", input=job, env=env).stdout)


@pytest.mark.parametrize(
    ("names", "flags"), [(("master", "worker"), []), (("a", "b"), ["--master=a", "--worker=b"])]
)
def test_volcanos_plugins(render, names, flags):
    master, worker = names
    tasks = {worker: replica(2), master: replica()}
    made = render(volcano(tasks, plugins={"env": [], "pytorch": flags}))
    env = made[f"{worker}-1"]["env"]
    keys = ("VC_TASK_INDEX", "VK_TASK_INDEX", f"VC_{worker.upper()}_NUM", "RANK", "WORLD_SIZE")
    assert [env[key] for key in keys] == ["1", "1", "2", "2", "3"]
    assert env["MASTER_PORT"] == made[f"{master}-0"]["env"]["OARLOCK_PORT"]


def test_the_paddle_operators_job(render):
    launch = ["python", "-m", "paddle.distributed.launch", "train.py"]
    role = {"replicas": 2, "template": replica(command=launch)["template"]}
    made = render(manifest("batch.paddlepaddle.org/v1", "PaddleJob", ps=role, worker=role))
    server = made["pserver-1"]
    keys = ("TRAINING_ROLE", "PADDLE_TRAINING_ROLE", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM")
    assert [server["env"][key] for key in keys] == ["PSERVER", "PSERVER", "1", "2"]
    assert server["command"] == ["python", "train.py"]
    worker = render(manifest("batch.paddlepaddle.org/v1", "PaddleJob", worker=role))["worker-1"]
    assert (worker["command"], worker["env"]["PADDLE_NNODES"]) == (launch, "2")


def test_a_training_job(render):
    trainer = {"entrypoint": "python t.py", "min-instance": 2, "max-instance": 5, "passes": 7}
    keys = {"trainer": trainer | {"envs": {"A": 1}}, "pserver": {"min-instance": 1}}
    job = manifest("paddlepaddle.org/v1alpha1", "TrainingJob", fault_tolerant=True, **keys)
    assert one(job)[0].roles["trainer"].bounds == (2, 5)
    env = render(job)["trainer-1"]["env"]
    names = ("ENTRY", "TRAINERS", "PSERVERS", "PADDLE_INIT_NUM_PASSES", "POD_NAME", "A")
    assert [env[n] for n in names] == ["python t.py", "2", "1", "7", "demo-trainer-1", "1"]
    with pytest.raises(InputError, match=r"trainer\.max-instance: .* needs fault_tolerant"):
        read(manifest("paddlepaddle.org/v1alpha1", "TrainingJob", **keys))


# Pod templates

POD = {
    "volumes": [{"name": "data", "secret": {"secretName": "s", "defaultMode": 0o640}}],
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "hostIPC": True,
}
SECRET = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
SIDECAR = {"name": "proxy", "image": "proxy", "args": ["1"]}


def full_job(**container):
    mounts = [{"name": "data", "mountPath": "/data"}]
    role = replica(2, POD, "Never", name="pytorch", env=[SECRET], volumeMounts=mounts, **container)
    role["template"]["spec"]["containers"].insert(0, SIDECAR)
    return kubeflow(roles={"Master": role | {"replicas": 1}, "Worker": role})


def test_the_template_reaches_kubernetes_intact(render):
    resources = {"requests": {"memory": "1Gi"}, "limits": {"cpu": 0.5, "nvidia.com/gpu": "1"}}
    job = full_job(command=None, args=["--lr", 0.1], resources=resources, imagePullPolicy="Never")
    spec = render(job, "prod")["worker-1"]["spec"]
    main, sidecar, _ = spec["containers"]
    spec["volumes"] = [v for v in spec["volumes"] if not v["name"].startswith("oarlock-")]
    # The runtime adds its own for nodes that are lost.
    spec["tolerations"] = [t for t in spec["tolerations"] if "node.kubernetes.io/" not in t["key"]]
    assert {key: spec[key] for key in POD} == POD
    assert (sidecar, main["args"], render.warnings) == (SIDECAR, ["--lr", "0.1"], [])
    assert not main.keys() & {"command", "workingDir"}
    assert SECRET in main["env"]
    limits = {"cpu": "500m", "nvidia.com/gpu": "1"}
    assert main["resources"] == {"requests": limits | {"memory": "1Gi"}, "limits": limits}
    assert spec["initContainers"][0]["imagePullPolicy"] == "Never"


def test_a_misplaced_field_of_a_template_is_named():
    role = replica(1, {"priorityClass": "a", "hostIPC": True}, "Never", nodeSelector={"a": "b"})
    _, warnings = one(kubeflow(roles={"Worker": role}))
    fields = [warning.partition(": ")[0].partition("template.")[2] for warning in warnings]
    assert fields == ["spec.priorityClass", "spec.containers[0].nodeSelector"]


def test_an_entrypoints_arguments_may_name_a_pod(render):
    role = replica(command=None, args=["--init=tcp://demo-master-0:5"])
    made = render(kubeflow(roles={"Master": role, "Worker": role}), "prod")
    [main, _], master = made["worker-0"]["spec"]["containers"], made["master-0"]["spec"]
    env = {variable["name"]: variable["value"] for variable in main["env"]}
    assert main["args"] == ["--init=tcp://$(OARLOCK_HOST_MASTER_0):5"]
    assert env["OARLOCK_HOST_MASTER_0"].startswith(f"master-0.{master['subdomain']}")


def test_other_containers_are_warned_of_what_they_count_on():
    waits = {"name": "wait", "command": ["sh", "-c", "nslookup demo-work-0.demo; echo $VC_OTHER"]}
    reads = {"name": "read", "args": ["$(VC_TASK_INDEX)", "/etc/volcano/work.host"]}
    own = {"name": "own", "args": ["${VK_TASK_INDEX}"], "env": variables(VK_TASK_INDEX="1")}
    task = replica(pod={"initContainers": [waits, own]})
    task["template"]["spec"]["containers"].append(reads)
    _, warnings = one(volcano({"work": task}, plugins={"env": [], "svc": []}))
    assert [warning.partition(", which")[0] for warning in warnings] == [
        "spec.tasks[0].template.spec.containers[read]: uses VC_TASK_INDEX, /etc/volcano",
        "spec.tasks[0].template.spec.initContainers[wait]: names the pod demo-work-0.demo",
    ]


def test_each_field_that_cannot_apply_locally_is_warned_of_once(render):
    render(full_job())
    fields = [warning.split(": ")[1] for warning in render.warnings]
    assert fields == [
        *("image", "volumeMounts", "env[KEY].valueFrom", "hostIPC", "tolerations", "volumes"),
        "containers[proxy] (a sidecar)",
    ]
    with pytest.raises(InputError, match=r"command: is required .* image's own entrypoint"):
        render(full_job(command=None))


def test_validate_accepts_a_job_that_only_a_cluster_can_run(oarlock):
    text = json.dumps(full_job(command=None))
    checked = oarlock("validate", "-", input=text)
    assert "valid: pytorch job demo with 1 master, 2 worker" in checked.stdout
    assert "could not be submitted here: roles.master.command" in checked.stderr
    assert "roles.master.command" in oarlock("run", "-", input=text, status=2).stderr
    oarlock("validate", "-", input="roles.a = {}", status=2)


def test_a_clusters_own_resources_do_not_stop_a_local_run(oarlock, render):
    limits = {"cpu": "100m", "ephemeral-storage": "1Gi", "vpc.amazonaws.com/efa": "1"}
    job = worker_with(command=["true"], resources={"limits": limits})
    main, _ = render(job, "prod")["worker-0"]["spec"]["containers"]
    assert main["resources"]["requests"] == limits
    said = oarlock("run", "-", input=json.dumps(job)).stderr
    assert re.findall(r"resources\.(\S+): is left out", said) == [*limits][1:]
    oarlock.configure('runtimes.local = { type = "local", capacity.ephemeral-storage = "9Gi" }')
    checked = oarlock.json("validate", "-", input=json.dumps(job))
    assert checked["roles"]["worker"]["resources"].keys() == {"cpu", "ephemeral-storage"}


def test_the_containers_folder_is_used_locally_and_never_shipped(oarlock, render, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("elsewhere"))
    job = worker_with(command=["pwd"], workingDir=folder)
    assert folder in oarlock("run", "-", input=json.dumps(job)).stdout
    path = oarlock.write("job.json", json.dumps(job))
    with api.Client(oarlock.home, warn=lambda _: None) as client:
        [shipped] = client.validate(path, runtime="prod", snapshot=True)
    assert shipped.working_dir == str(oarlock.folder)
    render(worker_with(workingDir=f"{folder}/absent"))
    assert sum("workingDir" in warning for warning in render.warnings) == 1


def test_yaml_is_read_as_kubectl_reads_it():
    text = yaml.safe_dump(full_job())
    assert "&id" in text
    assert one(text.replace("416", "0640").replace("true", "Yes")) == one(full_job())


# Files


def test_lists_kubectl_output_and_neighbours():
    plain, _ = one(kubeflow())
    saved = kubeflow() | {"status": {"conditions": [{"type": "Running"}]}}
    saved["metadata"] |= {"uid": "1", "managedFields": [{"fieldsV1": {".": {}}}]}
    saved["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": "{}"}
    service = manifest("v1", "Service", {"name": "web"})
    listed = {"apiVersion": "v1", "kind": "List", "items": [service, saved]}
    warning = "Service web is not a job, and is not applied"
    assert one(listed) == one(yaml.safe_dump_all([service, None, saved])) == (plain, [warning])
    assert one(kubeflow(runPolcy={"a": 1}))[1] == [
        "spec.runPolcy: has no equivalent, and is left out"
    ]
    assert read('[roles.kind]\ncommand = "apiVersion"') == (None, [])


def worker_with(**container):
    return kubeflow(roles={"Worker": replica(**container)})


HELM = yaml.safe_dump(kubeflow())


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (manifest("kubeflow.org/v1", "MXJob"), "kind: MXJob (kubeflow.org/v1) cannot"),
        (yaml.safe_dump_all([kubeflow(), manifest("batch/v1", "CronJob")]), "(batch/v1) cannot"),
        (worker_with(replicas="$NUM_NODES"), "Worker.replicas: '$NUM_NODES' is an unexpanded"),
        (worker_with(replicas=True), "Worker.replicas: expected a whole number"),
        (worker_with(resources={"limits": {"cpu": "${N}"}}), "limits.cpu: '${N}' is an unexp"),
        (worker_with(ports=[{"containerPort": "$P"}]), "containerPort: '$P' is an unexpanded"),
        (worker_with(resources={"requests": {"cpu": 2}, "limits": {"cpu": 1}}), "above its limit"),
        (worker_with(image="a:{{ .Values.tag }}"), "containers[0].image: 'a:{{ .Values.tag }}' is"),
        (HELM.replace("replicas: 2", "replicas: {{ .Values.n }}"), "replicas: line "),
        ("{{- if .Values.on }}\n" + HELM, "line 1 is a template"),
        (kubeflow(elasticPolicy={"minReplicas": 3}), "elasticPolicy.minReplicas: 3 is above"),
        (kubeflow(runPolicy={"schedulingPolicy": {"minAvailable": 4}}), "minAvailable: 4 is above"),
        (volcano({"a": replica() | {"minAvailable": 2}}), "tasks[0].minAvailable: 2 is above"),
        (volcano({"a": replica()}, volumes=[{"volumeClaim": {"a": 1}}]), "no claim is created"),
        (kubeflow(roles={"Master": replica(2)}), "Master.replicas: a job has only one"),
        (kubeflow(roles={"Boss": replica()}), "Boss: is not a role"),
        (kubeflow(roles={"Worker": replica(0)}), "has no replicas"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_refusals_name_the_field(document, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(document)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))


@pytest.mark.parametrize(
    "document",
    [
        kubeflow(
            roles={"Worker": full_job()["spec"]["pytorchReplicaSpecs"]["Worker"]},
            nprocPerNode=1,
            elasticPolicy={"minReplicas": 1, "rdzvConf": [{"key": "a"}]},
        ),
        volcano(
            {"master": replica(command=None, args=["a"], workingDir="/", volumeMounts=[])},
            plugins={"pytorch": ["--port=1"]},
            policies=[{"event": "*", "action": "RestartJob"}],
            volumes=[{"mountPath": "/a"}],
        ),
        manifest("batch.paddlepaddle.org/v1", "PaddleJob", ps=replica(), worker=replica()),
        manifest(
            "paddlepaddle.org/v1",
            "TrainingJob",
            trainer={"entrypoint": "a", "envs": {"A": 1}, "tolerations": []},
            pserver={"min-instance": 1},
            annotations={"walltime": 1},
        ),
    ],
    ids=lambda document: document["kind"],
)
def test_any_value_anywhere_is_read_or_refused(document):
    refused = 0
    for *parents, last in [*places(document)][1:]:
        for value in (None, "", "$X", -1, 0, 1.5, True, [], [None], [[1]], {}, {"a": [1]}):
            table = changed = copy.deepcopy(document)
            for key in parents:
                table = table[key]
            table[last] = value
            try:
                [job], _ = read(changed)
                assert tomllib.loads(as_toml(job)) == job
            except InputError:
                refused += 1
    assert refused


@pytest.mark.filterwarnings("ignore:.*does not apply")
def test_convert_prints_what_reads_back_as_the_same_job(oarlock):
    job = full_job(command=["sh", "-c", 'echo "$(RANK)" \\\n\'\'\' """ é\n'])
    text = yaml.safe_dump(job)
    expected = oarlock.json("validate", "-", input=text)
    assert (
        oarlock.json("validate", "-", input=oarlock("convert", "-", input=text).stdout) == expected
    )
    two = yaml.safe_dump_all([job, volcano({"a": replica(3)})])
    for flags, suffix in ((["--json"], "json"), ([], "yaml")):
        path = oarlock.write(f"two.{suffix}", oarlock("convert", "-", *flags, input=two).stdout)
        first, second = oarlock.client.validate(path)
        assert (first.model_dump(mode="json"), second.roles["a"].replicas) == (expected, 3)
    assert isinstance(json.loads((oarlock.folder / "two.json").read_text()), list)


def test_convert_needs_no_framework_and_takes_only_manifests(oarlock):
    oarlock.configure('plugins.disabled = ["pytorch", "paddle", "kubernetes"]')
    job = oarlock.json("convert", "-", input=json.dumps(kubeflow()))
    assert (job["framework"], job["roles"]["worker"]["replicas"]) == ("pytorch", 2)
    assert "not a manifest" in oarlock("convert", "-", input="roles.a = {}", status=2).stderr


def test_a_volcano_job_runs_until_its_deciding_task_is_done(oarlock):
    done = {"policies": [{"event": "TaskCompleted", "action": "CompleteJob"}]}
    work = replica(2, command=["echo", "$(VC_TASK_INDEX) of $(VC_MY_WORK_NUM)"]) | done
    tasks = {"server": replica(command=["sleep", "600"]), "my-work": work}
    job = json.dumps(volcano(tasks, plugins={"env": [], "svc": []}))
    assert sorted(re.findall(r"\d of 2", oarlock("run", "-", input=job).stdout)) == [
        "0 of 2",
        "1 of 2",
    ]


# The hand-off, as far as it needs no cluster


@pytest.fixture
def hand_off(oarlock):
    oarlock.configure(f'{PROD}operator = "kubeflow"\nimage = "i"')
    return lambda framework, **roles: oarlock.client.dry_run(
        {"framework": framework, "runtime": "prod", "roles": roles}
    )


def test_only_pytorch_and_paddle_are_handed_off(hand_off):
    worker = {"command": ["python", "t.py"], "replicas": 2}
    [resource] = hand_off("pytorch", worker=worker | {"processes": 4})
    [main] = resource["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"]
    assert (resource["kind"], resource["spec"]["nprocPerNode"]) == ("PyTorchJob", "4")
    assert main["command"][-5:] == ["torchrun", "--no-python", "--", "python", "t.py"]
    [resource] = hand_off("paddle", pserver=worker, trainer=worker)
    assert [*resource["spec"]["paddleReplicaSpecs"]] == ["Master", "Worker"]
    assert hand_off("command", worker=worker)[-1]["kind"] == "Pod"


def handed_off(oarlock, document):
    """The resource's spec."""
    path = oarlock.write("job.json", json.dumps(document))
    return oarlock.json("run", path, "--runtime", "prod", "--dry-run")[0]["spec"]


@pytest.mark.parametrize("processes", ["1", "auto"])
def test_the_operator_gets_the_manifests_processes(oarlock, hand_off, processes):
    roles = {"Worker": replica(resources={"limits": {"nvidia.com/gpu": 2}})}
    spec = handed_off(oarlock, kubeflow(roles=roles, nprocPerNode=processes))
    assert spec["nprocPerNode"] == processes


@pytest.mark.filterwarnings("ignore:.*class mine is unknown")
def test_kueues_labels_stay_on_the_operators_resource_and_off_its_pods(oarlock, hand_off):
    labels = {"kueue.x-k8s.io/queue-name": "team", "kueue.x-k8s.io/priority-class": "mine"}
    path = oarlock.write("job.json", json.dumps(kubeflow(metadata={"labels": labels})))
    converted = oarlock.write("job.toml", oarlock("convert", path).stdout)
    job_file = {"framework": "pytorch", "labels": labels, "roles": {"worker": {"command": "x"}}}
    for job in (path, converted, job_file):
        [resource] = oarlock.client.dry_run(job, runtime="prod", queue="default")
        assert labels.items() <= resource["metadata"]["labels"].items()
        assert "kueue" not in json.dumps(resource["spec"])


def test_the_gang_scheduler_kueue_queues_the_operators_resource(oarlock):
    runtime = PROD.replace("none", "kueue") + 'operator = "kubeflow"\n'
    oarlock.configure(f'{runtime}[options.kueue]\nqueue = "site"')
    path = oarlock.write("job.json", json.dumps(kubeflow()))
    [resource] = oarlock.client.dry_run(path, runtime="prod")
    assert resource["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "site"
    assert "kueue" not in json.dumps(resource["spec"])


@pytest.mark.parametrize(("policy", "warned"), [(None, True), ("AllWorkers", False)])
def test_a_tfjob_that_worker_0_would_end_is_warned_of(policy, warned):
    _, warnings = one(kubeflow("TFJob", {"Worker": replica(2)}, successPolicy=policy))
    assert any("worker 0 does not end the job" in warning for warning in warnings) == warned


def test_the_operators_names_replace_oarlocks_in_a_template(oarlock, hand_off):
    source = {"resourceFieldRef": {"containerName": "trainer", "resource": "limits.cpu"}}
    tasks = {"master": replica(env=[{"name": "CPUS", "valueFrom": source}]), "worker": replica(2)}
    spec = handed_off(oarlock, volcano(tasks, plugins={"pytorch": []}))
    template = spec["pytorchReplicaSpecs"]["Master"]["template"]
    [main] = template["spec"]["containers"]
    env = {variable["name"]: variable for variable in main["env"]}
    assert env["CPUS"]["valueFrom"]["resourceFieldRef"]["containerName"] == main["name"]
    workers = env["OARLOCK_HOSTS_WORKER"]["value"].replace(",", "\n")
    assert workers in template["metadata"]["annotations"].values()


@pytest.mark.parametrize(
    ("framework", "roles", "field"),
    [
        ("pytorch", {"boss": {}}, "roles.boss"),
        ("pytorch", {"master": {"replicas": 2}}, "roles.master.replicas"),
        ("pytorch", {"master": {}, "worker": {"processes": 2}}, "roles.master.processes"),
        ("pytorch", {"worker": {"command": "torchrun --nnodes=2 t.py"}}, "roles.worker.command"),
        ("paddle", {"trainer": {}, "worker": {}}, "roles.worker"),
        ("paddle", {"pserver": {}}, "roles"),
    ],
)
def test_what_the_operator_cannot_express_is_refused(hand_off, framework, roles, field):
    with pytest.raises(InputError) as refusal:
        hand_off(framework, **roles)
    assert refusal.value.field == field


def test_the_operators_pods_get_their_frameworks_variables(hand_off):
    def variables_of(framework, **roles):
        [resource] = hand_off(framework, **roles)
        return [
            {
                variable["name"]: variable.get("value", "").replace(
                    resource["metadata"]["name"], "j"
                )
                for variable in spec["template"]["spec"]["containers"][0]["env"]
            }
            for spec in resource["spec"][f"{framework}ReplicaSpecs"].values()
        ]

    two = {"command": ["python", "t.py"], "replicas": 2}
    [worker] = variables_of("pytorch", worker=two | {"processes": 3})
    keys = ("MASTER_ADDR", "RANK", "PET_NODE_RANK", "WORLD_SIZE")
    assert [worker[key] for key in keys] == ["j-worker-0", *["$(OARLOCK_INDEX)"] * 2, "6"]
    # Under a Master, a worker's rank is not its index, and only the operator can count it.
    for env in variables_of("pytorch", master=two | {"replicas": 1}, worker=two):
        assert (env["LOCAL_RANK"], env["PET_RDZV_ENDPOINT"]) == ("0", "j-master-0:23456")
        assert not env.keys() & {"RANK", "PET_NODE_RANK", "GROUP_RANK", "PL_TRAINER_NUM_NODES"}
    own = {"env": {"FLAGS_enable_pir_api": "1"}}
    server, trainer = variables_of("paddle", pserver=two, trainer=two | own)
    assert (server["TRAINING_ROLE"], server["POD_IP"]) == ("PSERVER", "j-master-$(OARLOCK_INDEX)")
    assert trainer["PADDLE_CURRENT_ENDPOINT"] == "j-worker-$(OARLOCK_INDEX):36543"
    assert [env["FLAGS_enable_pir_api"] for env in (server, trainer)] == ["0", "1"]
    assert "PADDLE_WITH_GLOO" not in trainer
    [launched] = variables_of("paddle", trainer=two | {"command": ["fleetrun", "t.py"]})
    assert [name for name in launched if name.startswith("PADDLE")] == []
