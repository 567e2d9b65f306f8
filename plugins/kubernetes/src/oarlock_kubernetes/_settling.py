"""The defaults that depend on what a pod's patches have said. Pure.

Patches are shared between pods, so what came from one is copied before it is changed.
"""

from typing import Any

from oarlock import Manifest, Pod
from oarlock_kubernetes import _claim_folder as claim_folder
from oarlock_kubernetes import _names as names

# CUDA images set it to `all`, which NVIDIA's container runtime obeys whatever the pod asked for.
NO_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
# Any other device may be a GPU or a part of one: sharing plugins each have their own names.
_NETWORK_DEVICES = ("rdma/", "vpc.amazonaws.com/")
_OWN_CONTAINERS = (names.INIT, names.SIDECAR, claim_folder.NAME)
# If the command runs as another user than the one that unpacked it. Root owns the top folder.
_SHARE_CODE = f"\noarlock_code=$?; chmod -R a+rwX {names.CODE_DIR} 2>/dev/null; exit $oarlock_code"


def main_of(spec: Manifest) -> Any:
    return next(container for container in spec["containers"] if container["name"] == names.MAIN)


def settle(spec: Manifest, pod: Pod) -> None:
    """Follow through on what a patch has changed."""
    _share_memory(spec)
    _settle_containers(spec, pod)
    if spec.get("hostNetwork") and spec.get("dnsPolicy", "ClusterFirst") == "ClusterFirst":
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"  # or it would use the node's resolver


def hide_gpus(manifest: Manifest, gpu_resource: str) -> None:
    """From each of Oarlock's containers that asks for none, unless the job sets the variable."""
    spec = manifest["spec"]
    hidden = _OWN_CONTAINERS + (() if _may_have_gpus(manifest, gpu_resource) else (names.MAIN,))
    for key in spec.keys() & {"containers", "initContainers"}:
        spec[key] = [_without_gpus(one) if one["name"] in hidden else one for one in spec[key]]


def share_code(spec: Manifest) -> None:
    """Once the init container's script is complete."""
    main = main_of(spec)
    for init in spec.get("initContainers", ()):
        mounts = init.get("volumeMounts", ()) if init["name"] == names.INIT else ()
        unpacks = any(mount["mountPath"] == names.CODE_DIR for mount in mounts)
        differs = unpacks and _user(spec, main) not in (0, _user(spec, init))
        if differs and init.get("command", [])[:2] == ["/bin/sh", "-c"]:
            shell, flag, script, *words = init["command"]
            init["command"] = [shell, flag, script + _SHARE_CODE, *words]


def _user(spec: Manifest, container: Manifest) -> object:
    """Its number, or else the image that decides it."""
    context = spec.get("securityContext", {}) | container.get("securityContext", {})
    return context.get("runAsUser", container.get("image"))


def _may_have_gpus(manifest: Manifest, gpu_resource: str) -> bool:
    spec = manifest["spec"]
    return (
        any(
            name == gpu_resource or ("/" in name and not name.startswith(_NETWORK_DEVICES))
            for name in main_of(spec)["resources"]["limits"]
        )
        or bool(spec.get("resourceClaims"))
        # Some schedulers hand out parts of a GPU by annotation, such as `gpu-fraction`.
        or any("gpu" in key for key in manifest["metadata"]["annotations"])
    )


def _without_gpus(container: Manifest) -> Manifest:
    env = container.get("env", ())
    if any(variable["name"] == NO_GPUS["name"] for variable in env):
        return container
    return {**container, "env": [dict(NO_GPUS), *env]}


def _settle_containers(spec: Manifest, pod: Pod) -> None:
    """Follow through on what a patch has changed in the main container."""
    main = main_of(spec)
    env = [
        {key: value for key, value in entry.items() if key != "value" or "valueFrom" not in entry}
        for entry in main.get("env", ())
    ]
    if pod.written_env:  # the kubelet expands $(NAME) from earlier variables only
        written = {name: place for place, name in enumerate(pod.written_env)}
        env.sort(
            key=lambda entry: written.get(entry.get("name", ""), -1) if "value" in entry else -1
        )
    main["env"] = env
    for init in spec.get("initContainers", ()):
        if init.get("name") == names.INIT and init.get("image") == main.get("image"):
            for key in main.keys() & {"imagePullPolicy", "securityContext"}:
                init.setdefault(key, main[key])


def _share_memory(spec: Manifest) -> None:
    """The default 64 MB of /dev/shm kills data loaders."""
    main = main_of(spec)
    mounts = main.get("volumeMounts", [])
    if not spec.get("hostIPC") and all(m["mountPath"].rstrip("/") != "/dev/shm" for m in mounts):
        main["volumeMounts"] = [*mounts, {"name": "oarlock-shm", "mountPath": "/dev/shm"}]
        shm = {"name": "oarlock-shm", "emptyDir": {"medium": "Memory"}}
        spec["volumes"] = [*spec.get("volumes", ()), shm]
