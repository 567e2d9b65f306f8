"""Raw pod patches: how they merge, and which can be followed."""

from typing import Any

from oarlock import InputError, Manifest
from oarlock_kubernetes._names import MAIN

# What Oarlock itself reads of a patched pod; the API server judges the rest. "!" is required.
_CONTAINER = {
    "name!": str,
    "image": str,
    "env": [{"name!": str}],
    "volumeMounts": [{"mountPath!": str}],
    "ports": [{}],
    "resources": {"requests": {}, "limits": {}},
}
_POD = {
    "metadata": {"labels": {}, "annotations": {}},
    "spec": {
        "containers": [_CONTAINER],
        "initContainers": [_CONTAINER],
        "volumes": [{"name!": str}],
        "imagePullSecrets": [{"name!": str}],
        "tolerations": [{}],
        "nodeSelector": {},
        "affinity": {"nodeAffinity": {}},
    },
}
_EXPECTED: dict[type, str] = {str: "text", list: "a list of tables", dict: "a table"}


def merge(target: Any, patch: Any) -> Any:
    """A merge patch in which lists of named things, such as containers, also merge by name."""
    if isinstance(patch, dict):
        merged = dict(target) if isinstance(target, dict) else {}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            elif key == "volumeMounts":
                merged[key] = _merge_by("mountPath", merged.get(key), value)
            elif key == "tolerations" and value and isinstance(value, list):
                merged[key] = [*merged.get(key, ()), *value]
            else:
                merged[key] = merge(merged.get(key), value)
        return merged
    return _merge_by("name", target, patch)


def _merge_by(key: str, target: Any, patch: Any) -> Any:
    if not (isinstance(target, list) and isinstance(patch, list) and patch):
        return patch
    if not all(isinstance(item, dict) and key in item for item in (*target, *patch)):
        return patch
    merged = {item[key]: item for item in target}
    for item in patch:
        merged[item[key]] = merge(merged.get(item[key]), item)
    return [*merged.values()]


def checked(patch: Manifest) -> Manifest:
    for key in patch.keys() - _POD.keys():
        raise InputError("a patch has only metadata and spec; put it under one", field=key)
    _check_shape(patch, _POD, ())
    patched = merge({"spec": {"containers": [{"name": MAIN}]}}, patch)
    containers = patched.get("spec", {}).get("containers", ())
    main = next((container for container in containers if container["name"] == MAIN), None)
    if main is None:
        raise InputError(f"would remove the replica's container, {MAIN}", field="spec")
    resources = main.get("resources")
    if resources is not None and resources.keys() != {"claims"}:  # claims have no other spelling
        message = "would hide resources from the queue; use the role's resources, and limits"
        raise InputError(message, field="spec.containers")
    return patch


def _check_shape(value: Any, shape: Any, path: tuple[str, ...]) -> None:
    kind = str if shape is str else type(shape)
    if not isinstance(value, kind):
        raise InputError(f"expected {_EXPECTED[kind]}", field=".".join(path))
    if isinstance(value, list):
        for index, item in enumerate(value):
            _check_shape(item, shape[0], (*path, str(index)))
    elif isinstance(value, dict):
        for marked, inner in shape.items():
            key = marked.removesuffix("!")
            if value.get(key) is not None:  # null removes a key
                _check_shape(value[key], inner, (*path, key))
            elif key != marked:
                raise InputError(f"needs a {key}", field=".".join(path))
