"""Kueue's labels belong on the operator's resource. On pods they would queue each one alone."""

from oarlock import JobSpec

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
# A manifest is read before its runtime is known, so its labels wait in these annotations.
# They have no domain, so a server asks for a grant only once they have become labels.
SET_ASIDE = {QUEUE_LABEL: "operator-queue", PRIORITY_LABEL: "operator-priority-class"}


def with_labels_restored(spec: JobSpec) -> JobSpec:
    rest = dict(spec.annotations)
    restored = {label: rest.pop(key) for label, key in SET_ASIDE.items() if key in rest}
    return spec.model_copy(update={"labels": restored | spec.labels, "annotations": rest})


def without_labels(spec: JobSpec) -> JobSpec:
    labels = {key: value for key, value in spec.labels.items() if key not in SET_ASIDE}
    return spec.model_copy(update={"labels": labels})
