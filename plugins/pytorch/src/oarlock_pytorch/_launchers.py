"""Fits a command's own launcher to the job: its size, and where it finds its peers.

torchrun reads all of that from PET_* variables. The other launchers read only their flags.
"""

from collections.abc import Mapping

from oarlock import InputError, JobSpec, Replica, RoleSpec
from oarlock_pytorch._calls import Call, number

MAX_PROCESSES = 1024  # the job file's own limit
_COUNT = {
    "torchrun": "nproc-per-node",
    "accelerate": "num-processes",
    "fabric": "devices",
    "deepspeed": "num-gpus",
}


def default_processes(role: RoleSpec) -> int:
    return role.processes if role.processes > 1 else min(role.resources.gpu, MAX_PROCESSES) or 1


def count_flag(call: Call) -> str:
    """The flag that sets how many processes it starts, as its manual spells it."""
    name = _COUNT[call.launcher]
    return f"--{name if call.launcher == 'torchrun' else name.replace('-', '_')}"


def count_is_known(call: Call) -> bool:
    """False where a variable, a file or the machine decides how many processes it starts."""
    if call.launcher == "deepspeed" and call.options.keys() & {"include", "exclude"}:
        return False
    if _counts_in_a_file(call):
        return False
    return _COUNT[call.launcher] not in call.options or _given(call) is not None


def processes(spec: JobSpec, name: str, call: Call) -> int:
    """How many processes the call will start in each replica of the role."""
    role, given = spec.roles[name], _given(call)
    if given is None:
        return role.processes if _counts_in_a_file(call) else default_processes(role)
    flag = f"{count_flag(call)} {call.options[_COUNT[call.launcher]]}"
    if call.launcher == "accelerate":
        given = _per_machine(spec, name, call, given)
    if not 1 <= given <= MAX_PROCESSES:
        message = f"{count_flag(call)} is {given}; choose 1 to {MAX_PROCESSES}"
        raise InputError(message, field=f"roles.{name}.command")
    if role.processes not in (1, given):
        message = f"is {role.processes}, but the command has {flag}; remove one"
        raise InputError(message, field=f"roles.{name}.processes")
    return given


def check(spec: JobSpec, name: str, call: Call) -> None:
    """Refuses what would split the gang, or leave it waiting."""
    options = call.options
    low, high = (sum(role.bounds[end] for role in spec.roles.values()) for end in (0, 1))
    if call.launcher == "deepspeed":
        if high > 1 and not options.keys() & {"hostfile", "no-ssh"}:
            raise InputError(
                "deepspeed would train alone in each replica; run the script itself, as in "
                '"python train.py", with processes = the GPUs of one replica',
                field=f"roles.{name}.command",
            )
        return
    flag = {"torchrun": "nnodes", "accelerate": "num-machines", "fabric": "num-nodes"}[
        call.launcher
    ]
    if call.launcher == "accelerate" and options.get(flag) == "1":
        return  # written to silence its warning about defaults
    nodes = [number(bound) for bound in options.get(flag, "").split(":")]
    node_rank = number(options.get("node-rank", ""))
    # The default rendezvous waits for the top of a range; the others take any size in it.
    fewest, most = nodes[-1 if options.get("rdzv-backend", "static") == "static" else 0], nodes[-1]
    if "standalone" in options and high > 1:
        problem = "--standalone would have each replica train alone"
    elif fewest is not None and most is not None and not fewest <= low <= high <= most:
        size = f"{low} to {high}" if low < high else low
        problem = f"--{flag} {options[flag]} is not the job's number of replicas, {size}"
    elif node_rank is not None and spec.roles[name].bounds[1] > 1:
        problem = f"--node-rank {node_rank} would give every replica the same rank"
    else:
        return
    message = f"{problem}; remove the flag, as Oarlock tells {call.launcher} its peers"
    raise InputError(message, field=f"roles.{name}.command")


def flags(replica: Replica, call: Call, port: int) -> list[str]:
    """What to add to the call. `port` is the replica's own."""
    build = {"accelerate": _accelerate, "fabric": _fabric, "deepspeed": _deepspeed}
    if call.launcher not in build:
        return []
    added = build[call.launcher](replica, call, port)
    return [word for flag, value in added.items() for word in (flag, str(value))]


def _counts_in_a_file(call: Call) -> bool:
    in_file = call.launcher == "accelerate" and "config-file" in call.options
    return in_file and "num-processes" not in call.options


def _given(call: Call) -> int | None:
    text = call.options.get(_COUNT[call.launcher], "")
    if call.launcher == "fabric" and "," in text and "$" not in text:
        return len([device for device in text.split(",") if device])
    return number(text)


def _per_machine(spec: JobSpec, name: str, call: Call, given: int) -> int:
    """Accelerate counts the processes of all machines, but by default believes in one machine."""
    role, replicas = spec.roles[name], sum(role.replicas for role in spec.roles.values())
    if call.options.get("num-machines", "1") == "1" and given == default_processes(role):
        return given
    if given % replicas:
        message = f"--num_processes {given} cannot be shared between {replicas} replicas; remove it"
        raise InputError(message, field=f"roles.{name}.command")
    return given // replicas


def _accelerate(replica: Replica, call: Call, port: int) -> Mapping[str, object]:
    machines, role = sum(replica.job.sizes.values()), replica.spec
    # The job's `processes` outrank a configuration file; a count of its GPUs does not.
    outranks = role.processes > 1 and _counts_in_a_file(call)
    added: dict[str, object] = {"--num_machines": machines, "--machine_rank": replica.rank}
    if machines == 1:
        # If the job says nothing, its configuration file or the machine decides.
        said = count_is_known(call) and (role.processes > 1 or role.resources.gpu)
        if outranks or (said and "num-processes" not in call.options):
            added["--num_processes"] = role.processes
        return added | {"--main_process_ip": replica.host, "--main_process_port": port}
    if outranks or count_is_known(call):
        added["--num_processes"] = machines * role.processes
    if "deepspeed-multinode-launcher" not in call.options:
        added["--deepspeed_multinode_launcher"] = "standard"  # the default needs ssh
    return added | {"--main_process_ip": "$MASTER_ADDR", "--main_process_port": "$MASTER_PORT"}


def _fabric(replica: Replica, call: Call, port: int) -> Mapping[str, object]:
    """It calls torchrun, where PET_RDZV_ENDPOINT outranks its address and port."""
    nodes = sum(replica.job.sizes.values())
    wanted = {"devices": replica.spec.processes, "num-nodes": nodes, "node-rank": replica.rank}
    return {f"--{name}": value for name, value in wanted.items() if name not in call.options}


def _deepspeed(replica: Replica, call: Call, port: int) -> Mapping[str, object]:
    if sum(replica.job.sizes.values()) > 1:
        return {}  # the job gave it a host file
    role = replica.spec
    added: dict[str, object] = {"--master_port": port}
    # With --num_gpus it drops CUDA_VISIBLE_DEVICES, and takes the machine's first GPUs.
    if count_is_known(call) and role.processes == role.resources.gpu:
        if _given(call) == role.processes:
            added["--num_gpus"] = -1
    elif count_is_known(call) and "num-gpus" not in call.options and role.processes > 1:
        added["--num_gpus"] = role.processes
    return added
