"""Which grants a server's user needs for `[options.kubernetes]`. What is not known needs one."""

from collections.abc import Mapping
from typing import Any

from oarlock import Submitter
from oarlock_kubernetes import _patch_grants as patches

GRANTS = ("pod-patch", "pod-template", "host-paths", "secrets", "service-accounts")
OPTIONS = {
    **dict.fromkeys(("node_selector", "tolerations", "limits", "init_image", "setup"), ""),
    **dict.fromkeys(("output_claim", "volumes", "host_files"), ""),
    **dict.fromkeys(("secret_env", "env_from_secrets", "pull_secrets"), "secrets"),
    "service_account": "service-accounts",
    "pod_patch": "",  # checked apart
}
VOLUME = {
    **dict.fromkeys(("path", "claim", "sub_path", "read_only"), ""),
    "secret": "secrets",
    "config_map": "secrets",  # other jobs' code is shipped in them
    "host_path": "host-paths",
    "source": "pod-patch",
}


def check_values(table: Mapping[str, Any], submitter: Submitter) -> None:
    claims = {"output_claim": table.get("output_claim")}
    for number, volume in enumerate(table.get("volumes") or ()):
        claims[f"volumes.{number}.claim"] = volume.get("claim")
        for key, value in volume.items():
            if value is not None:
                submitter.require(VOLUME.get(key, "options.kubernetes"), f"volumes.{number}.{key}")
    if submitter.has("pod-patch"):
        return
    if patch := table.get("pod_patch"):
        _check_patch(patch, submitter)
        claims |= {f"pod_patch.{field}": claim for field, claim in patches.claims(patch)}
    for field, claim in claims.items():
        if claim in [*submitter.server_options.private_claims]:
            submitter.require("pod-patch", field, f"{claim} is private")


def _check_patch(patch: Mapping[str, Any], submitter: Submitter) -> None:
    for field, grant in patches.needs(patch):
        submitter.require(grant, f"pod_patch.{field}")
    for name, keys in patch.get("metadata", {}).items():
        submitter.require_keys(keys, f"pod_patch.metadata.{name}")
    submitter.require("pod-patch", "pod_patch", narrower="pod-template")
