"""Builders of Job, JobSet, TrainJob, MPIJob and RayJob manifests."""

import json

from foreign import manifest, replica
from oarlock import JobSpec, Source
from oarlock_manifests import ManifestReader

INDEX = "batch.kubernetes.io/job-completion-index"
STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
TRAINER = "trainer.kubeflow.org/v1alpha1"


def convert(*documents):
    """The jobs, and the warnings as one text."""
    warnings = []
    jobs = ManifestReader().read(Source("test", json.dumps(documents)), warnings.append)
    return [JobSpec.model_validate(job) for job in jobs], "\n".join(warnings)


def sizes(job):
    return {name: role.replicas for name, role in job.roles.items()}


def pod(spec=None, **container):
    return replica(pod=spec, **container)["template"]


def shell(script, spec=None, **container):
    return pod(spec, command=["sh", "-ec", script], **container)


def label(name, key):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{key}']"}}}


def batch_job(template=None, **spec):
    return manifest("batch/v1", "Job", template=template or pod(), **spec)


def indexed(size, template=None, **spec):
    counts = {"completionMode": "Indexed", "completions": size, "parallelism": size}
    return batch_job(template, **counts | spec)


def replicated(name, copies=1, size=1, template=None, needs=None, **job):
    spec = {"parallelism": size, "completions": size, "backoffLimit": 0, **job}
    return {
        "name": name,
        "replicas": copies,
        "dependsOn": [{"name": name, "status": status} for name, status in (needs or {}).items()],
        "template": {"spec": spec | {"template": template or pod()}},
    }


def job_set(*jobs, **spec):
    return manifest("jobset.x-k8s.io/v1alpha2", "JobSet", replicatedJobs=[*jobs], **spec)


def train_job(runtime="torch-distributed", spec=None, kind=None, **trainer):
    trainer = {"command": ["torchrun", "train.py"], **trainer}
    reference = {"name": runtime, "kind": kind}
    return manifest(TRAINER, "TrainJob", runtimeRef=reference, trainer=trainer, **spec or {})


def step(name, label, needs=None, **container):
    job = replicated(name, template=pod(name=name, **container), needs=needs)
    job["template"]["metadata"] = {"labels": {STEP: label}}
    return job


def runtime(name, *jobs, kind="ClusterTrainingRuntime", **policy):
    template = {"spec": {"replicatedJobs": [*jobs] or [step("node", "trainer")]}}
    return manifest(TRAINER, kind, {"name": name}, mlPolicy=policy, template=template)


def mpi_job(worker=None, launcher=None, version="v2beta1", **spec):
    roles = {
        "Launcher": launcher or replica(command=["mpirun", "train"]),
        "Worker": worker or replica(2, command=None),
    }
    return manifest(f"kubeflow.org/{version}", "MPIJob", mpiReplicaSpecs=roles, **spec)


def ray_job(*groups, cluster=None, **spec):
    template = {"template": pod(command=None)}
    groups = [{"groupName": f"g{n}", **template, **group} for n, group in enumerate(groups)]
    cluster = {"headGroupSpec": template, "workerGroupSpecs": groups, **(cluster or {})}
    keys = {"entrypoint": "python train.py", "rayClusterSpec": cluster, **spec}
    return manifest("ray.io/v1", "RayJob", **keys)


def gossiping_job_set(**container):
    """Each pod prints its labels, and the hosts that it knows in five ways."""
    keys = ["jobset-name", "replicatedjob-name", "job-index", "job-global-index", "coordinator"]
    names = ["SET", "RJOB", "JOB", "GLOBAL", "BOSS", "TRY"]
    env = [
        label(name, f"jobset.sigs.k8s.io/{key}")
        for name, key in zip(names, [*keys, "restart-attempt"], strict=True)
    ]
    env.append({"name": "FIRST", "value": "$(SET)-$(RJOB)-$(JOB)-0.$(SET)"})
    script = """for i in 0 1; do all="$all demo-work-1-$i.demo"; done
        echo "$SET $RJOB $JOB $GLOBAL $JOB_COMPLETION_INDEX $TRY"
        echo $BOSS $FIRST demo-boss-0-0.demo.default.svc.cluster.local ${SET}-work-0-1.$SET $all
    """
    template = shell(script, env=env, **container)
    jobs = replicated("boss", template=template), replicated("work", 2, 2, template)
    return job_set(*jobs, coordinator={"replicatedJob": "work", "jobIndex": 1, "podIndex": 1})
