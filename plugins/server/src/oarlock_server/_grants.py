"""What a token may run. These are allow-lists: whatever is not known here needs a grant."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from oarlock import JobInfo, JobSpec
from oarlock_server._errors import RefusedError
from oarlock_server._tokens import Token

# By key, the grant that it needs; "" is none.
_OPTIONS: Mapping[str, Mapping[str, str]] = {
    "kubernetes": {
        **dict.fromkeys(("node_selector", "tolerations", "limits", "init_image"), ""),
        **dict.fromkeys(("output_claim", "volumes", "host_files"), ""),
        **dict.fromkeys(("secret_env", "env_from_secrets", "pull_secrets"), "secrets"),
        "service_account": "service-accounts",
        "pod_patch": "pod-patch",
    },
    "local": {"ignores": ""},
    "pytorch": {"launcher": ""},
    "paddle": dict.fromkeys(("fault_tolerant", "restart_limit", "passes", "launcher"), ""),
}
_VOLUME = {
    **dict.fromkeys(("path", "claim", "sub_path", "read_only"), ""),
    "secret": "secrets",
    "config_map": "secrets",  # other jobs' code is shipped in them
    "host_path": "host-paths",
    "source": "pod-patch",
}
# An annotation with a domain is an order to some part of the cluster, such as to lift AppArmor.
_HARMLESS_ANNOTATIONS = ("prometheus.io/", "sidecar.istio.io/inject", "linkerd.io/inject")


def check_job(token: Token, spec: JobSpec, runtime_type: str) -> None:
    """Refuse a job, as it would be stored, that is beyond the token."""
    check_queue(token, spec.queue or "")
    if runtime_type != "kubernetes":
        grant = "local" if runtime_type == "local" else f"runtime.{runtime_type}"
        _require(token, grant, "runtime", f"{spec.runtime} is of type {runtime_type}, which needs")
    check_annotations(token, spec.annotations, runtime_type)
    tables = {"options": spec.options}
    tables |= {f"roles.{name}.options": role.options for name, role in spec.roles.items()}
    for where, options in tables.items():
        for plugin, table in options.items():
            if plugin == "kubernetes" and runtime_type == "local":
                continue  # ignored there, and one file runs on both
            for field, grant in _needs(plugin, table):
                _require(token, grant, f"{where}.{plugin}.{field}")


def check_queue(token: Token, queue: str) -> None:
    if token.role != "admin" and not {"*", queue} & {*token.queues}:
        allowed = ", ".join(token.queues) or "none"
        message = f"{token.user} may not use queue {queue} (allowed: {allowed})"
        raise RefusedError(403, message, field="queue")


def check_annotations(token: Token, keys: Iterable[str], runtime_type: str) -> None:
    for key in keys:
        if runtime_type != "local" and "/" in key and not key.startswith(_HARMLESS_ANNOTATIONS):
            _require(token, "pod-patch", f"annotations.{key}", "has a domain, so it needs")


def check_owner(token: Token, job: JobInfo) -> None:
    if token.role != "admin" and (token.role != "user" or job.user != token.user):
        message = f"{job.id} belongs to {job.user}; only they or an administrator may change it"
        raise RefusedError(403, message)


def _needs(plugin: str, table: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    known, unknown = _OPTIONS.get(plugin, {}), f"options.{plugin}"
    for key, value in table.items():
        if key not in known or value not in (None, {}, [], ()):
            yield key, known.get(key, unknown)
    if plugin == "kubernetes":
        for number, volume in enumerate(table.get("volumes") or ()):
            for key, value in volume.items():
                if value is not None:
                    yield f"volumes.{number}.{key}", _VOLUME.get(key, unknown)


def _require(token: Token, grant: str, field: str, words: str = "needs") -> None:
    if grant and token.role != "admin" and grant not in token.grants:
        message = f"{words} the grant {grant}; ask an administrator for a token that has it"
        raise RefusedError(403, message, field=field)
