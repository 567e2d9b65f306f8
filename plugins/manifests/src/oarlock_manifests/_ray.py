"""KubeRay's RayJob."""

import math
import re
import shlex
from typing import Any

from oarlock import InputError, Resources, Source
from oarlock_manifests._batch import MAX_RETRIES
from oarlock_manifests._draft import MAX_REPLICAS, Draft
from oarlock_manifests._fields import Fields
from oarlock_manifests._frameworks import use_framework
from oarlock_manifests._template import PROBES, Template, given, literal, plain

# The command goes on to the first of the shell's operators that is not quoted.
_SUBMIT = re.compile(
    r"\bray job submit\b[^\n;&|]{0,300}? -- +"
    r"""((?:'[^']*+'|"(?:\\.|[^"\\])*+"|\\.|\$\([^()]*+\)|>&|&>|[^\n;&|])++)"""
)
_MODES = ("K8sJobMode", "HTTPMode", "SidecarMode", "InteractiveMode")


def ray_job(draft: Draft, spec: Fields) -> None:
    entrypoint, cluster = _entrypoint(draft, spec), _cluster(draft, spec)
    if "headGroupSpec" not in cluster:
        raise InputError("is required; add it", field=cluster.at("headGroupSpec"))
    head = cluster.table("headGroupSpec")
    head.discard("replicas", "serviceType")
    _add_group(draft, "head", head, 1).command = entrypoint
    scales = cluster.flag("enableInTreeAutoscaling")
    for number, group in enumerate(cluster.tables("workerGroupSpecs")):
        name = group.text("groupName") or f"workers-{number}"
        role = draft.role_name("head-workers" if name == "head" else name, group.at("groupName"))
        if size := _size(draft, group, scales=scales):
            _add_group(draft, role, group, size)
    if scales:
        message = "is left out: the cluster keeps its starting size"
        draft.warn(cluster.at("enableInTreeAutoscaling"), message)
    cluster.discard("rayVersion")  # it only describes the image
    draft.options |= given({"ray": given({"runtime_env": _runtime_env(spec)})})
    use_framework(draft, "ray")
    draft.read_lifetime(spec)
    if draft.keys.get("ttl"):  # it is the cluster's, and the job's record outlasts it
        del draft.keys["ttl"]
        draft.warn(spec.at("ttlSecondsAfterFinished"), "is left out: the cluster ends with the job")
    if "shutdownAfterJobFinishes" in spec and not spec.flag("shutdownAfterJobFinishes"):
        draft.warn(
            spec.at("shutdownAfterJobFinishes"), "is left out: the cluster ends with the job"
        )
    if retries := spec.number("backoffLimit", 0, 2**31):
        draft.keys["max_restarts"] = min(retries, MAX_RETRIES)
    draft.set_duration("pending_timeout", spec, "preRunningDeadlineSeconds")
    if cluster.path != spec.at("rayClusterSpec"):
        draft.warn_of_unread(cluster)


def _entrypoint(draft: Draft, spec: Fields) -> str:
    spec.choice("submissionMode", _MODES)
    if entrypoint := spec.text("entrypoint").strip():
        return literal(entrypoint)  # it is shell text, where $(date) is a command
    if "submitterPodTemplate" in spec:
        submitter = Template(spec.at("submitterPodTemplate"))
        submitter.read(Fields(spec.rest["submitterPodTemplate"], submitter.path), "", draft.name)
        words = [*(submitter.command or submitter.main.get("args", ()))]
        text = shlex.join(words) if "submit" in words else " ".join(words).replace("\\\n", " ")
        # Its runtime environment would be lost.
        if len(found := _SUBMIT.findall(text)) == 1 and not re.search(
            "--(runtime-env|working)", text
        ):
            draft.warn(submitter.path, "only what it submits is run, on the head")
            spec.discard("submitterPodTemplate")
            return str(found[0]).strip()
    raise InputError("is required; add the command to run", field=spec.at("entrypoint"))


def _cluster(draft: Draft, spec: Fields) -> Fields:
    name = spec.text_table("clusterSelector").get("ray.io/cluster")
    if not name:
        return spec.table("rayClusterSpec")
    if found := draft.neighbours.use("RayCluster", name):
        return Fields(found.get("spec"), f"RayCluster {name}: spec")
    message = f"each job gets a cluster of its own; give the file of the RayCluster {name} too"
    raise InputError(f"{message}, or add a rayClusterSpec", field=spec.at("clusterSelector"))


def _size(draft: Draft, group: Fields, *, scales: bool) -> int:
    low, high = group.number("minReplicas", 0, 2**31) or 0, group.number("maxReplicas", 0, 2**31)
    high = 2**31 if high is None else high
    if low > high:
        raise InputError(f"{low} is above maxReplicas; lower it", field=group.at("minReplicas"))
    # Without a node of a group that the autoscaler would add, tasks might wait for ever.
    replicas = min(max(group.number("replicas", 0, 2**31) or 0, low, int(scales)), high)
    size = 0 if group.flag("suspend") else replicas * (group.number("numOfHosts", 1) or 1)
    if size > MAX_REPLICAS:
        message = f"{size} pods are above the limit of {MAX_REPLICAS}"
        raise InputError(message, field=group.at("replicas"))
    if not size:
        group.hand_over()
        draft.warn(group.path, "has no replicas, so the role is left out")
    elif low < high < 2**31 or scales:
        draft.warn(group.path, f"stays at {size}, whatever its minReplicas and maxReplicas")
    return size


def _add_group(draft: Draft, role: str, group: Fields, size: int) -> Template:
    name = "headgroup" if role == "head" else role
    stamped = {"ray.io/group": name, "ray.io/node-type": "head" if role == "head" else "worker"}
    template = draft.add_template(role, Template(group.path, size, stamped=stamped), group, "")
    if template.words:
        draft.warn(f"{group.path}: command", "is left out: the container only runs Ray")
        template.command = []
        template.main.pop("args", None)
    template.main.pop("ports", None)  # Oarlock chooses Ray's
    for key in (*PROBES, "lifecycle"):
        # `ray stop` and probes of Ray's usual ports would act on the wrong Ray, or on none.
        if key in template.main and (key in PROBES or "ray stop" in str(template.main[key])):
            del template.main[key]
            draft.warn(f"{group.path}: {key}", "is left out: Oarlock watches and stops Ray")
    params = group.text_table("rayStartParams")
    # KubeRay tells Ray the limit, where Oarlock would tell it the request.
    limits = Resources(template.limits)
    if limits.cpu and limits.cpu != Resources(template.requests).cpu:
        params.setdefault("num-cpus", str(math.ceil(limits.cpu)))
    if params:
        template.options["ray"] = {"start_params": params}
    return template


def _runtime_env(spec: Fields) -> Any:
    field = spec.at("runtimeEnvYAML")
    if "runtimeEnv" in spec:
        raise InputError(
            "is no longer read by KubeRay; use runtimeEnvYAML", field=spec.at("runtimeEnv")
        )
    try:
        documents = Source(field, spec.text("runtimeEnvYAML")).documents("YAML")
    except InputError as error:
        raise InputError(error.message, field=field) from None
    if len(documents) > 1:
        raise InputError("expected one table of keys and values", field=field)
    table = Fields(documents[0] if documents else None, field)
    variables = table.text_table("env_vars")
    return plain(table.hand_over(), field) | given({"env_vars": variables})
