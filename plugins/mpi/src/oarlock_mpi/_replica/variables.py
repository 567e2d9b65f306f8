"""The variables that point either MPI at the job's replicas, and at nothing else."""

import re
from collections.abc import Iterable, Mapping

RANK_PROGRAM = "oarlock-rank"
# With these, an MPI would take its hosts or its rank from the batch job that Oarlock runs in.
_FOREIGN = re.compile(
    r"SLURM_(JOB_?ID|(JOB_|STEP_)?NODELIST|STEP_?ID|PROCID|MPI_TYPE)|PMIX?_(?!MCA_).*"
    r"|PBS_(JOBID|NODEFILE|ENVIRONMENT)|LSB_(JOBID|MCPU_HOSTS)|PE_HOSTFILE"
    r"|(I_MPI_)?HYDRA_(BOOTSTRAP|LAUNCHER_EXTRA_ARGS|RMK).*|(OMPI|PRTE)_MCA_plm_slurm_args"
)


def without_scheduler(env: "Mapping[str, str]") -> "dict[str, str]":
    return {name: value for name, value in env.items() if not _FOREIGN.fullmatch(name)}


def host_variables(folder: str, name: str) -> "dict[str, str]":
    """For the host files `NAME.openmpi` and `NAME.mpich`, and the agent, in a scratch folder."""
    agent, hosts = f"{folder}/agent/ssh", f"{folder}/{name}"
    return {
        "OMPI_MCA_orte_default_hostfile": f"{hosts}.openmpi",
        "OMPI_MCA_plm_rsh_agent": agent,
        "PRTE_MCA_prte_default_hostfile": f"{hosts}.openmpi",
        "PRTE_MCA_plm_ssh_agent": agent,
        "HYDRA_HOST_FILE": f"{hosts}.mpich",
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXEC": agent,
        "I_MPI_HYDRA_HOST_FILE": f"{hosts}.mpich",
        "I_MPI_HYDRA_BOOTSTRAP": "ssh",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC": agent,
    }


def launch_variables(hosts: int) -> "dict[str, str]":
    """Open MPI 4 reads OMPI_*, and Open MPI 5 reads PRTE_*."""
    return {
        # Only the leader has an agent. The daemons stay its children, and so end with it.
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "OMPI_MCA_orte_leave_session_attached": "1",
        "PRTE_MCA_prte_leave_session_attached": "1",
        "OMPI_MCA_plm_rsh_num_concurrent": str(hosts + 128),
        "PRTE_MCA_plm_ssh_num_concurrent": str(hosts + 128),
        "OMPI_MCA_orte_fork_agent": RANK_PROGRAM,
        "PRTE_MCA_odls_base_exec_agent": RANK_PROGRAM,
        # By default, every rank would get the leader's variables, its GPUs among them.
        "HYDRA_ENV": "none",
    }


def default_variables(*, shared_host: bool, on_loopback: "Iterable[str]") -> "dict[str, str]":
    """Those that the job may override. `on_loopback` are parts of Open MPI, such as `btl`."""
    env = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        # Each replica would bind its first rank to the first core that it sees.
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }
    if shared_host:
        env["OMPI_MCA_mpi_yield_when_idle"] = "1"
        env["PRTE_MCA_rmaps_default_mapping_policy"] = "slot"
    env.update({f"OMPI_MCA_{part}_tcp_if_include": "127.0.0.0/8" for part in on_loopback})
    return env


def node_variables(folder: str, *, shared_host: bool) -> "dict[str, str]":
    """Open MPI names its files after the machine, which several replicas may share."""
    env = dict.fromkeys(["OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"], folder)
    for part in ("btl_vader", "osc_sm", "osc_rdma") if shared_host else ():
        env[f"OMPI_MCA_{part}_backing_directory"] = folder
    return env
