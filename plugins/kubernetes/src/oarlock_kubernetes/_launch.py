"""Creates an attempt's objects: its Service, what its pods mount, and then all pods or none."""

import base64
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from oarlock import Job, Manifest, OarlockError, Pod, Resources, UnavailableError
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _ports as ports
from oarlock_kubernetes import _quotas as quotas
from oarlock_kubernetes import _records as records
from oarlock_kubernetes._admission import Admission, split_by_kueue
from oarlock_kubernetes._api import METADATA_ONLY, Api, ApiError
from oarlock_kubernetes._manifests import Manifests
from oarlock_kubernetes._quotas import quota_refusal as quota_refusal
from oarlock_kubernetes._records import attempt_folder

_CHUNK_BYTES = 900 << 10  # a ConfigMap holds 1 MiB
_CODE_BYTES = "oarlock/code-bytes"
_HAS_SECRET = "has-secret"
_THREADS = 8
_MAX_PAUSE = 30.0
_PORTS_LOCK = threading.Lock()  # runtimes with different options may share a namespace
_Item = TypeVar("_Item")


def in_parallel(action: Callable[[_Item], object], items: Sequence[_Item]) -> None:
    """After the first error nothing new begins, and it is raised once the rest have ended."""
    if len(items) < 2:
        for item in items:
            action(item)
        return
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for _ in pool.map(action, items):
            pass
    finally:
        pool.shutdown(cancel_futures=True)


def needs_secret(job: Job, pods: Sequence[Pod]) -> bool:
    return any(pod.mentions(job.placeholder("secret")) for pod in pods)


class _CodeBudgetError(UnavailableError):
    pass


class Launcher:
    """`created` is told of each new pod, and `secret` gives an attempt's secret."""

    def __init__(
        self,
        api: Api,
        code_budget: int,
        created: Callable[[Manifest], None],
        secret: Callable[[Job], str],
    ) -> None:
        self._api = api
        self._code_budget = code_budget
        self._created = created
        self._secret = secret
        self._budget_lock = threading.Lock()
        self._uploaded: dict[str, int] = {}
        # By attempt: when to try again, the pause before then, and what was in the way.
        self._refused: dict[str, tuple[float, float, str]] = {}

    def create_owner(self, job: Job, manifests: Manifests, wanted: ports.Ports) -> Manifest:
        """It reads first, because a write that gets no answer may still have been made."""
        if records.read(records.reached(job)) is None:
            records.write(records.reached(job), False)
        try:
            path = self._api.path(names.CONFIG_MAP, names.attempt_name(job))
            found = self._api.request("GET", path, missing_ok=True, accept=METADATA_ONLY)
            records.write(records.reached(job), True)
            owner = dict(found or self._api.create(names.CONFIG_MAP, manifests.owner(), brief=True))
            if not wanted.count or ports.recorded(owner):
                return owner
            with _PORTS_LOCK:
                annotations = wanted.annotations(wanted.choose(self._owners()))
                patch = {"metadata": {"annotations": annotations}}
                return dict(self._api.request("PATCH", path, patch))
        except ApiError as error:
            raise self._refusal(job, error) from None

    def _owners(self) -> list[Manifest]:
        """Of every home's attempts in the namespace."""
        query = {"labelSelector": f"{names.PART_LABEL}=owner"}
        return self._api.list(names.CONFIG_MAP, query)[0]

    def launch(
        self, job: Job, manifests: Manifests, pods: Sequence[Pod], admission: Admission
    ) -> None:
        # A pod that was created and has since been deleted must not be created again.
        record, done = attempt_folder(job) / "created", records.created(job)
        record.parent.mkdir(parents=True, exist_ok=True)
        new = [pod for pod in pods if pod.name not in done]
        if not new:
            return
        try:
            # First, so that the pods' names resolve from their first moment.
            self._api.create(names.SERVICE, manifests.service(), brief=True)
            self.create_files(job, manifests, pods)
            chunks = self.upload(job, manifests)
            with record.open("ab", buffering=0) as created:

                def create(pod: Pod) -> None:
                    manifest = manifests.pod(pod, chunks)
                    made = self._create_pod(manifest, admission, job.sizes[pod.role])
                    if made["metadata"].get("deletionTimestamp"):
                        raise self._still_terminating(job)
                    created.write(f"{pod.name}\n".encode())
                    self._created(made)
                    if len(pods) > 1 and (why := split_by_kueue(made)):
                        raise OarlockError(why)

                # The first meets the namespace's refusals alone, and the others learn from it.
                create(new[0])
                # Every pod waits for the last one's name, so none begins before all exist.
                in_parallel(create, new[1:-1])
                in_parallel(create, new[1:][-1:])
        except (ApiError, _CodeBudgetError) as error:
            refusal = self._refusal(job, error)
            if isinstance(refusal, UnavailableError):
                # Half a gang would hold quota that others could use.
                record.unlink(missing_ok=True)
                self._delete_pods(manifests.labels)
            raise refusal from None

    def _create_pod(self, manifest: Manifest, admission: Admission, copies: int) -> Manifest:
        try:
            return admission.send(manifest, partial(self._api.create, names.POD, brief=True))
        except ApiError as error:
            if why := quotas.too_large(error, copies):
                raise ApiError(error.status, f"{error} ({why}, so that must be raised)") from None
            raise

    def create_files(self, job: Job, manifests: Manifests, pods: Sequence[Pod]) -> None:
        """The pods' ConfigMaps, and the attempt's Secret if a pod needs it."""
        if needs_secret(job, pods):
            attempt_folder(job).mkdir(parents=True, exist_ok=True)
            (attempt_folder(job) / _HAS_SECRET).touch()
            try:
                secret = manifests.secret(pods, self._secret(job))
                self._api.create(names.SECRET, secret, brief=True)
            except ApiError as error:
                if error.status != 403 or quota_refusal(error):
                    raise
                needed = "this job needs permission to create, get and delete secrets"
                raise ApiError(403, f"{needed}; apply the plugin's rbac.yaml ({error})") from None
        create = partial(self._api.create, names.CONFIG_MAP, brief=True)
        in_parallel(create, manifests.files(pods))

    def delete_secret(self, job: Job) -> None:
        """Other jobs make no request, so they need no permission."""
        if not (attempt_folder(job) / _HAS_SECRET).exists():
            return
        try:
            path = self._api.path(names.SECRET, names.attempt_name(job))
            self._api.request("DELETE", path, missing_ok=True)
        except ApiError as error:
            if error.status != 403:  # it was never created, or it goes with its owner
                raise

    def remove_ended_pods(self, labels: dict[str, str]) -> None:
        """For an attempt of which nothing runs, so there is nothing to wait for."""
        query = {"labelSelector": names.selector(labels)}
        self._api.request("DELETE", self._api.path(names.POD), {"gracePeriodSeconds": 0}, query)

    def _delete_pods(self, labels: dict[str, str]) -> None:
        """Pods that have ended go at once, even those that an earlier deletion gave time."""
        path, query = self._api.path(names.POD), {"labelSelector": names.selector(labels)}
        ended = ",".join(f"status.phase!={phase}" for phase in ("Pending", "Running", "Unknown"))
        self._api.request("DELETE", path, query=query)
        self._api.request(
            "DELETE", path, {"gracePeriodSeconds": 0}, query | {"fieldSelector": ended}
        )

    def forget(self, job: Job) -> None:
        for table in (self._refused, self._uploaded):
            table.pop(names.attempt_name(job), None)

    def wait_turn(self, job: Job) -> None:
        """Raises, without a request, while a refused attempt should not yet try again."""
        until, _, why = self._refused.get(names.attempt_name(job), (0.0, 0.0, ""))
        if time.monotonic() < until:
            raise UnavailableError(why)

    def _still_terminating(self, job: Job) -> UnavailableError:
        """That can take long, so the job goes on saying why its gang was refused."""
        waiting = "waiting for the pods of a refused gang to go"
        _, _, why = self._refused.get(names.attempt_name(job), (0.0, 0.0, ""))
        return UnavailableError(f"{why}; {waiting}" if why else waiting)

    def _refusal(self, job: Job, error: OarlockError) -> OarlockError:
        """A full quota or budget is waited out, with growing pauses. Other refusals are final."""
        if isinstance(error, _CodeBudgetError):
            why = str(error)
        elif quota := quota_refusal(error):
            why = quota
        elif isinstance(error, ApiError) and error.status == 409:  # a race over the quota's count
            return UnavailableError(str(error))
        else:
            return OarlockError(f"the cluster refused it: {error}")
        key = names.attempt_name(job)
        pause = min(_MAX_PAUSE, 2 * self._refused.get(key, (0.0, 1.0, ""))[1])
        self._refused[key] = (time.monotonic() + pause, pause, why)
        return UnavailableError(why)

    def upload(self, job: Job, manifests: Manifests) -> int:
        """Returns the number of chunks."""
        if job.snapshot is None:
            return 0
        if chunks := self._uploaded.get(names.attempt_name(job)):
            return chunks
        code = job.snapshot.read_bytes()
        self._book(job, len(code))

        def send(number: int) -> None:
            data = code[number * _CHUNK_BYTES : (number + 1) * _CHUNK_BYTES]
            chunk = manifests.chunk(number, base64.b64encode(data).decode())
            self._api.create(names.CONFIG_MAP, chunk, brief=True)

        chunks = math.ceil(len(code) / _CHUNK_BYTES)
        in_parallel(send, range(chunks))
        self._uploaded[names.attempt_name(job)] = chunks
        return chunks

    def _book(self, job: Job, size: int) -> None:
        """Each owner says how much code it has, so the total needs no chunk to be read."""
        name = names.attempt_name(job)
        with self._budget_lock:
            booked = {
                owner["metadata"]["name"]: int(
                    owner["metadata"].get("annotations", {}).get(_CODE_BYTES, 0)
                )
                for owner in self._owners()
            }
            if booked.get(name):
                return
            free = max(0, self._code_budget - sum(booked.values()))
            if size > free and any(booked.values()):
                needed, left = (str(Resources(memory=n)).split()[1] for n in (size, free))
                raise _CodeBudgetError(
                    f"its code needs {needed}, and {left} of the code_budget is free"
                )
            patch = {"metadata": {"annotations": {_CODE_BYTES: str(size)}}}
            self._api.request("PATCH", self._api.path(names.CONFIG_MAP, name), patch)
