"""The roles that a framework knows, and how a job's roles must fit them."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oarlock._model.errors import InputError, suggest
from oarlock._model.spec import JobSpec


@dataclass(frozen=True)
class Role:
    """A role that a framework knows.

    Others wait for the `ports` of a `service`; it does not count towards success, and is
    stopped at the end. `spare_ports` are allocated too, but never waited for.
    `multiprocess` allows `processes` above 1; the framework's `command` must start them.
    `grace_period` shortens the job's, for a role that has nothing to save.
    """

    ports: Sequence[str] = ()
    service: bool = False
    spare_ports: Sequence[str] = ()
    start_after: Sequence[str] = ()
    max_replicas: int | None = None
    multiprocess: bool = False
    grace_period: float | None = None


def known_role(known: Mapping[str, Role], name: str) -> Role:
    return known.get(name) or Role()


def check_roles(framework: str, known: Mapping[str, Role], spec: JobSpec) -> None:
    for name, role in spec.roles.items():
        rule, where = known_role(known, name), f"roles.{name}"
        if known and name not in known:
            hint = suggest(name, known, "its roles")
            raise InputError(f"{framework} has no such role; {hint}", field=where)
        if rule.max_replicas is not None and role.bounds[1] > rule.max_replicas:
            message = f"{framework} allows at most {rule.max_replicas} of this role"
            raise InputError(message, field=f"{where}.replicas")
        if role.processes > 1 and not rule.multiprocess:
            # More replicas of a framework with no roles of its own would not be joined.
            other = "choose a framework that starts and joins several, such as pytorch"
            fix = "use more replicas" if known else other
            message = f"{framework} runs one process per replica; {fix}"
            raise InputError(message, field=f"{where}.processes")
        for other in role.start_after:
            if other not in spec.roles:
                message = f"no role is named {other}; {suggest(other, spec.roles, 'roles')}"
            elif not open_ports(known, spec, other):
                message = f'{other} has no port to wait for; give it ports = ["main"]'
            else:
                continue
            raise InputError(message, field=f"{where}.start_after")


def open_ports(known: Mapping[str, Role], spec: JobSpec, role: str) -> list[str]:
    return list(dict.fromkeys([*known_role(known, role).ports, *spec.roles[role].ports]))


def awaited_roles(known: Mapping[str, Role], spec: JobSpec, name: str) -> list[str]:
    role = spec.roles[name]
    named = {*role.start_after, *known_role(known, name).start_after}
    return [
        other
        for other, candidate in spec.roles.items()
        if other in named or (candidate.service and not role.service)
    ]


def check_order(known: Mapping[str, Role], spec: JobSpec) -> None:
    """Whether the roles could start, and the job end."""
    if all(role.service for role in spec.roles.values()):
        message = "every role is a service, so the job could never end; add one that works"
        raise InputError(message, field="roles")
    try:
        order = {name: awaited_roles(known, spec, name) for name in spec.roles}
        graphlib.TopologicalSorter(order).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        message = f"{' -> '.join(cycle)} wait for each other; remove one start_after"
        raise InputError(message, field=f"roles.{cycle[0]}.start_after") from None
