"""What the frameworks' plugins need of a job, whichever kind of manifest it came from."""

import re

from oarlock import InputError
from oarlock_manifests._draft import Draft
from oarlock_manifests._references import variable

_PYTORCH = (
    *("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "NODE_RANK", "LOCAL_RANK"),
    *("LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK"),
    *("ROLE_WORLD_SIZE", "PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_RDZV_ENDPOINT", "PET_RDZV_ID"),
    *("PET_LOCAL_ADDR", "PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE", "TORCHELASTIC_RUN_ID"),
    *("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_USE_AGENT_STORE"),
)
_PADDLE = (
    *("PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_TRAINER_ID"),
    "PADDLE_CURRENT_ENDPOINT",
)
_PADDLE_COLLECTIVE = (
    *("PADDLE_MASTER", "PADDLE_NNODES", "PADDLE_JOB_ID", "DISTRIBUTED_TRAINER_ENDPOINTS"),
)
_PADDLE_SERVERS = (
    *("PADDLE_PSERVERS_IP_PORT_LIST", "TRAINING_ROLE", "POD_IP", "PADDLE_PORT"),
    *("PADDLE_WITH_GLOO", "PADDLE_GLOO_RENDEZVOUS", "PADDLE_GLOO_HTTP_ENDPOINT"),
)
_LAUNCHER = re.compile(r"""\s-m\s*paddle\.distributed\.(?:fleet\.)?launch(?=\s+[^\s-])""")


def use_pytorch(draft: Draft, launcher: str) -> None:
    draft.keys["framework"] = "pytorch"
    draft.options["pytorch"] = {"launcher": launcher}
    draft.reserve(_PYTORCH)


def use_paddle(draft: Draft) -> None:
    draft.keys["framework"] = "paddle"
    if "pserver" not in draft.roles:
        draft.options["paddle"] = {"launcher": True}
        draft.reserve(_PADDLE + _PADDLE_COLLECTIVE)
        return
    draft.reserve(_PADDLE + _PADDLE_SERVERS)
    for template in draft.roles.values():
        before = template.command
        if isinstance(before, str):
            template.command = _LAUNCHER.sub("", before)
        else:
            words = [_LAUNCHER.sub("", word) for word in before]
            if words[1:2] == ["-m"] and _LAUNCHER.match(" ".join(["", *words[1:4]])):
                del words[1:3]
            template.command = words
        if template.command != before:
            message = "Paddle's launcher never ends with pservers, so the script runs without it"
            draft.warn(f"{template.path}: command", message)


def provide_ranks(draft: Draft, master: str, workers: str) -> None:
    """The four variables of `env://`, for a framework that does not set them itself."""
    ranked = [role for role in dict.fromkeys([master, workers]) if role in draft.roles]
    # Ranks count through the roles in their order.
    draft.roles = {role: draft.roles[role] for role in ranked} | draft.roles
    first, size = variable(ranked[0]), sum(draft.roles[role].replicas for role in ranked)
    draft.provide(
        {
            "MASTER_ADDR": f"$(OARLOCK_HOST_{first}_0)",
            "MASTER_PORT": f"$(OARLOCK_PORT_{first}_0)",
            "WORLD_SIZE": "$(OARLOCK_GANG_SIZE)" if len(ranked) == len(draft.roles) else str(size),
            "RANK": "$(OARLOCK_RANK)",
        }
    )


def at_most_one(draft: Draft, role: str) -> None:
    if role in draft.roles and draft.roles[role].replicas > 1:
        field = f"{draft.roles[role].path}.replicas"
        raise InputError(f"a job has only one {role}; set it to 1", field=field)
