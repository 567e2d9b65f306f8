"""What a token may run. These are allow-lists: whatever is not known here needs a grant."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from oarlock import JobInfo, JobSpec
from oarlock_server import _templates as templates
from oarlock_server._errors import RefusedError
from oarlock_server._tokens import Token

# By key, the grant that it needs; "" is none.
_OPTIONS: Mapping[str, Mapping[str, str]] = {
    "kubernetes": {
        **dict.fromkeys(("node_selector", "tolerations", "limits", "init_image"), ""),
        **dict.fromkeys(("output_claim", "volumes", "host_files"), ""),
        **dict.fromkeys(("secret_env", "env_from_secrets", "pull_secrets"), "secrets"),
        "service_account": "service-accounts",
        "pod_patch": "",  # checked apart
    },
    # A server's local job runs in a snapshot, which `working_dir` never replaces.
    "local": dict.fromkeys(("ignores", "optional_resources", "working_dir"), ""),
    "placement": {"strategy": ""},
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
# A label or annotation with a domain is an order to some part of the cluster, such as to lift
# AppArmor or to use another of Kueue's queues.
_HARMLESS_DOMAINS = ("prometheus.io/", "app.kubernetes.io/", "helm.sh/")
_HARMLESS_KEYS = ("sidecar.istio.io/inject", "linkerd.io/inject")
_ASK = "ask an administrator for a token that has"


def check_job(
    token: Token, spec: JobSpec, runtime_type: str, private_claims: Collection[str] = ()
) -> None:
    """Refuse a job, as it would be stored, that is beyond the token."""
    check_queue(token, spec.queue or "")
    if runtime_type != "kubernetes":
        grant = "local" if runtime_type == "local" else f"runtime.{runtime_type}"
        _require(token, grant, "runtime", f"{spec.runtime} is of type {runtime_type}, which needs")
    check_keys(token, "labels", spec.labels, runtime_type)
    check_keys(token, "annotations", spec.annotations, runtime_type)
    tables = {"options": spec.options}
    tables |= {f"roles.{name}.options": role.options for name, role in spec.roles.items()}
    for where, options in tables.items():
        for plugin, table in options.items():
            if plugin == "kubernetes" and runtime_type == "local":
                continue  # ignored there, and one file runs on both
            for field, grant in _needs(plugin, table):
                _require(token, grant, f"{where}.{plugin}.{field}")
            if plugin == "kubernetes" and not _has(token, "pod-patch"):
                _check_pods(token, table, f"{where}.{plugin}", private_claims)


def check_queue(token: Token, queue: str) -> None:
    if token.role != "admin" and not {"*", queue} & {*token.queues}:
        allowed = ", ".join(token.queues) or "none"
        message = f"{token.user} may not use queue {queue} (allowed: {allowed})"
        raise RefusedError(403, message, field="queue")


def check_keys(token: Token, where: str, keys: Iterable[str], runtime_type: str) -> None:
    """Of labels or annotations."""
    for key in keys:
        harmless = "/" not in key or key in _HARMLESS_KEYS or key.startswith(_HARMLESS_DOMAINS)
        if runtime_type != "local" and not harmless:
            _require(token, "pod-patch", f"{where}.{key}", "has a domain, so it needs")


def check_owner(token: Token, job: JobInfo) -> None:
    if token.role != "admin" and (token.role != "user" or job.user != token.user):
        message = f"{job.id} belongs to {job.user}; only they or an administrator may change it"
        raise RefusedError(403, message)


def _needs(plugin: str, table: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    known, unknown = _OPTIONS.get(plugin, {}), f"options.{plugin}"
    for key, value in table.items():
        if key not in known or value not in (None, {}, [], ()):
            yield key, known.get(key, unknown)
    if plugin == "placement" and table.get("strategy") == "exclusive":
        yield "strategy", unknown  # it holds whole machines, which no queue counts
    if plugin == "kubernetes":
        for number, volume in enumerate(table.get("volumes") or ()):
            for key, value in volume.items():
                if value is not None:
                    yield f"volumes.{number}.{key}", _VOLUME.get(key, unknown)


def _check_pods(
    token: Token, table: Mapping[str, Any], where: str, private_claims: Collection[str]
) -> None:
    claims = {"output_claim": table.get("output_claim")}
    for number, volume in enumerate(table.get("volumes") or ()):
        claims[f"volumes.{number}.claim"] = volume.get("claim")
    if patch := table.get("pod_patch"):
        _check_patch(token, patch, f"{where}.pod_patch")
        claims |= {f"pod_patch.{field}": claim for field, claim in templates.claims(patch)}
    for field, claim in claims.items():
        if claim in [*private_claims]:
            _require(token, "pod-patch", f"{where}.{field}", f"{claim} is private, so it needs")


def _check_patch(token: Token, patch: Mapping[str, Any], where: str) -> None:
    for field, grant in templates.needs(patch):
        _require(token, grant, f"{where}.{field}")
    for name, keys in patch.get("metadata", {}).items():
        check_keys(token, f"{where}.metadata.{name}", keys, "kubernetes")
    if not _has(token, "pod-template"):
        message = f"needs the grant pod-patch; the narrower pod-template will do too; {_ASK} one"
        raise RefusedError(403, message, field=where)


def _has(token: Token, grant: str) -> bool:
    return token.role == "admin" or grant in token.grants


def _require(token: Token, grant: str, field: str, words: str = "needs") -> None:
    if grant and not _has(token, grant):
        message = f"{words} the grant {grant}; {_ASK} it"
        raise RefusedError(403, message, field=field)
