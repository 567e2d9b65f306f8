"""Observes, relabels and stops an attempt's pods."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace

from oarlock import Job, Manifest, OarlockError, ReplicaState, RuntimeContext
from oarlock_kubernetes import _lost_nodes as lost_nodes
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _states as states
from oarlock_kubernetes._api import METADATA_ONLY, Api, ApiError
from oarlock_kubernetes._clocks import Clocks
from oarlock_kubernetes._exec import Container
from oarlock_kubernetes._followers import LogCopier
from oarlock_kubernetes._informer import Informer
from oarlock_kubernetes._inside_pods import stdin_of
from oarlock_kubernetes._inside_scripts import PLAIN_STOP
from oarlock_kubernetes._launch import in_parallel
from oarlock_kubernetes._logs import LogCopy
from oarlock_kubernetes._manifests import USER_KEYS, attempt_labels, user_keys, user_metadata
from oarlock_kubernetes._options import KubernetesOptions
from oarlock_kubernetes._records import (
    attempt_folder,
    never_ran,
    read,
    save_notes,
    save_usage,
    write,
)
from oarlock_kubernetes._starts import Starts
from oarlock_kubernetes._transfers import Transfers

_REPORT_LAG_SECONDS = 5.0
_TELL_SECONDS = 5.0


def log_copy(context: RuntimeContext, job: Job, replica: str) -> LogCopy:
    role, _, index = replica.rpartition("-")
    pod = names.pod_name(job, role, int(index))
    return LogCopy(attempt_folder(job) / replica, pod, context.log_max_size)


def _note_never_ran(job: Job, replica: str) -> None:
    """So that its absence is not taken for a loss of outputs."""
    if not (marker := never_ran(job, replica)).exists():
        write(marker, True)


@dataclass
class _Attempt:
    """What this process knows of one.

    Attributes:
        final: The replicas' final states.
        absent: Pods that the API server has said are gone.
        told: Pods that know that their stop is no eviction.
        stopping: When this process began to stop it.
    """

    clocks: Clocks
    starts: Starts
    final: dict[str, ReplicaState]
    absent: set[str] = field(default_factory=set)
    told: set[str] = field(default_factory=set)
    stopping: float | None = None


class Replicas:
    """`watching` gives the pods' informer and its stop event, in a process that has them."""

    def __init__(
        self,
        api: Api,
        context: RuntimeContext,
        options: KubernetesOptions,
        logs: LogCopier,
        transfers: Transfers,
        watching: Callable[[], tuple[Informer, threading.Event] | None],
    ) -> None:
        self._api = api
        self._context = context
        self._options = options
        self._logs = logs
        self._transfers = transfers
        self._watching = watching
        self._attempts: dict[str, _Attempt] = {}

    def observe(self, job: Job) -> list[ReplicaState]:
        pods, attempt = self._pods(job), self._attempt(job)
        found, ended, present = [], [], {}
        for role, index in job.members():
            name, pod = f"{role}-{index}", pods.get(names.pod_name(job, role, index))
            if pod and lost_nodes.is_lost(pod, attempt.clocks.now(), self._lost_after):
                self._give_up(job, pod, role, index)
                pod = None
            live = pod is not None and not states.is_gone(pod)
            silent = pod is not None and states.silent_since(pod) is not None
            unsent = self._transfers.tend(job, name, pod) if pod and not silent else ""
            if name in attempt.final:
                found.append(replace(attempt.final[name], live=live))
            elif pod is not None:
                present[name] = pod
                state = self._state(job, pod, role, index)
                if unsent and state.status == "pending":
                    reason = f"could not be sent its files: {unsent}"
                    state = replace(state, status="failed", reason=reason)
                found.append(state)
                if states.has_started(pod) and states.has_exited(pod):
                    ended.append(state)
                elif states.has_started(pod):
                    self._follow(job, name, silent=silent)
                elif job.launched and (not live or states.is_ending(pod)):
                    _note_never_ran(job, name)

        def save(state: ReplicaState) -> None:
            copy, pod = log_copy(self._context, job, state.name), present[state.name]
            self._logs.finish(self._api, copy)
            save_notes(copy.folder, states.output_notes(pod))
            save_usage(copy.folder, states.usage(pod))
            if report := states.report(pod):
                (copy.folder / "report").write_text(report, "utf-8")
            self._save_final(job, state)

        # Saved at first sight, so that an exit and its reason outlast the pod.
        in_parallel(save, ended)
        return attempt.starts.judge_gang(found, present) if job.launched else found

    @property
    def _lost_after(self) -> float:
        return self._options.node_lost_timeout

    def _follow(self, job: Job, replica: str, *, silent: bool) -> None:
        copy, watching = log_copy(self._context, job, replica), self._watching()
        # A terminal's log is written by the `run -i` that is attached to it.
        until = watching[1] if watching and stdin_of(job, replica) != "terminal" else None
        self._logs.follow(self._api, copy, until, silent=silent)

    def _save_final(self, job: Job, state: ReplicaState) -> None:
        write(job.replica_folder(state.name) / "state", asdict(state))
        self._attempt(job).final[state.name] = state

    def _give_up(self, job: Job, pod: Manifest, role: str, index: int) -> None:
        """Remove a lost pod without its node. If the node comes back, that ends it there too."""
        attempt = self._attempt(job)
        state = attempt.clocks.on_host(states.replica_state(pod, role, index))
        if state.name not in attempt.final:
            self._logs.abandon(log_copy(self._context, job, state.name))
            silence = f"the node_lost_timeout of {self._lost_after:g}s"
            reason = f"was lost with its node {state.node}, which was silent for {silence}"
            lost = replace(state, status="failed", disrupted=True, reason=reason, exit_code=None)
            self._save_final(job, replace(lost, finished_at=time.time()))
        if pod["metadata"].get("deletionGracePeriodSeconds") != 0:
            self._request("DELETE", pod, {"gracePeriodSeconds": 0})

    def relabel(self, job: Job) -> None:
        wanted = user_metadata(job.spec.labels, job.spec.annotations)
        wanted["annotations"][USER_KEYS] = user_keys(job)

        def patch(pod: Manifest) -> None:
            old = json.loads(pod["metadata"].get("annotations", {}).get(USER_KEYS, "{}"))
            metadata = {key: dict.fromkeys(old.get(key, ())) | new for key, new in wanted.items()}
            self._request("PATCH", pod, {"metadata": metadata})

        in_parallel(patch, [*self._list(job).values()])

    def stop(self, job: Job, *, force: bool) -> None:
        """Lowering a pod's deadline stops it gracefully but, unlike deletion, keeps its log."""

        replicas = {names.pod_name(job, role, n): f"{role}-{n}" for role, n in job.members()}

        def delete(pod: Manifest, options: Manifest) -> None:
            replica = replicas.get(pod["metadata"]["name"])
            if replica and states.has_readable_log(pod):
                self._logs.before_deletion(self._api, log_copy(self._context, job, replica))
            elif replica and not states.has_started(pod):
                _note_never_ran(job, replica)
            self._request("DELETE", pod, options)

        def stop(pod: Manifest) -> None:
            metadata = pod["metadata"]
            if states.silent_since(pod) is not None:
                # Until then it may come back, and be stopped with its log and its outputs.
                due = force or lost_nodes.is_overdue(pod, attempt.clocks.now(), self._lost_after)
                if due and "deletionTimestamp" not in metadata:
                    delete(pod, {"gracePeriodSeconds": 1} if force else {})
                return
            # Reports lag, so one that its node is starting may already have printed something.
            spared = states.has_started(pod) or (states.is_starting(pod) and patient)
            stopped = states.is_ending(pod)
            if job.spec.warn_signal and spared and not (job.interrupted or stopped):
                self._skip_warning(job, pod)
            if self._outputs_come_first(job, replicas.get(metadata["name"]), pod, spared, force):
                return
            if "deletionTimestamp" in metadata or (stopped and spared):
                return  # the kubelet does not shorten a grace period that has begun
            if spared and not force:
                # With the version, a pod that has just exited by itself is not marked.
                marked = {
                    "annotations": {names.STOPPED: "true"},
                    "resourceVersion": metadata["resourceVersion"],
                }
                try:
                    patch = {"metadata": marked, "spec": {"activeDeadlineSeconds": 1}}
                    self._request("PATCH", pod, patch)
                except ApiError:  # a quota on pods with deadlines, or a webhook
                    delete(pod, {})
            else:
                # Never 0, which removes the object without waiting for its processes.
                delete(pod, {"gracePeriodSeconds": 1})

        self.observe(job)  # first, so that every log has its follower
        attempt = self._attempt(job)
        if attempt.stopping is None:
            if not (began := attempt_folder(job) / "stopping").exists():
                with contextlib.suppress(OSError):  # a full disk must not keep a job running
                    write(began, attempt.clocks.now())
            attempt.stopping = time.monotonic()
        patient = not force and time.monotonic() - attempt.stopping < _REPORT_LAG_SECONDS
        in_parallel(stop, [pod for pod in self._pods(job).values() if not states.is_gone(pod)])

    def _skip_warning(self, job: Job, pod: Manifest) -> None:
        """The supervisor takes any other TERM for an eviction. A needless warning stops no stop."""
        name, told = pod["metadata"]["name"], self._attempt(job).told
        if name in told or states.has_exited(pod) or states.is_initializing(pod):
            return
        if states.has_started(pod):  # until then its container may not be there to tell
            told.add(name)
            if not states.has_readable_log(pod):
                return
        with contextlib.suppress(OarlockError):
            Container(self._api, name, names.MAIN, _TELL_SECONDS).sh(PLAIN_STOP)

    def _outputs_come_first(
        self, job: Job, replica: str | None, pod: Manifest, spared: bool, force: bool
    ) -> bool:
        if replica is None:
            return False
        if not states.has_started(pod):  # its command may be running, and not yet reported
            return spared and states.is_supervised(pod) and not states.is_initializing(pod)
        if states.has_exited(pod) and replica not in self._attempt(job).final:
            return True  # it has only just exited, and that is saved first
        return self._transfers.stop(job, replica, pod, force=force)

    def forget(self, job: Job) -> None:
        """The attempt is over; end the copies of pods that vanished."""
        for role, index in job.members():
            copy = log_copy(self._context, job, f"{role}-{index}")
            if (copy.folder / "started").exists():
                self._logs.finish(self._api, copy)
        self._transfers.forget(job)
        self._attempts.pop(names.attempt_name(job), None)

    def _request(self, method: str, pod: Manifest, body: Manifest) -> None:
        path = self._api.path(names.POD, pod["metadata"]["name"])
        try:
            self._api.request(method, path, body, missing_ok=True, accept=METADATA_ONLY)
        except ApiError as error:
            if error.status != 409:  # it has changed, and its event will bring us back
                raise

    def _list(self, job: Job) -> dict[str, Manifest]:
        query = {"labelSelector": names.selector(attempt_labels(self._context.home_id, job))}
        return {pod["metadata"]["name"]: pod for pod in self._api.list(names.POD, query)[0]}

    def _pods(self, job: Job) -> Mapping[str, Manifest]:
        """From the cache, except that only the API server itself can say that a pod is gone."""
        watching = self._watching()
        if watching is None:
            return self._list(job)
        attempt, expected = self._attempt(job), {names.pod_name(job, *m) for m in job.members()}
        pods = {
            name: pod
            for name, pod in watching[0].objects(job.id).items()
            if name in expected and not states.is_held(pod)
        }
        if not (attempt_folder(job) / "created").exists() and not job.launched:
            return pods
        if not expected - pods.keys() <= attempt.absent:
            pods = self._list(job)
            if job.launched:
                attempt.absent = expected - pods.keys()
        return pods

    def _attempt(self, job: Job) -> _Attempt:
        key = names.attempt_name(job)
        if key not in self._attempts:
            saved = {path.parent.name: read(path) for path in attempt_folder(job).glob("*/state")}
            self._attempts[key] = _Attempt(
                Clocks(lambda: self._api.clock_offset),
                Starts(self._api, self._options.start_timeout),
                # After a power cut one may be empty, and its pod is asked again.
                {name: ReplicaState(**state) for name, state in saved.items() if state},
            )
        return self._attempts[key]

    def _state(self, job: Job, pod: Manifest, role: str, index: int) -> ReplicaState:
        attempt = self._attempt(job)
        attempt.clocks.learn(pod)
        # After an outage, a node may report an exit only once the host has begun to stop it.
        stopping = read(attempt_folder(job) / "stopping") if states.has_exited(pod) else None
        first = stopping is not None and attempt.clocks.ended_before(pod, stopping)
        state = attempt.clocks.on_host(states.replica_state(pod, role, index, ended_first=first))
        if state.disrupted and not job.launched and not states.has_started(pod):
            return ReplicaState(role=role, index=index, live=state.live)  # a gang rolled back
        if state.status == "running" and states.silent_since(pod) is not None:
            limit = f"it counts as lost after {self._lost_after:g}s"
            return replace(state, reason=f"its node {state.node} is silent; {limit}")
        return attempt.starts.judge(pod, state)
