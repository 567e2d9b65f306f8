"""Asks the API server whether it would take a job's objects, for `submit` and `doctor`."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from oarlock import Check, InputError, Job, JobSpec, Manifest, Pod, UnavailableError
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _pod_security as pod_security
from oarlock_kubernetes import _quotas as quotas
from oarlock_kubernetes._admission import Admission, dry_run, role_of, split_by_kueue
from oarlock_kubernetes._api import Api, ApiError
from oarlock_kubernetes._manifests import Manifests
from oarlock_kubernetes._options import KubernetesOptions

# The real owner does not exist yet, and some policies refuse a pod that has none.
_NO_UID = "00000000-0000-0000-0000-000000000000"
_CORE_KINDS = ("ConfigMap", "Service", "Secret")
# Jobs that are submitted together, and differ in nothing that matters, are checked once.
_REMEMBERED_SECONDS = 5.0
_NO_IMAGE = "oarlock-doctor"
# A namespace that is only moments old, and Volcano's webhook before the gang has its PodGroup.
_PASSING = ('serviceaccount "default" not found', "failed to get PodGroup")


@dataclass
class _Outcome:
    """`changes` says what pods were given. `full` and `split` are the quota's and Kueue's."""

    changes: list[str] = field(default_factory=list)
    refusal: str | None = None
    full: str | None = None
    split: str | None = None


class _Trial:
    """A dry run of one object of each kind, and of one pod of each role."""

    def __init__(self, api: Api, options: KubernetesOptions, job: Job) -> None:
        self._api, self._job = api, job
        self._admission = Admission(options, job.spec)
        self._outcome = _Outcome()

    def run(self, objects: Sequence[Manifest]) -> _Outcome:
        outcome, sizes = self._outcome, self._job.sizes
        counts = {names.label_value(role): size for role, size in sizes.items()}
        others = [one for one in objects if one.get("kind") in _CORE_KINDS]
        for manifest in {one["kind"]: one for one in others}.values():
            try:
                dry_run(self._api, manifest)
            except ApiError as error:
                self._note(error, manifest["kind"], 1)
        samples = {role_of(pod): pod for pod in reversed([*self._pods(objects)])}
        gang = [
            (self._admit(pod, count), count)
            for role, count in counts.items()
            if not outcome.refusal and (pod := samples.get(role))
        ]
        if gang and not outcome.refusal:
            outcome.refusal = self._too_large(gang, others)
        return outcome

    def _pods(self, objects: Sequence[Manifest]) -> Iterator[Manifest]:
        """Those that Oarlock would make, or that an operator would from its templates."""
        name = names.attempt_name(self._job)
        owner = names.owner_reference({"metadata": {"name": name, "uid": _NO_UID}})
        for one in objects:
            for pod in [one] if one.get("kind") == "Pod" else _templates(one):
                metadata = {"name": name, **pod["metadata"], "ownerReferences": [owner]}
                yield {**pod, "apiVersion": "v1", "kind": "Pod", "metadata": metadata}

    def _admit(self, pod: Manifest, count: int) -> Manifest:
        """With the namespace's defaults, unless it is refused."""
        try:
            admitted = self._admission.dry_run(self._api, pod)
            self._outcome.split = self._outcome.split or split_by_kueue(admitted)
        except ApiError as error:
            self._note(error, "Pod", count)
            admitted = self._admission.fitted(pod)
        self._outcome.changes += _changes(pod, self._admission.fitted(pod))
        return {**self._admission.fitted(pod), "spec": admitted["spec"]}

    def _note(self, error: ApiError, kind: str, copies: int) -> None:
        outcome = self._outcome
        if full := quotas.quota_refusal(error):
            outcome.full = full
            outcome.refusal = outcome.refusal or quotas.too_large(error, copies)
        elif error.status != 409 and not any(words in str(error) for words in _PASSING):
            denied = error.status == 403 and "cannot create resource" in str(error)
            verbs = "create, get and delete" if kind == "Secret" else "create"
            needed = f"this job needs permission to {verbs} {kind.lower()}s"
            why = f"{needed}; apply the plugin's rbac.yaml ({error})" if denied else str(error)
            outcome.refusal = outcome.refusal or why

    def _too_large(self, gang: list[tuple[Manifest, int]], others: list[Manifest]) -> str | None:
        specs = [(pod["spec"], count) for pod, count in gang]
        if sum(count for _, count in gang) == 1:
            return None
        try:
            path = f"{self._api.path(names.POD).removesuffix('pods')}resourcequotas"
            return quotas.too_large_for(self._api.request("GET", path)["items"], specs, others)
        except ApiError:
            if not any(c.get("resources") for spec, _ in specs for c in spec["containers"]):
                return None
        try:  # they may not be read, but a refusal quotes them
            dry_run(self._api, {**gang[0][0], "spec": quotas.as_one_pod(specs)})
        except ApiError as error:
            return quotas.too_large(error, 1)
        return None


def _templates(resource: Manifest) -> Iterator[Manifest]:
    for key, roles in resource.get("spec", {}).items():
        if key.endswith("ReplicaSpecs"):
            yield from (role["template"] for role in roles.values())


def _changes(pod: Manifest, fitted: Manifest) -> Iterator[str]:
    """Those that the job's command could notice."""
    old, new = (one["spec"]["containers"][0] for one in (pod, fitted))
    if pod_security.chooses_user(pod["spec"]) and not pod_security.chooses_user(fitted["spec"]):
        yield (
            f"the namespace forbids root, so pods run as user {pod_security.NOBODY}; "
            "a securityContext in pod_patch chooses another"
        )
    asked = old["resources"]
    given = [
        f"{key}.{name}={amount}"
        for key in ("requests", "limits")
        for name, amount in new["resources"].get(key, {}).items()
        # A limit that equals the job's own request is no surprise.
        if amount not in (asked.get(key, {}).get(name), asked.get("requests", {}).get(name))
    ]
    if given:
        yield (
            f"the namespace demands amounts that {role_of(pod)} does not ask for, so it gets "
            f"{', '.join(given)}; its resources choose others"
        )


class Checker:
    """Checks jobs as they are submitted. `api` should give up soon."""

    def __init__(self, api: Api, options: KubernetesOptions) -> None:
        self._api, self._options = api, options
        self._passed: dict[str, tuple[float, list[str]]] = {}
        self._unreachable_until = 0.0

    def check(self, job: Job, objects: Sequence[Manifest], *, handed_off: bool) -> list[str]:
        shape, now = _shape(job), time.monotonic()
        self._passed = {key: one for key, one in [*self._passed.items()] if one[0] > now}
        if known := self._passed.get(shape):
            return known[1]
        if now < self._unreachable_until:
            return []
        try:
            outcome = _Trial(self._api, self._options, job).run(objects)
        except UnavailableError:  # the job waits, and its status says why
            self._unreachable_until = time.monotonic() + _REMEMBERED_SECONDS
            return []
        warnings = [*dict.fromkeys(outcome.changes)]
        # Kueue admits an operator's job whole.
        is_gang = not handed_off and sum(role.bounds[1] for role in job.spec.roles.values()) > 1
        if why := outcome.refusal or (is_gang and outcome.split):
            context = f" ({'; '.join(warnings)})" if warnings and outcome.refusal else ""
            raise InputError(f"namespace {self._api.target.namespace} refuses it: {why}{context}")
        self._passed[shape] = (time.monotonic() + _REMEMBERED_SECONDS, warnings)
        return warnings

    def close(self) -> None:
        self._api.close()


def _shape(job: Job) -> str:
    free = {"name", "env", "command", "labels"}
    spec = job.spec.model_dump(mode="json", exclude={"roles", *free})
    roles = {
        name: role.model_dump(mode="json", exclude=free) for name, role in job.spec.roles.items()
    }
    return json.dumps([spec, roles, sorted(job.spec.labels)])


def diagnose(api: Api, options: KubernetesOptions, home_id: str) -> Check:
    """With a job that asks for nothing, and has all of Oarlock's containers and volumes."""
    spec = JobSpec.model_validate({"roles": {"worker": {"command": "true"}}})
    job = Job(
        id="oarlock-doctor",
        spec=spec,
        attempt=1,
        sizes={"worker": 1},
        folder=Path(),
        output_dir=names.OUTPUT_DIR,
    )
    manifests = Manifests(options, home_id, None, job)
    pod = Pod(role="worker", index=0, command=("true",), env={}, image=options.image or _NO_IMAGE)
    try:
        objects = [manifests.owner(), manifests.service(), manifests.pod(pod, 1)]
        outcome = _Trial(api, options, job).run(objects)
    except UnavailableError as error:
        return Check("admission", False, f"a dry run of a job failed: {error}")
    if outcome.refusal and not options.image and "image" in outcome.refusal.lower():
        why = f"a policy judges images, and the runtime names none: {outcome.refusal}"
        return Check("admission", True, f"not checked, as {why}")
    verdict = "a dry run of a job is accepted"
    if outcome.refusal:
        verdict = f"a dry run of a job is refused: {outcome.refusal}"
    elif outcome.full:
        verdict = f"a job would wait, as {outcome.full}"
    remarks = [*outcome.changes]
    if outcome.split:
        remarks.append('Kueue manages its pods, so gangs need gang_scheduler = "kueue"')
    return Check("admission", not outcome.refusal, "; ".join([verdict, *remarks]))
