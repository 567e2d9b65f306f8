"""Makes a job's folder on the output claim writable by a user other than root. Pure.

The kubelet makes a subPath as root, with the mode of the claim's top folder. `fsGroup` would mend
that on some kinds of volume, but by changing the group of every file on all of the pod's claims.
So an init container opens the one folder, as /tmp is open.
"""

from oarlock import Manifest
from oarlock_kubernetes import _names as names
from oarlock_kubernetes._output_pods import literal

NAME = "oarlock-folder"
_CLAIM_DIR = "/oarlock/claim"
# It never fails: the job may write nothing, and the supervisor says so if the folder is closed.
_OPEN = literal(
    'mkdir -p "$1"; case $(stat -c %a "$1") in *7) ;; *) chmod a+rwxt "$1" ;; esac; exit 0'
)


def add(spec: Manifest, like: Manifest) -> None:
    """`like` has the image and the resources for it."""
    main = spec["containers"][0]
    own = main.get("securityContext", {})
    mount = _output_mount(main)
    if "subPath" not in mount or (spec.get("securityContext", {}) | own).get("runAsUser") == 0:
        return
    container = {
        **like,
        "name": NAME,
        "command": ["/bin/sh", "-c", _OPEN, "oarlock", names.OUTPUT_DIR],
        "securityContext": {"runAsUser": 0, "runAsNonRoot": False},
        "volumeMounts": [mount],
    }
    spec["initContainers"] = [container, *spec.get("initContainers", ())]


def without_root(spec: Manifest, image: str | None) -> Manifest:
    """A copy in which the job's user makes the folder, before the kubelet would.

    That takes the whole claim, with other users' outputs. So it needs an `image` that may see it.
    """
    main, found = spec["containers"][0], container_of(spec)
    if found is None:
        return spec
    others = [container for container in spec["initContainers"] if container is not found]
    if image is None:
        return {**spec, "initContainers": others}
    mount = _output_mount(main)
    container = {
        **found,
        "image": image,
        "command": [*found["command"][:-1], f"{_CLAIM_DIR}/{mount['subPath']}"],
        "securityContext": main.get("securityContext", {}),
        "volumeMounts": [{"name": mount["name"], "mountPath": _CLAIM_DIR}],
    }
    return {**spec, "initContainers": [container, *others]}


def container_of(spec: Manifest) -> Manifest | None:
    return next((c for c in spec.get("initContainers", ()) if c["name"] == NAME), None)


def _output_mount(main: Manifest) -> Manifest:
    mounts = main.get("volumeMounts", ())
    return next((mount for mount in mounts if mount["mountPath"] == names.OUTPUT_DIR), {})
