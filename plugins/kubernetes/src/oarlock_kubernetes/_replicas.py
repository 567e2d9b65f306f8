"""Observes, relabels and stops an attempt's pods."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace

from oarlock import Job, Manifest, OarlockError, ReplicaState, RuntimeContext
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _states as states
from oarlock_kubernetes._api import METADATA_ONLY, Api, ApiError
from oarlock_kubernetes._exec import Container
from oarlock_kubernetes._followers import LogCopier
from oarlock_kubernetes._informer import Informer
from oarlock_kubernetes._inside_pods import stdin_of
from oarlock_kubernetes._inside_scripts import PLAIN_STOP
from oarlock_kubernetes._launch import in_parallel
from oarlock_kubernetes._logs import LogCopy
from oarlock_kubernetes._manifests import USER_KEYS, attempt_labels, user_keys, user_metadata
from oarlock_kubernetes._options import KubernetesOptions
from oarlock_kubernetes._records import attempt_folder, never_ran, save_notes, save_usage, write
from oarlock_kubernetes._transfers import Transfers

_SANDBOX_SECONDS = 5.0
_EVENT_SECONDS = 30.0
_REPORT_LAG_SECONDS = 5.0
_TELL_SECONDS = 5.0
_SANDBOX_FAILURES = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")


def log_copy(context: RuntimeContext, job: Job, replica: str) -> LogCopy:
    role, _, index = replica.rpartition("-")
    pod = names.pod_name(job, role, int(index))
    return LogCopy(attempt_folder(job) / replica, pod, context.log_max_size)


def _note_never_ran(job: Job, replica: str) -> None:
    """So that its absence is not taken for a loss of outputs."""
    if not (marker := never_ran(job, replica)).exists():
        write(marker, True)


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
        self._start_timeout = options.start_timeout
        self._logs = logs
        self._transfers = transfers
        self._watching = watching
        # By attempt: pods confirmed absent, replicas' final states, and since when pods are stuck.
        self._absent: dict[str, set[str]] = {}
        self._final: dict[str, dict[str, ReplicaState]] = {}
        self._stuck: dict[str, dict[str, float]] = {}
        self._events: dict[str, tuple[float, str, str]] = {}
        self._stopping: dict[str, float] = {}
        self._told: dict[str, set[str]] = {}

    def observe(self, job: Job) -> list[ReplicaState]:
        pods, watching = self._pods(job), self._watching()
        final, found, ended = self._final_states(job), [], []
        for role, index in job.members():
            name, pod = f"{role}-{index}", pods.get(names.pod_name(job, role, index))
            live = pod is not None and not states.is_gone(pod)
            unsent = self._transfers.tend(job, name, pod) if pod else ""
            if name in final:
                found.append(replace(final[name], live=live))
            elif pod is not None:
                state = self._state(job, pod, role, index)
                if unsent and state.status == "pending":
                    reason = f"could not be sent its files: {unsent}"
                    state = replace(state, status="failed", reason=reason)
                found.append(state)
                if states.has_started(pod) and states.has_exited(pod):
                    ended.append(state)
                elif states.has_started(pod):
                    copy = log_copy(self._context, job, name)
                    # A terminal's log is written by the `run -i` that is attached to it.
                    until = watching[1] if watching and stdin_of(job, name) != "terminal" else None
                    self._logs.follow(self._api, copy, until)
                elif job.launched and (not live or states.is_ending(pod)):
                    _note_never_ran(job, name)

        def save(state: ReplicaState) -> None:
            copy = log_copy(self._context, job, state.name)
            self._logs.finish(self._api, copy)
            pod = pods[names.pod_name(job, state.role, state.index)]
            save_notes(copy.folder, states.output_notes(pod))
            save_usage(copy.folder, states.usage(pod))
            if report := states.report(pod):
                (copy.folder / "report").write_text(report, "utf-8")
            partial = copy.folder / "state.partial"
            partial.write_text(json.dumps(asdict(state)))
            partial.rename(copy.folder / "state")
            final[state.name] = state

        # Saved at first sight, so that an exit and its reason outlast the pod.
        in_parallel(save, ended)
        return found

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

        since = self._stopping.setdefault(names.attempt_name(job), time.monotonic())
        patient = not force and time.monotonic() - since < _REPORT_LAG_SECONDS
        self.observe(job)  # first, so that every log has its follower
        in_parallel(stop, [pod for pod in self._pods(job).values() if not states.is_gone(pod)])

    def _skip_warning(self, job: Job, pod: Manifest) -> None:
        """The supervisor takes any other TERM for an eviction. A needless warning stops no stop."""
        name, told = pod["metadata"]["name"], self._told.setdefault(names.attempt_name(job), set())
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
        if states.has_exited(pod) and replica not in self._final_states(job):
            return True  # it has only just exited, and that is saved first
        return self._transfers.stop(job, replica, pod, force=force)

    def forget(self, job: Job) -> None:
        """The attempt is over; end the copies of pods that vanished."""
        for role, index in job.members():
            copy = log_copy(self._context, job, f"{role}-{index}")
            if (copy.folder / "started").exists():
                self._logs.finish(self._api, copy)
        self._transfers.forget(job)
        tables = (self._absent, self._final, self._stuck, self._events, self._stopping, self._told)
        for table in tables:
            table.pop(names.attempt_name(job), None)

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
        key, expected = names.attempt_name(job), {names.pod_name(job, *m) for m in job.members()}
        pods = {
            name: pod
            for name, pod in watching[0].objects(job.id).items()
            if name in expected and not states.is_held(pod)
        }
        if not (attempt_folder(job) / "created").exists() and not job.launched:
            return pods
        if not expected - pods.keys() <= self._absent.get(key, set()):
            pods = self._list(job)
            if job.launched:
                self._absent[key] = expected - pods.keys()
        return pods

    def _final_states(self, job: Job) -> dict[str, ReplicaState]:
        key = names.attempt_name(job)
        if key not in self._final:
            saved = {}
            for path in attempt_folder(job).glob("*/state"):
                with contextlib.suppress(ValueError):  # a power cut; the pod is asked again
                    saved[path.parent.name] = ReplicaState(**json.loads(path.read_text()))
            self._final[key] = saved
        return self._final[key]

    def _state(self, job: Job, pod: Manifest, role: str, index: int) -> ReplicaState:
        state = states.replica_state(pod, role, index)
        if state.disrupted and not job.launched and not states.has_started(pod):
            return ReplicaState(role=role, index=index, live=state.live)  # a gang rolled back
        stuck = self._stuck.setdefault(names.attempt_name(job), {})
        obstacle = states.obstacle(pod) if state.status == "pending" else None
        if not obstacle and state.status == "pending" and states.lacks_sandbox(pod):
            obstacle = self._sandbox_obstacle(job, pod, state)
        if obstacle is None:
            if state.reason != states.STARTING:  # which it also says between two pulls
                stuck.pop(state.name, None)
            return state
        waited = time.monotonic() - stuck.setdefault(state.name, time.monotonic())
        failed = obstacle[1] or waited >= self._start_timeout
        return replace(state, status="failed" if failed else "pending", reason=obstacle[0])

    def _sandbox_obstacle(
        self, job: Job, pod: Manifest, state: ReplicaState
    ) -> tuple[str, bool] | None:
        """Only events say that a volume cannot be mounted. They are read seldom, for one pod."""
        key, uid = names.attempt_name(job), pod["metadata"]["uid"]
        if time.time() - (state.started_at or time.time()) < _SANDBOX_SECONDS:
            return None
        read_at, about, said = self._events.get(key, (-_EVENT_SECONDS, "", ""))
        if time.monotonic() - read_at >= _EVENT_SECONDS:
            about, said = uid, ""
            with contextlib.suppress(ApiError):  # reading events may not be permitted
                events, _ = self._api.list(
                    names.EVENT, {"fieldSelector": f"involvedObject.uid={uid}"}
                )
                last = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
                said = last["message"][:300] if last.get("reason") in _SANDBOX_FAILURES else ""
            self._events[key] = (time.monotonic(), about, said)
        return (f"cannot be set up: {said}", False) if said and about == uid else None
