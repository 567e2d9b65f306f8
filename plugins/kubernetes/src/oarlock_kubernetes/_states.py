"""What a pod's status means for its replica, in plain words. Pure."""

import re
import time
from dataclasses import replace
from datetime import datetime
from typing import Any

from oarlock import Manifest, ReplicaState
from oarlock_kubernetes._inside_scripts import USAGE_PREFIX
from oarlock_kubernetes._names import (
    INIT,
    MAIN,
    PART_LABEL,
    RECEIVES,
    SIDECAR,
    STOPPED,
    SUPERVISED,
    TIMEOUT,
)
from oarlock_kubernetes._output_scripts import NOTE_PREFIX
from oarlock_kubernetes._scripts import PEERS_TIMEOUT_CODE, TIMEOUT_CODE
from oarlock_kubernetes._setup import FAILED_NOTE

STARTING = "starting its containers"
AWAITS_PEERS = "waiting for its peers"
_TIMED_OUT = "at the job's timeout"
_NOTE = re.compile(rf"\n{NOTE_PREFIX}(.*)\n?")
_USAGE = re.compile(rf"\A{USAGE_PREFIX}(\d*) *(\d*) *\n?")
# Waiting reasons that do not pass by themselves.
_STUCK = {
    "ErrImagePull": "cannot pull its image {image} (ImagePullBackOff)",
    "ImagePullBackOff": "cannot pull its image {image} (ImagePullBackOff)",
    "ErrImageNeverPull": "lacks its image {image}, and may not pull it",
    "InvalidImageName": "has an invalid image name, {image}",
    "CreateContainerConfigError": "cannot be configured",
    "CreateContainerError": "cannot be created",
}


def is_gone(pod: Manifest) -> bool:
    """Whether nothing of it runs or will run."""
    # Only a finalizer, such as Kueue's, keeps it; a deleted pod can no longer be given a node.
    if "deletionTimestamp" in pod.get("metadata", {}) and not node(pod):
        return True
    status = pod.get("status", {})
    if status.get("phase") in ("Succeeded", "Failed"):
        return True
    # The phase follows a second or two after the last container has ended.
    containers = (*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ()))
    ends = (container.get("state", {}).get("terminated") for container in containers)
    return has_started(pod) and all(map(_ran, ends))


def has_started(pod: Manifest) -> bool:
    state = _container(pod, "containerStatuses", MAIN).get("state", {})
    return "running" in state or _ran(state.get("terminated"))


def silent_since(pod: Manifest) -> float | None:
    """The node controller withdraws `Ready` from the pods of a node that does not answer."""
    ready = condition(pod, "Ready")
    withdrawn = ready.get("status") == "False" and ready.get("reason") != "ReadinessGatesNotReady"
    if withdrawn and condition(pod, "ContainersReady").get("status") == "True":
        return timestamp(ready.get("lastTransitionTime"))
    return None


def is_evicted_by_taint(pod: Manifest) -> bool:
    target = condition(pod, "DisruptionTarget")
    return (target.get("status"), target.get("reason")) == ("True", "DeletionByTaintManager")


def has_readable_log(pod: Manifest) -> bool:
    return has_started(pod) and silent_since(pod) is None


def node(pod: Manifest) -> str | None:
    name: str | None = pod.get("spec", {}).get("nodeName")
    return name


def is_unplaced(pod: Manifest) -> bool:
    """Whether it has no node, and neither a gate nor a preemption explains that."""
    gated = condition(pod, "PodScheduled").get("reason") == "SchedulingGated"
    return not (node(pod) or gated or pod.get("status", {}).get("nominatedNodeName"))


def finished_at(pod: Manifest) -> float | None:
    exited = _container(pod, "containerStatuses", MAIN).get("state", {}).get("terminated")
    return timestamp(exited.get("finishedAt")) if _ran(exited) else None


def last_event(pod: Manifest) -> float:
    """The latest time that its node has stamped."""
    status = pod.get("status", {})
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    stamps = [
        state.get(key) or ""
        for container in containers
        for state in container.get("state", {}).values()
        for key in ("startedAt", "finishedAt")
    ]
    return timestamp(max([status.get("startTime", ""), *stamps])) or 0.0


def reported_at(pod: Manifest) -> float | None:
    """When the API server last wrote any part of it."""
    writes = pod["metadata"].get("managedFields", ())
    return timestamp(max((write.get("time", "") for write in writes), default=""))


def is_starting(pod: Manifest) -> bool:
    """Whether a kubelet has taken it up, and nothing is known to be in its way."""
    return "startTime" in pod.get("status", {}) and obstacle(pod) is None


def has_exited(pod: Manifest) -> bool:
    return is_gone(pod) or "terminated" in _container(pod, "containerStatuses", MAIN).get(
        "state", {}
    )


def report(pod: Manifest) -> str:
    """What its command left in the termination log."""
    return _without_notes(_last_message(pod))


def usage(pod: Manifest) -> tuple[float, int] | None:
    """Its CPU seconds and peak memory, as its supervisor last wrote them there."""
    found = _USAGE.match(_last_message(pod))
    return (int(found[1]) / 1e6, int(found[2])) if found and found[1] and found[2] else None


def output_notes(pod: Manifest) -> list[str]:
    """What its supervisor added there."""
    return _NOTE.findall(_last_message(pod))


def is_supervised(pod: Manifest) -> bool:
    """Whether its command can be stopped through `exec`."""
    return SUPERVISED in _annotations(pod)


def is_ending(pod: Manifest) -> bool:
    """Whether the kubelet is stopping all of its containers."""
    return "deletionTimestamp" in pod["metadata"] or _annotations(pod).get(STOPPED) == "true"


def is_held(pod: Manifest) -> bool:
    """Whether it has left its attempt, and stays only so that its files can be rescued."""
    return bool(pod["metadata"].get("labels", {}).get(PART_LABEL) == "rescue")


def is_initializing(pod: Manifest) -> bool:
    return condition(pod, "Initialized").get("status") != "True"


def awaits_files(pod: Manifest) -> bool:
    init = _container(pod, "initContainerStatuses", INIT).get("state", {})
    return RECEIVES in _annotations(pod) and "running" in init and not is_ending(pod)


def sidecar_is_running(pod: Manifest) -> bool:
    return "running" in _sidecar(pod) and not is_gone(pod)


def sidecar_is_starting(pod: Manifest) -> bool:
    return "waiting" in _sidecar(pod) and obstacle(pod) is None


def sidecar_end(pod: Manifest) -> Manifest | None:
    return _sidecar(pod).get("terminated")


def start_time(pod: Manifest) -> float:
    return timestamp(pod.get("status", {}).get("startTime")) or time.time()


def _sidecar(pod: Manifest) -> Manifest:
    return dict(_container(pod, "containerStatuses", SIDECAR).get("state", {}))


def _annotations(pod: Manifest) -> Manifest:
    return dict(pod.get("metadata", {}).get("annotations", {}))


def _last_message(pod: Manifest) -> str:
    state = _container(pod, "containerStatuses", MAIN).get("state", {})
    return str(state.get("terminated", {}).get("message", ""))


def lacks_sandbox(pod: Manifest) -> bool:
    """Whether its node has yet to set up its volumes and network."""
    return condition(pod, "PodReadyToStartContainers").get("status") == "False"


def obstacle(pod: Manifest) -> tuple[str, bool] | None:
    """What keeps a container from starting for good, and whether no retry could cure it."""
    status = pod.get("status", {})
    for container in (
        *status.get("initContainerStatuses", ()),
        *status.get("containerStatuses", ()),
    ):
        waiting = container.get("state", {}).get("waiting", {})
        if words := _STUCK.get(waiting.get("reason")):
            cause = waiting.get("message", "")
            # The kubelet flips between an error and its back-off; the cause is common to both.
            cause = cause.partition("ErrImagePull: ")[2] or cause
            text = f"{words.format(image=container.get('image'))}: {cause[:300]}"
            return text, waiting["reason"] == "InvalidImageName"
    return None


def replica_state(
    pod: Manifest, role: str, index: int, *, ended_first: bool = False
) -> ReplicaState:
    """`ended_first` says that its command had ended before the host began to stop it."""
    status = pod.get("status", {})
    state = ReplicaState(
        role=role,
        index=index,
        live=not is_gone(pod),
        node=node(pod),
        # The kubelet counts activeDeadlineSeconds from here, so the host's timeout does too.
        started_at=timestamp(status.get("startTime")),
    )
    exited = _container(pod, "containerStatuses", MAIN).get("state", {}).get("terminated")
    exited = exited if _ran(exited) else None
    if exited:
        state = replace(
            state, exit_code=exited["exitCode"], finished_at=timestamp(exited.get("finishedAt"))
        )
    if STOPPED in _annotations(pod) and not ended_first:
        if has_exited(pod):
            return replace(state, status="terminated")
        return replace(state, status="running" if has_started(pod) else "pending")
    if why := _disruption(pod, state.finished_at):
        return replace(state, status="failed", disrupted=True, reason=why)
    if status.get("reason") == "DeadlineExceeded" or (exited and _timed_out(pod, exited)):
        return replace(state, status="failed", reason=_TIMED_OUT)
    if status.get("reason") == "Evicted":  # for going over a limit of its own
        return replace(
            state, status="failed", reason=f"was evicted (Evicted): {status.get('message', '')}"
        )
    if exited:
        if exited["exitCode"] == 0:
            return replace(state, status="succeeded")
        return replace(state, status="failed", reason=_exit_reason(exited))
    if is_gone(pod):
        return _failed_to_start(pod, state)
    if has_started(pod):
        return replace(state, status="running")
    return replace(state, reason=_waiting(pod))


def _timed_out(pod: Manifest, exited: Manifest) -> bool:
    """Its probe has ended it, so a clean exit on TERM is no success."""
    began, ended = (timestamp(exited.get(key)) for key in ("startedAt", "finishedAt"))
    limit = _annotations(pod).get(TIMEOUT)
    return bool(limit and began and ended and ended - began >= int(limit))


def _ran(terminated: Manifest | None) -> bool:
    """The kubelet also reports a container that never started as terminated."""
    return terminated is not None and terminated.get("reason") != "ContainerStatusUnknown"


def _exit_reason(exited: Manifest) -> str:
    if exited.get("reason") == "OOMKilled":
        return "out of memory (OOMKilled); ask for more"
    if FAILED_NOTE in _NOTE.findall(exited.get("message", "")):
        return "in its setup"
    return (
        "" if exited.get("reason") == "Error" else _without_notes(exited.get("message", ""))[:300]
    )


def _without_notes(message: str) -> str:
    return _NOTE.sub("", _USAGE.sub("", message))


def _disruption(pod: Manifest, finished_at: float | None) -> str | None:
    """What took the pod away, unless its program had ended by itself before."""
    metadata, status = pod["metadata"], pod.get("status", {})
    target = condition(pod, "DisruptionTarget")
    if target.get("status") == "True":
        since = timestamp(target.get("lastTransitionTime"))
        # The kubelet sets its condition only after it has stopped the containers.
        if target.get("reason") == "TerminationByKubelet" or not _before(finished_at, since):
            why = target.get("message") or target.get("reason")
            if is_evicted_by_taint(pod):
                why = f"its node {node(pod)} is silent, not ready, or has a NoExecute taint"
            return f"was evicted (Evicted): {why}"
    if (kueue := condition(pod, "TerminationTarget")).get("status") == "True":
        return f"was evicted by Kueue ({kueue.get('reason')}): {kueue.get('message', '')}"
    # Timestamps cannot show that it ended first, and a clean exit on TERM is no success.
    if "deletionTimestamp" in metadata:
        return "lost its pod, which was deleted"
    if is_gone(pod) and status.get("reason") not in (None, "DeadlineExceeded", "Evicted"):
        return f"was ended by its node ({status['reason']}): {status.get('message', '')}"
    return None


def _before(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and first < second


def _failed_to_start(pod: Manifest, state: ReplicaState) -> ReplicaState:
    state = replace(state, status="failed")
    for container in pod["status"].get("initContainerStatuses", ()):
        exited = container.get("state", {}).get("terminated")
        if _ran(exited) and exited["exitCode"]:
            said = " ".join(exited.get("message", "").split())[-300:] or exited.get("reason", "")
            if container["name"] != INIT:
                return replace(
                    state, reason=f"failed in init container {container['name']}: {said}"
                )
            if exited["exitCode"] == TIMEOUT_CODE:
                return replace(state, reason=_TIMED_OUT)
            if exited["exitCode"] == PEERS_TIMEOUT_CODE:
                return replace(
                    state, disrupted=True, reason=f"gave up waiting for {said} to appear"
                )
            return replace(
                state, reason=f"could not be set up (init_image needs sh and tar): {said}"
            )
    return replace(state, disrupted=True, reason="lost its container")


def _waiting(pod: Manifest) -> str:
    if stuck := obstacle(pod):
        return stuck[0]
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("reason") == "SchedulingGated":
        return "held by a scheduling gate"
    if scheduled.get("status") == "False":
        message = scheduled.get("message", "").partition(" preemption:")[0]
        return f"fits no node ({scheduled.get('reason')}): {message}"
    if not node(pod):
        return "waiting for the scheduler"
    if "running" in _container(pod, "initContainerStatuses", INIT).get("state", {}):
        return "receiving its files" if awaits_files(pod) else AWAITS_PEERS
    return STARTING


def _container(pod: Manifest, key: str, name: str) -> Manifest:
    return next((c for c in pod.get("status", {}).get(key, ()) if c["name"] == name), {})


def condition(pod: Manifest, kind: str) -> Manifest:
    return next((c for c in pod.get("status", {}).get("conditions", ()) if c["type"] == kind), {})


def timestamp(text: Any) -> float | None:
    seconds = datetime.fromisoformat(text).timestamp() if text else 0
    return seconds if seconds > 0 else None
