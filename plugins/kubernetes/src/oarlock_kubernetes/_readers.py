"""Short-lived pods that mount finished jobs' folders on a volume claim, to copy from them."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from oarlock import Job, Manifest, OarlockError, UnavailableError
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _output_scripts as scripts
from oarlock_kubernetes import _quotas as quotas
from oarlock_kubernetes import _records as records
from oarlock_kubernetes import _states as states
from oarlock_kubernetes._admission import Admission
from oarlock_kubernetes._api import Api, ApiError
from oarlock_kubernetes._exec import Container
from oarlock_kubernetes._options import KubernetesOptions
from oarlock_kubernetes._output_pods import literal
from oarlock_kubernetes._settling import NO_GPUS

_TOUCH_SECONDS = 10.0
_ABANDONED_SECONDS = 45
_MAX_START_SECONDS = 120.0
_MAX_FOLDERS = 200
# It goes where the job's pods could, and reads as their user.
_POD_KEYS = (
    *("securityContext", "imagePullSecrets", "serviceAccountName"),
    *("nodeSelector", "tolerations"),
)


@dataclass
class _Reader:
    """`folders` has where each of the claim's folders is mounted."""

    container: Container
    claim: str
    folders: Mapping[str, str]
    users: int = 0
    used: bool = True


class Readers:
    """A reader is deleted once it is idle. If this process is killed, it ends by itself."""

    def __init__(self, api: Api, labels: Mapping[str, str], options: KubernetesOptions) -> None:
        self._options = options
        self._api = api
        self._labels = {**labels, names.PART_LABEL: "reader"}
        self._start_timeout = min(options.start_timeout, _MAX_START_SECONDS)
        self._lock = threading.Lock()
        self._starting = threading.Lock()
        self._readers: list[_Reader] = []
        self._pods: set[str] = set()
        atexit.register(self.close)

    @contextlib.contextmanager
    def reading(self, job: Job, claim: str, like: Manifest) -> Iterator[tuple[Container, str]]:
        """A container, and where it has the job's folder. `like` is the spec of a job's pod."""
        folder = job.output_of or job.id
        if (reader := self._take(claim, folder)) is None:
            with self._starting:
                reader = self._take(claim, folder) or self._start(job, claim, like)
        try:
            yield reader.container, reader.folders[folder]
        except UnavailableError:
            reader.folders = {}  # it may have gone, so the next use starts another
            raise
        finally:
            with self._lock:
                reader.users, reader.used = reader.users - 1, True

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            self._readers.clear()
        for name in [*self._pods]:
            self._delete(name)

    def _take(self, claim: str, folder: str) -> _Reader | None:
        with self._lock:
            for reader in self._readers:
                if reader.claim == claim and folder in reader.folders:
                    reader.users += 1
                    return reader
        return None

    def _start(self, job: Job, claim: str, like: Manifest) -> _Reader:
        delete_ended(self._api, self._labels)
        name, folders = f"{job.id}-reader-{os.urandom(3).hex()}", _folders(job, claim)
        self._pods.add(name)
        try:
            manifest = _manifest(name, self._labels, claim, folders, like)
            self._create(manifest, Admission(self._options, job.spec))
            self._await(name, claim)
        except BaseException:
            self._delete(name)
            raise
        reader = _Reader(Container(self._api, name, names.MAIN), claim, folders, users=1)
        with self._lock:
            self._readers.append(reader)
        threading.Thread(target=self._keep_alive, args=(reader,), daemon=True).start()
        return reader

    def _create(self, manifest: Manifest, admission: Admission) -> None:
        create = partial(self._api.create, names.POD, brief=True)
        try:
            try:
                admission.send(manifest, create)
            except ApiError as error:
                if "violates PodSecurity" not in str(error):
                    raise
                admission.send(_unprivileged(manifest), create)
        except ApiError as error:
            kind = UnavailableError if quotas.quota_refusal(error) else OarlockError
            raise kind(f"the cluster refused a pod to read the claim: {error}") from None

    def _await(self, name: str, claim: str) -> None:
        deadline, pause = time.monotonic() + self._start_timeout, 0.1
        while True:
            pod = self._api.request("GET", self._api.path(names.POD, name))
            state = states.replica_state(pod, "reader", 0)
            if state.status == "running":
                return
            why = f"a pod to read the claim {claim} did not start: {state.reason}"
            if state.status != "pending" or "not found" in state.reason:
                raise OarlockError(why)
            if time.monotonic() > deadline:
                raise UnavailableError(why)
            time.sleep(pause := min(1.0, pause * 1.2))

    def _keep_alive(self, reader: _Reader) -> None:
        while True:
            time.sleep(_TOUCH_SECONDS)
            with self._lock:
                if reader not in self._readers:
                    return
                if not (reader.users or reader.used):
                    self._readers.remove(reader)
                    break
                reader.used = False
            with contextlib.suppress(OarlockError):
                reader.container.sh(scripts.TOUCH)
        self._delete(reader.container.pod)

    def _delete(self, name: str) -> None:
        self._pods.discard(name)
        with contextlib.suppress(OarlockError):  # it ends by itself
            path = self._api.path(names.POD, name)
            self._api.request("DELETE", path, {"gracePeriodSeconds": 0}, missing_ok=True)


def delete_ended(api: Api, labels: Mapping[str, str]) -> None:
    """Readers and rescued pods that ended by themselves. They hold nothing but their names."""
    ours = f"{names.HOME_LABEL}={labels[names.HOME_LABEL]},{names.PART_LABEL} in (reader,rescue)"
    ended = ",".join(f"status.phase!={phase}" for phase in ("Pending", "Running", "Unknown"))
    api.request(
        "DELETE", api.path(names.POD), query={"labelSelector": ours, "fieldSelector": ended}
    )


def _folders(job: Job, claim: str) -> dict[str, str]:
    """The job's own, and those of the next points of its sweep, which are about to be read."""
    own = job.output_of or job.id
    if job.point is None:
        return {own: names.OUTPUT_DIR}
    sweep, first = job.point.sweep, job.point.index
    found = filter(None, map(records.read, job.folder.parent.glob("*/claim")))
    points = [one for one in found if (one.get("sweep"), one["claim"]) == (sweep, claim)]
    points.sort(key=lambda one: (one["index"] < first, one["index"]))
    folders = [own, *(one["folder"] for one in points[:_MAX_FOLDERS])]
    return {folder: f"/oarlock/points/{folder}" for folder in folders}


def _manifest(
    name: str, labels: Mapping[str, str], claim: str, folders: Mapping[str, str], like: Manifest
) -> Manifest:
    main = like["containers"][0]
    mounts = [
        {"name": "claim", "mountPath": path, "subPath": folder, "readOnly": True}
        for folder, path in folders.items()
    ]
    container = {
        **{
            key: main[key] for key in ("image", "imagePullPolicy", "securityContext") if key in main
        },
        "name": names.MAIN,
        "env": [NO_GPUS],
        "command": ["/bin/sh", "-c", literal(scripts.READER), "oarlock", str(_ABANDONED_SECONDS)],
        "resources": {key: {"cpu": "0", "memory": "0"} for key in ("requests", "limits")},
        "volumeMounts": [*mounts, {"name": "state", "mountPath": names.STATE_DIR}],
    }
    spec = {
        **{key: like[key] for key in _POD_KEYS if key in like},
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [
            {"name": "claim", "persistentVolumeClaim": {"claimName": claim}},
            {"name": "state", "emptyDir": {}},
        ],
    }
    metadata = {
        "name": name,
        "labels": {**names.MESH_LABELS, **labels},
        "annotations": names.MESH_ANNOTATIONS,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _unprivileged(manifest: Manifest) -> Manifest:
    """For a namespace that has become too strict for the job's own securityContext."""
    spec, container = manifest["spec"], manifest["spec"]["containers"][0]
    given = spec.get("securityContext", {}) | container.get("securityContext", {})
    keys = ("runAsUser", "runAsGroup", "fsGroup", "supplementalGroups")
    identity = {key: given[key] for key in keys if given.get(key)}
    containers = [{**container, "securityContext": {}}]
    return {**manifest, "spec": {**spec, "securityContext": identity, "containers": containers}}
