"""Volcano's Job, with its `env`, `svc` and `pytorch` plugins."""

import re
from collections.abc import Mapping

from oarlock import InputError
from oarlock_manifests._draft import DEFAULT_RESTARTS, Draft
from oarlock_manifests._fields import Fields
from oarlock_manifests._frameworks import provide_ranks, use_pytorch
from oarlock_manifests._references import variable
from oarlock_manifests._template import given

_ENDS_THE_JOB = ("AbortJob", "TerminateJob")
_RESTARTS = ("RestartJob", "RestartTask", "RestartPod", "RestartPartition")


def volcano_job(draft: Draft, spec: Fields) -> None:
    draft.keys["framework"] = "command"
    tasks: dict[str, str] = {}
    rules: list[tuple[str | None, Fields]] = [(None, rule) for rule in spec.tables("policies")]
    minimums = []
    for number, task in enumerate(spec.tables("tasks")):
        name = task.text("name") or f"default{number}"
        role = draft.role_name(name, task.at("name"))
        if template := draft.add_role(role, task, "", known_as=name):
            tasks[name] = role
            rules += [(role, policy) for policy in task.tables("policies")]
            minimums.append((task.number("minAvailable"), template.replicas, task))
            if task.take("dependsOn"):
                message = "is left out: tasks start together, once their names resolve"
                draft.warn(task.at("dependsOn"), message)
    if not tasks:
        raise InputError("is required; add a task with replicas", field=spec.at("tasks"))
    _policies(draft, spec, rules)
    can_shrink = _plugins(draft, spec.table("plugins"), tasks)
    _minimum(draft, spec, minimums, can_shrink)
    _volumes(draft, spec)
    draft.keys |= given({"queue": spec.text("queue")})
    draft.set_priority(spec.text("priorityClassName"), spec.at("priorityClassName"))
    draft.set_duration("ttl", spec, "ttlSecondsAfterFinished", minimum=0)
    if spec.text("schedulerName"):
        draft.warn(spec.at("schedulerName"), "the runtime's gang_scheduler is used instead")


def _minimum(
    draft: Draft, spec: Fields, minimums: list[tuple[int | None, int, Fields]], can_shrink: bool
) -> None:
    for minimum, replicas, task in minimums:
        if minimum is not None and minimum > replicas:
            message = f"{minimum} is above the task's {replicas} replicas; lower it"
            raise InputError(message, field=task.at("minAvailable"))
    whole, total = spec.number("minAvailable"), sum(replicas for _, replicas, _ in minimums)
    lower = [(low, task) for low, replicas, task in minimums if low is not None and low < replicas]
    for low, task in lower if whole != total else ():
        template = next(t for t in draft.roles.values() if t.path == task.path)
        if can_shrink and len(lower) == 1:
            template.bounds = (max(1, low), template.replicas)
            draft.warn(task.at("minAvailable"), "makes the task elastic: it may run with fewer")
        else:
            draft.warn(task.at("minAvailable"), "is left out: all replicas start together")
    draft.set_minimum(whole, spec.at("minAvailable"), can_shrink=can_shrink)


def _policies(draft: Draft, spec: Fields, rules: list[tuple[str | None, Fields]]) -> None:
    retries = spec.number("maxRetry") or DEFAULT_RESTARTS  # Volcano also reads 0 as its default
    deciding = set()
    for role, rule in rules:
        events = {rule.text("event"), *rule.texts("events")} - {""}
        action, code = rule.text("action"), rule.number("exitCode", 1, 255)
        failure = bool(code or events & {"*", "PodFailed", "TaskFailed"})
        eviction = bool(events & {"*", "PodEvicted"})
        if action == "CompleteJob" and events == {"TaskCompleted"} and role:
            deciding.add(role)
        elif action in _RESTARTS and (failure or eviction):
            draft.keys |= {"max_restarts": retries} if failure else {}
            draft.keys |= {"max_disruptions": retries} if eviction else {}
        elif action in _ENDS_THE_JOB and code:
            draft.keys.setdefault("fatal_exit_codes", []).append(code)
        elif action in _ENDS_THE_JOB and (failure or eviction):
            draft.keys |= {"max_disruptions": 0} if eviction else {}
        elif action != "CompleteJob" or events != {"TaskCompleted"} or len(draft.roles) > 1:
            cause = ", ".join(sorted(events)) or f"exit code {code}"
            draft.warn(rule.path, f"{action} on {cause} has no equivalent, and is left out")
    for role, template in draft.roles.items():
        if deciding and role not in deciding:
            template.keys["service"] = True
    if len(deciding) > 1:
        draft.warn("policies", f"CompleteJob waits for all of {', '.join(sorted(deciding))}")
    if any(template.restart not in ("", "Never") for template in draft.roles.values()):
        draft.set_restarts(retries, spec.at("maxRetry"), "Never")


def _plugins(draft: Draft, plugins: Fields, tasks: Mapping[str, str]) -> bool:
    """Returns whether the variables hold at any size."""
    wanted = {name: plugins.texts(name) for name in [*plugins.rest]}
    for name in wanted:
        if name not in ("env", "svc", "pytorch"):
            draft.warn(plugins.at(name), "this job plugin is not provided")
    if "env" in wanted:
        draft.provide(dict.fromkeys(["VC_TASK_INDEX", "VK_TASK_INDEX"], "$(OARLOCK_INDEX)"))
    # Volcano's webhook turns svc on for its framework plugins.
    if wanted.keys() & {"svc", "pytorch", "tensorflow", "mpi", "ray"}:
        draft.options["kubernetes"] = {"host_files": "/etc/volcano"}
        draft.cluster_only.append(f"{plugins.at('svc')} (the files in /etc/volcano)")
        for name, role in tasks.items():
            hosts = {"HOSTS": "HOSTS", "NUM": "REPLICAS"}
            draft.provide(
                {
                    f"VC_{variable(name)}_{theirs}": f"$(OARLOCK_{ours}_{variable(role)})"
                    for theirs, ours in hosts.items()
                }
            )
    if "pytorch" not in wanted:
        return True
    flags = dict(re.findall(r"--?([\w-]+)[= ]([^\s-]\S*)", " ".join(wanted["pytorch"])))
    master, worker = (flags.get(role, role) for role in ("master", "worker"))
    if "port" in flags:
        draft.warn(plugins.at("pytorch"), "--port is replaced by an allocated port")
    if master not in tasks:
        draft.warn(plugins.at("pytorch"), f"sets nothing, as no task is named {master}")
        return True
    usual = (master, worker) == ("master", "worker") and tasks.keys() <= {master, worker}
    # As a service of a PyTorch job, a worker would be awaited on a port that it never opens.
    serves = worker in tasks and draft.roles[tasks[worker]].keys.get("service")
    if usual and not serves and draft.roles[master].replicas == 1:
        if draft.roles[master].keys.pop("service", None):
            draft.warn("policies", "CompleteJob also waits for the master")
        use_pytorch(draft, "none")
        return True
    provide_ranks(draft, tasks[master], tasks.get(worker, ""))
    return False


def _volumes(draft: Draft, spec: Fields) -> None:
    for number, volume in enumerate(spec.tables("volumes")):
        path, claim = volume.text("mountPath"), volume.text("volumeClaimName")
        if volume.take("volumeClaim") and not claim:
            message = "no claim is created; create one, and name it in volumeClaimName"
            raise InputError(message, field=volume.at("volumeClaim"))
        if not path:
            raise InputError("is required; add it", field=volume.at("mountPath"))
        name = f"job-volume-{number}"
        source = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
        for template in draft.roles.values():
            for table, key, item in (
                (template.pod, "volumes", {"name": name, **source}),
                (template.main, "volumeMounts", {"name": name, "mountPath": path}),
            ):
                table[key] = [*Fields(table, template.path).items(key), item]
