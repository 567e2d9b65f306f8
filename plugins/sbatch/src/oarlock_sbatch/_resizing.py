"""Lets a job's own size, as flags change it, outrank the directives that only Slurm follows."""

from oarlock import JobSpec
from oarlock_sbatch._options import BatchOptions


def without_stale_directives(spec: JobSpec, options: BatchOptions) -> JobSpec:
    if not (written := options.written_size):
        return spec
    role = spec.roles["worker"]
    other_nodes, other_gpus = role.replicas != written.replicas, role.resources.gpu != written.gpu
    stale = {
        "--nodes": other_nodes,
        "--gpus": other_nodes or other_gpus,
        **dict.fromkeys(("--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"), other_gpus),
        # The reader passes these on only as 0, for all of a node's memory and for no time limit.
        **dict.fromkeys(("--mem", "--mem-per-cpu", "--mem-per-gpu"), "memory" in role.resources),
        "--time": spec.timeout is not None,
    }
    kept = []
    for word in spec.options.get("slurm", {}).get("sbatch", ()):
        flag, _, value = word.partition("=")
        if flag == "--gres" and other_gpus:
            rest = [one for one in value.split(",") if one.split(":")[0] not in ("gpu", "gres/gpu")]
            kept += [f"--gres={','.join(rest)}"] if rest else []
        elif not stale.get(flag):
            kept.append(word)
    tables = {name: dict(table) for name, table in spec.options.items()}
    if tables.get("slurm", {}).pop("sbatch", None) and kept:
        tables["slurm"]["sbatch"] = kept
    if other_nodes:
        tables["sbatch"].pop("spread", None)
    if other_nodes or role.processes != written.processes:
        tables["sbatch"].pop("ntasks", None)
    return spec.model_copy(update={"options": tables})
