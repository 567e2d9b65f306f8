"""Off Slurm: the stand-ins for scontrol and hostname, and for the commands that cannot work."""

import os
import shutil

from . import hosts, job
from .job import RefusedError


def main(name: str, *words: str) -> int:
    try:
        if name == "scontrol":
            print("\n".join(_scontrol([word for word in words if not word.startswith("-")])))
        elif name == "hostname":
            _hostname(*words)
        elif name in ("module", "ml"):
            job.warn(f"`{name} {' '.join(words)}` did nothing, as there are no modules here")
        else:
            raise RefusedError("it works only on Slurm")
    except RefusedError as error:
        job.warn(f"`{' '.join([name, *words])[:80]}` failed: {error}")
        return 1
    return 0


def _scontrol(words: "list[str]") -> "list[str]":
    env = os.environ
    verb, entity, *rest = [*words, "", ""][: max(2, len(words))]
    entity, _, joined = entity.partition("=")
    if verb == "show" and entity in ("hostname", "hostnames"):
        return hosts.expand(joined or ",".join(rest) or env.get("SLURM_JOB_NODELIST", ""))
    if verb == "show" and entity in ("hostlist", "hostlistsorted") and rest:
        return [",".join(hosts.expand(rest[0]))]
    own = env.get("SLURM_JOB_ID")
    if verb == "show" and entity in ("job", "jobid") and {joined, *rest} <= {"", own}:
        nodes, about = hosts.nodes(), job.load()
        return [
            f"JobId={own} JobName={env.get('SLURM_JOB_NAME')}",
            "   JobState=RUNNING",
            f"   NodeList={','.join(nodes)}",
            f"   BatchHost={nodes[0]}",
            f"   NumNodes={len(nodes)} NumCPUs={sum(about['cpus'])} NumTasks={sum(about['tasks'])}",
            f"   WorkDir={env.get('SLURM_SUBMIT_DIR')}",
        ]
    raise RefusedError("off Slurm, scontrol can only show hostnames, a hostlist and this job")


def _hostname(*words: str) -> None:
    """The node's name. The machine's own is not in the job's list, nor known to the other nodes."""
    node = hosts.nodes()[int(os.environ["OARLOCK_INDEX"])]
    if set(words) <= {"-s", "--short", "-f", "--fqdn", "--long", "-A", "--all-fqdns"}:
        print(node)
    elif set(words) <= {"-i", "--ip-address", "-I", "--all-ip-addresses"}:
        print(hosts.address(node))
    else:
        program = shutil.which("hostname", path=os.defpath)
        if not program:
            raise RefusedError("this machine has no hostname")
        os.execv(program, [program, *words])
