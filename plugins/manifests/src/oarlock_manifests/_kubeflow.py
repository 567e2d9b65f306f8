"""Kubeflow's v1 jobs, and KubeDL's, which differ mainly in where the run policy stands."""

import re
from collections.abc import Mapping

from oarlock import InputError
from oarlock_manifests._draft import MAX_REPLICAS, Draft
from oarlock_manifests._fields import Fields
from oarlock_manifests._frameworks import (
    at_most_one,
    provide_ranks,
    use_framework,
    use_paddle,
    use_pytorch,
)
from oarlock_manifests._template import FIXED_NODES, given

_MASTER_AND_WORKERS = {"Master": "master", "Worker": "worker"}
_TF_ROLES = {
    "Chief": "chief",
    "Master": "chief",
    "PS": "ps",
    "Worker": "worker",
    "Evaluator": "evaluator",
}


def pytorch_job(draft: Draft, spec: Fields) -> None:
    elastic, policy = "elasticPolicy" in spec, spec.table("elasticPolicy")
    read_roles(draft, spec, "pytorchReplicaSpecs", "pytorch", _MASTER_AND_WORKERS, policy)
    at_most_one(draft, "master")
    processes = _processes(draft, spec, policy)
    # Under the option kubeflow, one process per replica would mean one per GPU.
    alone = processes == 1 and any(t.requests.get("gpu", 0) > 1 for t in draft.roles.values())
    use_pytorch(draft, "none" if alone else "kubeflow")
    if "master" in draft.roles and len(draft.roles) > 1:
        draft.options["pytorch"]["success_policy"] = "master"
    elif elastic and "master" not in draft.roles:
        draft.options["pytorch"]["success_policy"] = "any"
    restarts = _rendezvous(draft, policy) if elastic else None
    read_run_policy(draft, spec, "OnFailure", restarts)
    worker = draft.roles.get("worker")
    if worker and worker.bounds and FIXED_NODES.search(worker.words):
        draft.warn(f"{worker.path}: command", "fixes --nnodes, so the job keeps its starting size")


def paddle_job(draft: Draft, spec: Fields) -> None:
    policy = spec.table("elasticPolicy")
    roles = {"Master": "pserver", "Worker": "worker"}
    read_roles(draft, spec, "paddleReplicaSpecs", "paddle", roles, policy)
    use_paddle(draft)
    servers = "pserver" in draft.roles
    if servers:
        draft.provide({"PADDLE_JOB_ID": "$(OARLOCK_JOB_ID)"})
        if any(template.bounds for template in draft.roles.values()):
            draft.options["paddle"] = {"fault_tolerant": True}
    read_run_policy(draft, spec, "OnFailure", policy.number("maxRestarts"), can_shrink=not servers)


def tf_job(draft: Draft, spec: Fields, default_restart: str = "Never") -> None:
    read_roles(draft, spec, "tfReplicaSpecs", "tensorflow", _TF_ROLES)
    at_most_one(draft, "chief")
    if "chief" in draft.roles and draft.roles["chief"].path.lower().endswith("master"):
        draft.warn(draft.roles["chief"].path, "runs as the chief")
    use_framework(draft, "tensorflow")
    all_workers, workers = spec.choice("successPolicy", ["AllWorkers"]), draft.roles.get("worker")
    if all_workers and "chief" in draft.roles:
        draft.warn(spec.at("successPolicy"), "is left out: the chief decides the result")
    elif not (all_workers or "chief" in draft.roles) and workers and workers.replicas > 1:
        draft.warn(spec.at("successPolicy"), "acts as AllWorkers: worker 0 does not end the job")
    if spec.flag("enableDynamicWorker"):
        draft.warn(spec.at("enableDynamicWorker"), "is left out: every worker sees all the others")
    read_run_policy(draft, spec, default_restart, can_shrink=False)


def xgboost_job(draft: Draft, spec: Fields) -> None:
    draft.keys["framework"] = "xgboost"
    read_roles(draft, spec, "xgbReplicaSpecs", "xgboost", _MASTER_AND_WORKERS)
    at_most_one(draft, "master")
    if draft.roles:
        provide_ranks(draft, "master", "worker")
    if "worker" in draft.roles and len(draft.roles) > 1:
        draft.provide(
            {"WORKER_ADDRS": "$(OARLOCK_HOSTS_WORKER)", "WORKER_PORT": "$(OARLOCK_PORT_WORKER_0)"}
        )
    read_run_policy(draft, spec, "Never", can_shrink=False)


def read_roles(
    draft: Draft,
    spec: Fields,
    key: str,
    container: str,
    roles: Mapping[str, str],
    elastic: Fields | None = None,
) -> None:
    elastic = elastic or Fields(None, "")
    low, high = (elastic.number(k, 1, MAX_REPLICAS) for k in ("minReplicas", "maxReplicas"))
    if key not in spec:
        raise InputError("is required; add it", field=spec.at(key))
    specs, known = spec.table(key), {name.lower(): role for name, role in roles.items()}
    for name in [*specs.rest]:
        if name == "AIMaster":  # KubeDL's own supervisor; it is warned of as unread
            continue
        if (role := known.get(name.lower())) is None:
            raise InputError(
                f"is not a role of this kind: {', '.join(roles)}", field=specs.at(name)
            )
        default = (low or 1) if role == "worker" else 1
        draft.add_role(role, specs.table(name), container, known_as=name.lower(), default=default)
    if low or high:
        if (worker := draft.roles.get("worker")) is None:
            raise InputError("needs a Worker role; add one", field=elastic.path)
        worker.bounds = (low or worker.replicas, high or worker.replicas)
        if worker.bounds[0] > worker.replicas:
            message = f"{low} is above the {worker.replicas} Worker replicas; lower it"
            raise InputError(message, field=elastic.at("minReplicas"))
        if worker.bounds[1] < worker.replicas:
            message = f"{high} is below the {worker.replicas} Worker replicas; raise it"
            raise InputError(message, field=elastic.at("maxReplicas"))


def _processes(draft: Draft, spec: Fields, policy: Fields) -> int | None:
    word = spec.rest.get("nprocPerNode")
    if word in ("auto", "gpu", "cpu"):
        spec.discard("nprocPerNode")
        if word == "cpu" or not all("gpu" in t.requests for t in draft.roles.values()):
            message = f"{word} gives one process per GPU, or else one; write a number for more"
            draft.warn(spec.at("nprocPerNode"), message)
    counts = [spec.number("nprocPerNode", 1, 1024), policy.number("nProcPerNode", 1, 1024)]
    for template in draft.roles.values():
        # The operator sets this only from the fields above, so a manifest's own value counts.
        own = template.env.get("PET_NPROC_PER_NODE", "")
        if not any(counts) and re.fullmatch(r"[1-9][0-9]{0,2}", own):
            template.keys["processes"] = int(template.env.pop("PET_NPROC_PER_NODE"))
        elif (count := counts[0] or counts[1] or 1) > 1:
            template.keys["processes"] = count
    return counts[0] or counts[1]


def _rendezvous(draft: Draft, policy: Fields) -> int | None:
    """Returns torchrun's own restart limit."""
    backend, restarts = policy.text("rdzvBackend"), policy.number("maxRestarts")
    if backend not in ("", "c10d", "static"):
        draft.warn(policy.at("rdzvBackend"), f"c10d on the first replica replaces {backend}")
    for key in ("rdzvHost", "rdzvPort", "rdzvId"):
        if policy.text(key):
            draft.warn(policy.at(key), "is replaced by the attempt's own")
    if policy.flag("standalone"):
        draft.warn(policy.at("standalone"), "is left out: the replicas form one group")
    settings = [f"{each.text('key')}={each.text('value')}" for each in policy.tables("rdzvConf")]
    env = {
        "PET_RDZV_BACKEND": "static" if backend == "static" else "c10d",
        "PET_RDZV_CONF": ",".join(settings),
        "PET_MAX_RESTARTS": "" if restarts is None else str(restarts),
    }
    draft.provide(given(env))
    return restarts


def read_run_policy(
    draft: Draft,
    spec: Fields,
    default_restart: str,
    restarts: int | None = None,
    *,
    can_shrink: bool = True,
) -> None:
    """`restarts` is the limit where the manifest has no `backoffLimit`."""
    limit, field = None, spec.at("runPolicy.backoffLimit")
    # KubeDL, and Kubeflow before its operators were merged, have these keys in the spec itself.
    for policy in (spec, spec.table("runPolicy")):
        if "backoffLimit" in policy:
            limit, field = policy.number("backoffLimit", 0, 2**31), policy.at("backoffLimit")
        draft.read_lifetime(policy)
        draft.read_clean_policy(policy)
        draft.read_scheduling_policy(policy.table("schedulingPolicy"), can_shrink=can_shrink)
    if limit is None and any(t.restart != "Never" for t in draft.roles.values()):
        limit = restarts
    draft.set_restarts(limit and min(limit, 1_000_000), field, default_restart)
