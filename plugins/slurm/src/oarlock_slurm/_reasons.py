"""Slurm's reasons, in plain words."""

import re
import time

from oarlock_slurm._queue import Row
from oarlock_slurm._record import Record

_OWN_LIMIT = 'set a shorter timeout, or each allocation\'s limit with sbatch = ["--time=..."]'
# The first pattern that matches applies.
_WAITING = {
    "None": "it has not been considered yet",
    "Priority": "other jobs are ahead of it",
    "Resources": "it is next, and waits for enough free resources",
    "BeginTime": "its earliest start has not come",
    "Dependency": "it waits for another job, or for its turn in its sweep",
    "DependencyNeverSatisfied": "the job that it waits for has failed, so it will never start",
    "JobHeldUser": "you are holding it; `scontrol release` lets it go",
    "JobHeldAdmin": "an administrator is holding it",
    "Licenses": "it waits for a licence",
    "Reservation": "it waits for its reservation",
    "Partition(Down|Inactive)": "its partition is closed",
    "PartitionTimeLimit|.*MaxWall.*": f"its time limit is longer than allowed; {_OWN_LIMIT}",
    "Partition(NodeLimit|Config)|BadConstraints": "its partition can never give what it asks for",
    ".*[Mm]aintenance.*": "it could not finish before maintenance; a shorter timeout may fit",
    "ReqNodeNotAvail.*|Nodes required.*|NodeDown": "nodes that it needs are down or reserved",
    "Invalid(Account|QOS)|(Account|QOS)NotAllowed": "its account or QOS is not allowed there",
    "(QOS|Assoc)Max.*(PerJob|PerNode).*": "it asks for more than one job may have",
    "(QOS|Assoc)Min.*": "it asks for less than the site's minimum",
    "(QOS|Assoc)Grp.*Min(ute)?s.*": "your group's budget of computing time does not cover it",
    "(QOS|Assoc)Grp.*": "your group is using all that it may",
    "(QOS|Assoc|Max).*": "your other jobs are using all that you may",
}
# What Slurm prints into a job's output as it ends it. Unlike the queue, this is never forgotten.
_ENDINGS = {
    "exceeded memory limit": "OUT_OF_MEMORY",
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE|Node failure on": "NODE_FAIL",
    "DUE TO JOB REQUEUE": "REQUEUED",
    r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+( DUE to SIGNAL \w+)? \*\*\*": "CANCELLED",
    # Last, as it may be about an earlier attempt.
    "oom[-_]kill|Out Of Memory": "OUT_OF_MEMORY",
}


def waiting(record: Record, row: Row | None, problem: str) -> str:
    if not record.slurm_id:
        return ""
    name = f"Slurm job {record.slurm_id}"
    if problem:
        return f"{name} was submitted, but {problem}"
    if row is None:
        return ""
    if row.state != "PENDING":
        booting = row.state == "CONFIGURING"
        return f"{name} is {'waiting for its nodes to boot' if booting else 'starting'}"
    why = next((f"{text} " for key, text in _WAITING.items() if re.fullmatch(key, row.reason)), "")
    estimate = "Slurm has no estimate of its start yet"
    if row.start:
        when = time.strftime("%a %d %b %H:%M", time.localtime(row.start + (record.skew or 0)))
        estimate = f"estimated start {when}"
    return f"{name} is waiting: {why}({row.reason}); {estimate}"


def state_in(output: str) -> str:
    """The state that a job's output shows it to have ended in, if any."""
    return next((state for key, state in _ENDINGS.items() if re.search(key, output)), "")
