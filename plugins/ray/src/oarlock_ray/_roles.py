"""Which replica is the head, and what each role must look like."""

from oarlock import InputError, JobSpec, RoleSpec

HEAD = "head"
# What a role with no command runs, as `status` shows it.
NODE_COMMAND = ("ray", "start")
# With their flags. A raylet whose agents choose their own ports gives them only seconds to do so.
NODE_PORTS = {
    "raylet": "node-manager-port",
    "agent-http": "dashboard-agent-listen-port",
    "agent-grpc": "dashboard-agent-grpc-port",
    "runtime-env": "runtime-env-agent-port",
    "metrics": "metrics-export-port",
}
_HEAD_PORTS = ("gcs", "dashboard", "dashboard-metrics", "autoscaler-metrics", *NODE_PORTS)


def head_role(spec: JobSpec) -> str:
    """The role with the command. Its first replica is the head, and any others are workers."""
    commanded = [name for name, role in spec.roles.items() if _has_command(role)]
    if (HEAD in spec.roles and HEAD not in commanded) or not commanded:
        name = HEAD if HEAD in spec.roles else next(iter(spec.roles))
        message = 'is required, as in command = "python train.py"'
        raise InputError(message, field=f"roles.{name}.command")
    head = HEAD if HEAD in commanded else commanded[0]
    for name in commanded:
        if name != head:
            message = f"a Ray job runs one command, and {head} has it; remove this one"
            raise InputError(message, field=f"roles.{name}.command")
    return head


def completed(spec: JobSpec) -> dict[str, RoleSpec]:
    """The roles with their ports and commands. The head's is first, so that it gets `run -i`."""
    head = head_role(spec)
    if head == HEAD and spec.roles[head].bounds[1] > 1:
        message = "a Ray cluster has one head; put further nodes in a role such as [roles.worker]"
        raise InputError(message, field=f"roles.{head}.replicas")
    if spec.roles[head].service:
        message = "the job ends with this role's command, so it is no service; remove this"
        raise InputError(message, field=f"roles.{head}.service")
    roles = {}
    for name in dict.fromkeys([head, *spec.roles]):
        role = spec.roles[name]
        ports = dict.fromkeys([*role.ports, *(_HEAD_PORTS if name == head else NODE_PORTS)])
        # The head would wait for the ports of a service, which open only once it has started.
        update = {"command": role.command or NODE_COMMAND, "ports": (*ports,), "service": False}
        roles[name] = role.model_copy(update=update)
        if len(ports) > 16:
            raise InputError("has over 16 together with Ray's own", field=f"roles.{name}.ports")
        if role.start_after:
            message = "Ray's nodes wait for each other by themselves; remove this"
            raise InputError(message, field=f"roles.{name}.start_after")
    return roles


def _has_command(role: RoleSpec) -> bool:
    return role.command not in (None, NODE_COMMAND)
