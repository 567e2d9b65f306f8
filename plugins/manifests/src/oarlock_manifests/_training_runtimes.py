"""Finds a TrainJob's runtime. Those that come with Kubeflow Trainer 2.3 are built in."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from oarlock import FrameworkVersion, InputError, OarlockError
from oarlock_manifests._draft import Draft
from oarlock_manifests._fields import Fields, wrong
from oarlock_manifests._neighbours import Object

STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
_KINDS = ("ClusterTrainingRuntime", "TrainingRuntime")
_REGISTRY = "ghcr.io/kubeflow/trainer"


def find_runtime(draft: Draft, reference: Fields) -> Fields:
    """Its `spec`: from the files, else the cluster, else the built-in one."""
    name, kind = reference.text("name"), reference.choice("kind", _KINDS) or _KINDS[0]
    reference.choice("apiGroup", ["trainer.kubeflow.org"])
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", name):
        raise wrong(name, "a runtime's name", reference.at("name"))
    neighbours, problem = draft.neighbours, ""
    found, stock = neighbours.use(kind, name), _STOCK.get(name) if kind == _KINDS[0] else None
    if found is None and not (stock and neighbours.offline):
        served = FrameworkVersion(kind, "trainer.kubeflow.org/v1alpha1")
        try:
            found = neighbours.on_cluster(served, name, draft.keys.get("queue"))
        except OarlockError as error:
            problem = f" ({error})"
            if stock and "CRD is not installed" not in problem:
                message = f"the built-in {name} is used, as the cluster's cannot be read{problem}"
                draft.warn(reference.path, message)
    if found is None and stock is None:
        raise InputError(
            f"the {kind} {name} is not in the file, on the cluster{problem} or built in; give its "
            f"file after this one, as `kubectl get {kind.lower()} {name} -o yaml` prints it. "
            f"Built in are {', '.join(_STOCK)}",
            field=reference.at("name"),
        )
    spec = stock() if found is None and stock else (found or {}).get("spec")
    return Fields(spec, f"{kind} {name}: spec")


def _job(name: str, step: str, container: Object, **pod: Any) -> Object:
    template = {"spec": {"containers": [container], **pod}}
    labels = {STEP: step} if step else {}
    return {
        "name": name,
        "template": {"metadata": {"labels": labels}, "spec": {"template": template}},
    }


def _runtime(policy: Object, jobs: list[Object], **job_set: Any) -> Object:
    template = {"spec": {"replicatedJobs": jobs, **job_set}}
    return {"mlPolicy": {"numNodes": 1, **policy}, "template": template}


def _plain(framework: str, image: str) -> Object:
    return _runtime({framework: {}}, [_job("node", "trainer", {"name": "node", "image": image})])


def _mpi(image: str) -> Object:
    container = {"name": "node", "image": image, "securityContext": {"runAsUser": 1000}}
    jobs = [
        _job(name, step, container, securityContext={"fsGroup": 1000})
        for name, step in (("node", ""), ("launcher", "trainer"))
    ]
    return _runtime({"mpi": {"numProcPerNode": 1, "runLauncherAsNode": True}}, jobs)


def _torchtune(model: str, config: str, *tokenizer: str) -> Object:
    mounts = {"volumeMounts": [{"name": "initializer", "mountPath": "/workspace"}]}
    jobs = []
    for what, uri in (("dataset", "tatsu-lab/alpaca"), ("model", model)):
        name, env = f"{what}-initializer", [{"name": "STORAGE_URI", "value": f"hf://{uri}"}]
        container = {"name": name, "image": f"{_REGISTRY}/{name}", "env": env, **mounts}
        jobs.append(_job(name, name, container))
    node = {
        "name": "node",
        "image": f"{_REGISTRY}/torchtune-trainer",
        "command": [
            *("tune", "run", "--rdzv_endpoint=localhost:29500", "full_finetune_distributed"),
            *("--config", f"{config}_full", "dataset=torchtune.datasets.instruct_dataset"),
            *("dataset.source=parquet", "dataset.data_dir=/workspace/dataset/data"),
            *("output_dir=/workspace/output", *tokenizer),
            "checkpointer.checkpoint_dir=/workspace/model",
        ],
        "resources": {"limits": {"nvidia.com/gpu": 2}},
        **mounts,
    }
    needs = [{"name": job["name"], "status": "Complete"} for job in jobs]
    jobs.append(_job("node", "trainer", node) | {"dependsOn": needs})
    claims = [{"templates": [{"metadata": {"name": "initializer"}}]}]
    return _runtime({"torch": {}}, jobs, volumeClaimPolicies=claims)


_STOCK: dict[str, Callable[[], Object]] = {
    "torch-distributed": partial(_plain, "torch", "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"),
    "jax-distributed": partial(_plain, "jax", "nvcr.io/nvidia/jax:25.10-py3"),
    "xgboost-distributed": partial(_plain, "xgboost", f"{_REGISTRY}/xgboost-runtime"),
    "deepspeed-distributed": partial(_mpi, f"{_REGISTRY}/deepspeed-runtime"),
    "mlx-distributed": partial(_mpi, f"{_REGISTRY}/mlx-runtime"),
    **{
        f"torchtune-llama3.2-{size.lower()}": partial(
            _torchtune,
            f"meta-llama/Llama-3.2-{size}-Instruct",
            f"llama3_2/{size}",
            "tokenizer.path=/workspace/model/original/tokenizer.model",
        )
        for size in ("1B", "3B")
    },
    "torchtune-qwen2.5-1.5b": partial(
        _torchtune,
        "Qwen/Qwen2.5-1.5B-Instruct",
        "qwen2_5/1.5B",
        "tokenizer.path=/workspace/model/vocab.json",
        "tokenizer.merges_file=/workspace/model/merges.txt",
    ),
}
