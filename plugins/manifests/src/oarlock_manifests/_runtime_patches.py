"""The JobSet of a TrainJob's runtime, with the changes that the TrainJob makes to it."""

from typing import Any

from oarlock import InputError
from oarlock_manifests._fields import Fields, shown, wrong
from oarlock_manifests._neighbours import Object
from oarlock_manifests._training_runtimes import STEP

# The lists whose items Kubernetes merges, and by which key. It replaces the others.
_MERGED = {
    **dict.fromkeys(("env", "volumes", "imagePullSecrets", "resourceClaims"), "name"),
    **dict.fromkeys(("containers", "initContainers", "replicatedJobs", "schedulingGates"), "name"),
    "volumeMounts": "mountPath",
}
_MAX_PATCHES = 32
_ONLY_EXISTING = ("replicatedJobs", "containers", "initContainers")


class JobSetTemplate:
    """`steps` names the replicated job of each step, such as `trainer`."""

    def __init__(self, template: object, path: str) -> None:
        self.path, self.table = path, Fields(template, path).rest
        self.steps: dict[str, str] = {}
        self._jobs: set[str] = set()
        for job in Fields(template, path).table("spec").tables("replicatedJobs"):
            name, inner = job.text("name"), job.table("template")
            self.steps[inner.table("metadata").text_table("labels").get(STEP, "")] = name
            self._jobs.add(name)

    def __contains__(self, job: str) -> bool:
        return job in self._jobs

    def container(self, job: str, name: str) -> Fields:
        """As it is now. Failing one of that name, it is the job's first."""
        for each in Fields(self.table, self.path).table("spec").tables("replicatedJobs"):
            pod = each.table("template").table("spec").table("template").table("spec")
            if each.text("name") == job and (found := pod.tables("containers")):
                return next((one for one in found if one.rest.get("name") == name), found[0])
        raise InputError(f"has no job {job} with a container; add one", field=self.path)

    def patch(self, changes: object, field: str) -> None:
        self.table = _merged(self.table, Fields(changes, field).rest, "", field)

    def patch_job(self, job: str, changes: Object, field: str) -> None:
        self.patch({"spec": {"replicatedJobs": [{"name": job, **changes}]}}, field)

    def patch_pod(self, job: str, changes: Object, field: str) -> None:
        self.patch_job(job, {"template": {"spec": {"template": changes}}}, field)

    def patch_container(self, job: str, name: str, changes: Object, field: str) -> None:
        name = self.container(job, name).text("name")
        self.patch_pod(job, {"spec": {"containers": [{"name": name, **changes}]}}, field)

    def resize(self, job: str, pods: int) -> None:
        spec = {"parallelism": pods, "completions": pods}
        self.patch_job(job, {"replicas": 1, "template": {"spec": spec}}, self.path)

    def read_patches(self, spec: Fields) -> None:
        """Under each of the names that they have had."""
        for key in ("podSpecOverrides", "podTemplateOverrides", "runtimePatches"):
            if len(Fields(spec.rest, spec.path).items(key)) > _MAX_PATCHES:
                raise InputError(f"has over {_MAX_PATCHES} entries", field=spec.at(key))
        for key in ("podSpecOverrides", "podTemplateOverrides"):
            for override in spec.tables(key):
                targets = [target.text("name") for target in override.tables("targetJobs")]
                changes = override.hand_over()
                changes = {"spec": changes} if key == "podSpecOverrides" else changes
                if not targets:
                    raise InputError("is required; add it", field=override.at("targetJobs"))
                for job in dict.fromkeys(targets):
                    self.patch_pod(job, changes, override.path)
        for patch in spec.tables("runtimePatches"):
            patch.discard("manager", "time")
            runtime = patch.table("trainingRuntimeSpec")
            self.patch(runtime.take("template"), runtime.at("template"))
        metadata = {key: spec.text_table(key) for key in ("labels", "annotations")}
        self.patch({"metadata": metadata}, spec.path)


def _merged(base: Any, patch: Any, key: str, field: str) -> Any:
    if isinstance(base, dict) and isinstance(patch, dict):
        given = {name: value for name, value in patch.items() if value is not None}
        return base | {name: _merged(base.get(name), v, name, field) for name, v in given.items()}
    if key not in _MERGED or not isinstance(patch, list) or not isinstance(base, list | None):
        return patch
    items = [*(base or ())]
    places = {_identity(item, key, field): at for at, item in enumerate(items)}
    for item in patch:
        if (name := _identity(item, key, field)) in places:
            whole = key in ("env", "volumes")  # half of one source and half of another is neither
            items[places[name]] = item if whole else _merged(items[places[name]], item, "", field)
        elif key in _ONLY_EXISTING:
            raise InputError(f"the runtime has no {shown(name)} among its {key}", field=field)
        else:
            items.append(item)
    return items


def _identity(item: object, key: str, field: str) -> str:
    if not isinstance(item, dict):
        raise wrong(item, f"a table in {key}", field)
    return Fields(item, f"{field}: {key}").text(_MERGED[key])
