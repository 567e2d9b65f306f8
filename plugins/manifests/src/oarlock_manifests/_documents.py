"""Finds the jobs among a file's documents, and converts each."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from oarlock import InputError, ReaderContext, Source
from oarlock_manifests import _batch, _job_set, _kubeflow, _mpi, _paddle, _ray, _train_job, _volcano
from oarlock_manifests._draft import Draft
from oarlock_manifests._fields import Fields, Warn, shown
from oarlock_manifests._neighbours import Neighbours, name_of

_KUBEFLOW = ("kubeflow.org", "training.kubedl.io")
_CONVERTERS: dict[tuple[str, str], Callable[[Draft, Fields], None]] = {
    **{(group, "PyTorchJob"): _kubeflow.pytorch_job for group in _KUBEFLOW},
    ("kubeflow.org", "TFJob"): _kubeflow.tf_job,
    ("training.kubedl.io", "TFJob"): partial(_kubeflow.tf_job, default_restart="ExitCode"),
    **{(group, "XGBoostJob"): _kubeflow.xgboost_job for group in _KUBEFLOW},
    ("xgboostjob.kubeflow.org", "XGBoostJob"): _kubeflow.xgboost_job,
    ("kubeflow.org", "PaddleJob"): _kubeflow.paddle_job,
    ("batch.paddlepaddle.org", "PaddleJob"): _paddle.operator_job,
    ("paddlepaddle.org", "TrainingJob"): _paddle.training_job,
    ("batch.volcano.sh", "Job"): _volcano.volcano_job,
    ("batch", "Job"): _batch.job,
    ("jobset.x-k8s.io", "JobSet"): _job_set.job_set,
    ("trainer.kubeflow.org", "TrainJob"): _train_job.train_job,
    **{(group, "MPIJob"): _mpi.mpi_job for group in _KUBEFLOW},
    ("ray.io", "RayJob"): _ray.ray_job,
}
_SUPPORTED = (
    "Oarlock reads Kubernetes' and Volcano's Job, JobSet, RayJob, Kubeflow's TrainJob, PyTorchJob, "
    "TFJob, XGBoostJob and MPIJob, PaddleJob and Paddle's TrainingJob"
)
# What a job may take from a further file.
_RUNTIMES = ("ClusterTrainingRuntime", "TrainingRuntime", "RayCluster")
_KIND = re.compile(r"""(?m)^[ \t-]*["']?(kind|apiVersion)["']?[ \t]*:""")
_HELM = re.compile(r"\{\{[^{}\n]{0,200}?(\.(Values|Release|Chart)\b|\b(include|template) \")")
_RENDER = "render it first, as with `helm template`"


def convert(source: Source, warn: Warn, context: ReaderContext) -> list[dict[str, Any]] | None:
    """Each job in the job file's keys, or None if the file holds no manifest."""
    documents = _load(source)
    if not any(map(_is_manifest, documents)):
        return None
    objects = [*_flatten(documents)]
    further = [each for file in context.further for each in _further_objects(file)]
    jobs = [each for each in objects if _type(each) in _CONVERTERS]
    others = [each for each in objects if _type(each) not in _CONVERTERS]
    # Running a file's other jobs without this one would look like success.
    refused = [each for each in others if each["kind"].endswith(("Job", "JobSet"))]
    if refused or not jobs:
        names = ", ".join(dict.fromkeys(map(_versioned, refused or others))) or "an empty list"
        alone = not refused and any(each["kind"] in _RUNTIMES for each in others)
        hint = "give it together with the file of the job that uses it" if alone else _SUPPORTED
        raise InputError(f"{names} cannot be run; {hint}", field="kind")
    neighbours = Neighbours([*further, *others], context)
    converted, warnings = [], []
    for manifest in jobs:
        label = f"{manifest['kind']} {name_of(manifest)}: " if len(jobs) > 1 else ""
        try:
            draft = _draft(manifest, neighbours)
            converted += [each.finish() for each in (*draft.earlier, draft)]
        except InputError as error:
            raise InputError(error.message, field=f"{label}{error.field}") from None
        warnings += [label + warning for warning in draft.warnings]
    for_others = {id(each) for each in further if each["kind"] in _RUNTIMES}
    unused = [
        f"{each['kind']} {name_of(each)} is not a job, and is not applied"
        for each in neighbours.unused()
        if id(each) not in for_others
    ]
    for warning in dict.fromkeys([*unused, *warnings]):
        warn(warning)
    return converted


def holds_only_runtimes(source: Source) -> bool:
    """With their neighbours, perhaps, but with no job."""
    return bool(_further_objects(source))


def _further_objects(source: Source) -> list[dict[str, Any]]:
    documents = _load(source)
    objects = [*_flatten(documents)] if any(map(_is_manifest, documents)) else []
    kinds = {each["kind"] for each in objects}
    has_job = any(kind.endswith(("Job", "JobSet")) for kind in kinds)
    return objects if kinds.intersection(_RUNTIMES) and not has_job else []


def _draft(manifest: dict[str, Any], neighbours: Neighbours) -> Draft:
    top = Fields(manifest, "")
    top.discard("apiVersion", "kind", "status")
    _refuse_helm({**top.rest, "metadata": {"name": name_of(manifest)}}, "")
    if "spec" not in top:
        raise InputError("is required; add it", field="spec")
    draft = Draft(top.table("metadata"), neighbours)
    draft.version = manifest["apiVersion"].rpartition("/")[2]
    _CONVERTERS[_type(manifest)](draft, top.table("spec"))
    draft.warn_of_unread(top)
    return draft


def _load(source: Source) -> list[Any]:
    try:
        return source.documents()
    except InputError:
        if not _KIND.search(source.text):
            return []  # Oarlock's own reader says what is wrong with it
        for number, line in enumerate(source.text.split("\n"), 1):
            if re.match(r"""[ \t-]*([^\s#'"{]+:[ \t]*)?\{\{""", line):
                key, colon, _ = line.strip(" \t-").partition("{{")[0].partition(":")
                message = f"line {number} is a template, {shown(line.strip())}; {_RENDER}"
                raise InputError(message, field=key if colon else "") from None
        raise


def _refuse_helm(value: object, path: str) -> None:
    if isinstance(value, str) and _HELM.search(value):
        raise InputError(f"{shown(value)} is a Helm template; {_RENDER}", field=path)
    if isinstance(value, dict):
        for key, item in value.items():
            if key != "annotations":  # other tools keep templates of their own there
                _refuse_helm(item, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for number, item in enumerate(value):
            _refuse_helm(item, f"{path}[{number}]")


def _is_manifest(document: object) -> bool:
    if not isinstance(document, dict) or "roles" in document:
        return False
    return "kind" in document or "apiVersion" in document


def _flatten(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
            raise InputError(f"is missing from the document {shown(document)}", field="kind")
        kind = document["kind"]
        if kind.endswith("List") and "items" in document:
            # The API server leaves these out of the items of a typed list.
            implied = {"apiVersion": document.get("apiVersion"), "kind": kind[:-4] or None}
            items = Fields(document, "").tables("items")
            yield from _flatten([implied | item.rest for item in items])
        elif not isinstance(document.get("apiVersion"), str):
            raise InputError(f"is missing from the {shown(kind)}; add it", field="apiVersion")
        else:
            yield document


def _type(manifest: dict[str, Any]) -> tuple[str, str]:
    return manifest["apiVersion"].rpartition("/")[0], manifest["kind"]


def _versioned(manifest: dict[str, Any]) -> str:
    return f"{manifest['kind']} ({manifest['apiVersion']})"
