"""What the grant `pod-template` allows in a pod patch: what a job file's own keys could do.

A patch merges into a pod that has the administrator's containers and volumes too. So it may
touch only the main container, mount only its own volumes, and remove nothing.
"""

from collections.abc import Iterator, Mapping
from typing import Any

_PATCH = "pod-patch"


def _free(*keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys, "")


# A table lists its allowed keys (* is any), and a list has the shape of its items. Text is the
# grant that the whole value needs; "" is none.
_TEXTS = {"*": ""}
_ACTION = {  # without `host`, which would aim the kubelet elsewhere
    "exec": "",
    "httpGet": _free("path", "port", "scheme", "httpHeaders"),
    "tcpSocket": _free("port"),
}
_PROBE = _ACTION | _free(
    *("initialDelaySeconds", "periodSeconds", "timeoutSeconds"),
    *("successThreshold", "failureThreshold"),
)
_VALUE = _free("fieldRef", "resourceFieldRef") | {
    "secretKeyRef": "secrets",
    "configMapKeyRef": "secrets",
}
_CONTAINER = {
    **_free("name", "args", "workingDir", "imagePullPolicy", "stdin", "tty"),
    **_free("terminationMessagePath", "terminationMessagePolicy"),
    **dict.fromkeys(("livenessProbe", "readinessProbe", "startupProbe"), _PROBE),
    "lifecycle": {"postStart": _ACTION, "preStop": _ACTION},
    "ports": [_free("name", "containerPort", "protocol")],
    "env": [_free("name", "value") | {"valueFrom": _VALUE}],
    "envFrom": "secrets",
    "volumeMounts": [_free("name", "mountPath", "subPath", "readOnly")],
}
_VOLUME = {
    **_free("name", "emptyDir", "downwardAPI"),
    "persistentVolumeClaim": _free("claimName", "readOnly"),
    "secret": "secrets",
    "configMap": "secrets",
    "hostPath": "host-paths",
}
_SHAPE = {
    "metadata": dict.fromkeys(("labels", "annotations"), _TEXTS),
    "spec": {
        "nodeSelector": _TEXTS,
        "tolerations": [_free("key", "operator", "value", "effect", "tolerationSeconds")],
        "containers": [_CONTAINER],
        "volumes": [_VOLUME],
        "imagePullSecrets": "secrets",
        "serviceAccountName": "service-accounts",
    },
}


def needs(patch: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Fields of the patch, each with the grant that it needs beside `pod-template`."""
    found = [*_walk(patch, _SHAPE, "")]
    yield from found
    if any(grant == _PATCH for _, grant in found):
        return  # its shape is unknown
    spec = patch.get("spec", {})
    for field, claim in claims(patch):
        if not claim:  # it would be that of the pod's volume with this name
            yield field, _PATCH
    own = [volume.get("name") for volume in spec.get("volumes", ()) if len(volume) > 1]
    for number, container in enumerate(spec.get("containers", ())):
        if container.get("name") != "main":
            yield f"spec.containers.{number}", _PATCH
        for place, mount in enumerate(container.get("volumeMounts", ())):
            if mount.get("name") not in own:
                yield f"spec.containers.{number}.volumeMounts.{place}.name", _PATCH


def claims(patch: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Of a patch that does not need `pod-patch`: fields, each with the claim that it names."""
    for number, volume in enumerate(patch.get("spec", {}).get("volumes", ())):
        if "persistentVolumeClaim" in volume:
            field = f"spec.volumes.{number}.persistentVolumeClaim"
            yield field, volume["persistentVolumeClaim"].get("claimName")


def _walk(value: object, shape: object, path: str) -> Iterator[tuple[str, str]]:
    inside = f"{path}." if path else ""
    if value is None or value == []:  # these remove what is there
        yield path, _PATCH
    elif isinstance(shape, str):
        yield path, shape
        for key, item in value.items() if isinstance(value, dict) else ():
            yield from _walk(item, "", f"{inside}{key}")
    elif isinstance(shape, dict) and isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(item, shape.get(key, shape.get("*", _PATCH)), f"{inside}{key}")
    elif isinstance(shape, list) and isinstance(value, list):
        for number, item in enumerate(value):
            yield from _walk(item, shape[0], f"{inside}{number}")
    else:
        yield path, _PATCH
