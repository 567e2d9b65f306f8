"""Valid Kubernetes names and labels, from whatever users call things."""

import re
import zlib
from collections.abc import Mapping

from oarlock import FrameworkVersion, Job, Manifest

POD = FrameworkVersion("Pod", "v1")
SERVICE = FrameworkVersion("Service", "v1")
CONFIG_MAP = FrameworkVersion("ConfigMap", "v1")
SECRET = FrameworkVersion("Secret", "v1")
EVENT = FrameworkVersion("Event", "v1")
NODE = FrameworkVersion("Node", "v1")
# By operator and framework: the resource that a job goes out as.
OPERATOR_KINDS = {
    ("kubeflow", "pytorch"): FrameworkVersion("PyTorchJob", "kubeflow.org/v1"),
    ("kubeflow", "paddle"): FrameworkVersion("PaddleJob", "kubeflow.org/v1"),
}

HOME_LABEL = "oarlock/home"
JOB_LABEL = "oarlock/job"
"""The label that says which job a Kubernetes object belongs to."""
ATTEMPT_LABEL = "oarlock/attempt"
PART_LABEL = "oarlock/part"
STOPPED = "oarlock/stopped"
MAIN = "main"
INIT = "oarlock-init"
SIDECAR = "oarlock-outputs"
# Annotations: the grace period of a supervisor that `exec` can stop, that the init container waits
# for files from the host, and the seconds after which a probe ends the main container.
SUPERVISED = "oarlock/supervised"
RECEIVES = "oarlock/receives"
TIMEOUT = "oarlock/timeout"
# A mesh's proxy breaks peer-to-peer start-up, and outlives the job.
MESH_LABELS = {"sidecar.istio.io/inject": "false"}
MESH_ANNOTATIONS = {"linkerd.io/inject": "disabled"}

CODE_DIR = "/oarlock/code"
INPUT_DIR = "/oarlock/input"
OUTPUT_DIR = "/oarlock/output"
RUN_DIR = "/oarlock/run"
STATE_DIR = "/oarlock/state"

_DNS_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?")


def dns_label(text: str, most: int = 63) -> str:
    """`text` if it is a valid DNS label; else something like it, with a stable hash."""
    if len(text) <= most and _DNS_LABEL.fullmatch(text):
        return text
    stem = re.sub(r"[^a-z0-9]+", "-", text.lower())[: most - 9].strip("-")
    return f"{stem}-{zlib.crc32(text.encode()):08x}".lstrip("-")


def label_value(text: str) -> str:
    valid = not text or (len(text) <= 63 and _LABEL_VALUE.fullmatch(text))
    return text if valid else dns_label(text)


def label_key(text: str) -> str:
    prefix, slash, name = text.partition("/")
    if slash and name and len(prefix) <= 253 and all(map(_DNS_LABEL.fullmatch, prefix.split("."))):
        return f"{prefix}/{label_value(name)}"
    return label_value(text)


def selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def attempt_name(job: Job) -> str:
    """Of the owner, Service and Secret. No name is reused, so no DNS answer can be stale."""
    return f"{job.id}-{job.attempt}"


def owner_reference(owner: Manifest) -> Manifest:
    """To an attempt's ConfigMap."""
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": "v1", "kind": "ConfigMap", "controller": True, **identity}


def hostname(role: str, index: int) -> str:
    return f"{dns_label(role, 24)}-{index}"


def pod_name(job: Job, role: str, index: int) -> str:
    return f"{attempt_name(job)}-{hostname(role, index)}"


def address(job: Job, role: str, index: int) -> str:
    return f"{hostname(role, index)}.{attempt_name(job)}"
