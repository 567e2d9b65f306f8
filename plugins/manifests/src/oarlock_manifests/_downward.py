"""A Job's labels for the parts of a pod that Oarlock's variables do not reach."""

from typing import Any

from oarlock_manifests._fields import Fields
from oarlock_manifests._references import WarnOf, text_of
from oarlock_manifests._template import INDEX_KEY, Template, metadata_key

INDEX_VARIABLE = "JOB_COMPLETION_INDEX"
SWEEP_LABEL = "completion-index"
_CONTROLLERS = ("batch.kubernetes.io/", "jobset.sigs.k8s.io/", "controller-uid")


def rewire(template: Template, warn: WarnOf) -> None:
    """Sidecars, init containers and volumes read the same values from other fields of the pod."""
    index = {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{INDEX_KEY}']"}}}
    for field, container in template.other_containers():
        own = Fields(container, field).items("env")
        if template.stamped[INDEX_KEY] and f'"name": "{INDEX_VARIABLE}"' not in text_of(container):
            container["env"] = [{"name": INDEX_VARIABLE, **index}, *own]

    def path_for(path: str) -> str:
        key = metadata_key(path)
        value = template.stamped.get(key)
        if value == "$(OARLOCK_INDEX)":
            return "metadata.labels['oarlock/index']"
        if key == INDEX_KEY and value and value.startswith("{"):
            return f"metadata.labels['{SWEEP_LABEL}']"
        if value is not None and "$(" not in value:
            # Under its own key, the real controller would take the pod for one of its own.
            ours = key.rpartition("/")[2]
            template.annotations[ours] = value
            return f"metadata.annotations['{ours}']"
        if key.startswith(_CONTROLLERS):
            warn(template.path, f"{path} is not on Oarlock's pods, so it reads as empty")
        return path

    def rewired(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(rewired, value)]
        if not isinstance(value, dict):
            return value
        return {
            key: path_for(item) if key == "fieldPath" and isinstance(item, str) else rewired(item)
            for key, item in value.items()
        }

    template.pod, template.sidecars = rewired(template.pod), rewired(template.sidecars)
    template.cluster_env = rewired(template.cluster_env)
