"""What the frameworks' plugins need of a job, whichever kind of manifest it came from."""

import re
from pathlib import Path

from oarlock import InputError, Job, JobSpec
from oarlock_manifests._draft import Draft
from oarlock_manifests._installed import find_framework, peers_of
from oarlock_manifests._references import variable

_LAUNCHER = re.compile(r"""\s-m\s*paddle\.distributed\.(?:fleet\.)?launch(?=\s+[^\s-])""")


def use_framework(draft: Draft, name: str) -> None:
    """Once the roles are known. The manifest's values for the framework's variables are dropped."""
    draft.keys["framework"] = name
    if not draft.roles or not (framework := find_framework(name)):
        return
    # Only the names are wanted, so a small gang of plain commands will do.
    sizes = {role: min(template.replicas, 2) for role, template in draft.roles.items()}
    roles = {
        role: {"replicas": size, "command": ["true"] if draft.roles[role].command else None}
        for role, size in sizes.items()
    }
    spec = JobSpec.model_validate({"framework": name, "roles": roles, "options": draft.options})
    try:
        spec = framework.configure(spec)
    except InputError:  # the job still converts; submitting it says what is wrong
        return
    job = Job(id="sample", spec=spec, attempt=1, sizes=sizes, folder=Path())
    peers = peers_of(framework, job, lambda role, index: f"{role}-{index}", 1)
    replicas = [replica for members in peers.values() for replica in members]
    draft.reserve({name for replica in replicas for name in framework.environment(replica, peers)})


def use_pytorch(draft: Draft, launcher: str) -> None:
    draft.options["pytorch"] = {"launcher": launcher}
    use_framework(draft, "pytorch")


def use_paddle(draft: Draft) -> None:
    if "pserver" not in draft.roles:
        draft.options["paddle"] = {"launcher": True}
        use_framework(draft, "paddle")
        return
    use_framework(draft, "paddle")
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
