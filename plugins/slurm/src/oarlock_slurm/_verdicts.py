"""An attempt's record, as the states of its replicas and the cause of its end."""

import re
from dataclasses import replace
from typing import Any

from oarlock import Failure, Job, ReplicaState, RetryBudget
from oarlock_slurm._reasons import state_in
from oarlock_slurm._record import Record

_WORTH_AN_ALLOCATION = 60.0
_ENDED = ("succeeded", "failed", "terminated")


def replicas(job: Job, record: Record) -> list[ReplicaState]:
    known = record.state.get("replicas", {})
    states = [_replica(record, role, n, known.get(f"{role}-{n}", {})) for role, n in job.members()]
    first = states[0]
    if first.status == "pending" and record.waiting:
        states[0] = replace(first, reason=record.waiting)
    # The allocation holds resources until it ends, or is left to the next attempt.
    held = not (record.ended or (job.restarting and record.goes_on))
    if held and not any(state.live for state in states):
        states[0] = replace(first, live=True)
    return states


def _replica(record: Record, role: str, index: int, seen: dict[str, Any]) -> ReplicaState:
    def ours(time: float | None) -> float | None:
        return time and time + (record.skew or 0)

    status, finished = seen.get("status", "pending"), seen.get("finished")
    if status == "terminated" and not (record.over or record.ended):
        status, finished = "running" if "started" in seen else "pending", None  # ask Slurm why
    if status not in _ENDED and record.ended:
        status = "terminated"
    if status in _ENDED:
        finished = finished or record.ended_at or record.state.get("time")
    return ReplicaState(
        role=role,
        index=index,
        status=status,
        exit_code=seen.get("code") if status in _ENDED else None,
        reason=seen.get("reason", "") if status in ("pending", "failed") else "",
        live=status not in _ENDED,
        disrupted=status == "failed" and seen.get("disrupted", False),
        node=seen.get("node"),
        started_at=ours(seen.get("started")),
        finished_at=ours(finished),
    )


def failure(job: Job, record: Record) -> Failure | None:
    """None while it goes on, and if its replicas' own exits decide."""
    if record.over:
        return _by_the_agent(job, record)
    if not record.ended:
        return None
    if record.stopped_at:
        return Failure(message="it was stopped", requeue=True)
    if record.dropped:
        return _dropped(record)
    return _by_slurm(job, record)


def _dropped(record: Record) -> Failure:
    name = f"Slurm job {record.slurm_id}"
    if record.held:
        message = f"{name} was dropped, as an allocation that it waited for did not succeed"
        return Failure(message=message, requeue=True)
    return Failure(message=f"{name} was dropped, as its --dependency can never be met", fatal=True)


def _by_the_agent(job: Job, record: Record) -> Failure | None:
    match record.state["cause"]:
        case "stopped":
            return Failure(message="it was stopped", requeue=True)
        case "early":
            message = f"Slurm job {record.slurm_id} did not run, as {record.state['message']}"
            return Failure(message=message, requeue=True)
        case "unprepared":
            return Failure(message=f"could not start: {record.state['message']}", fatal=True)
        case "timeout":
            return _timed_out(job)
        case "limit":
            return _time_limit(job, record)
        case "port":
            one = next(r for r in record.state["replicas"].values() if r.get("taken"))
            message = f"port {one['taken']} is taken on {one['node']}; trying others"
            return Failure(message=message, requeue=True)
    return None


def _by_slurm(job: Job, record: Record) -> Failure:
    name, told = f"Slurm job {record.slurm_id}", state_in(record.output)
    vague = record.slurm_state in ("FAILED", "COMPLETED", "CANCELLED", "FORGOTTEN", "PENDING")
    state = (vague and (told or "NODE_FAIL" * record.node_down)) or record.slurm_state
    disruption = RetryBudget("max_disruptions", job.spec.max_disruptions)
    lines = [line.strip() for line in record.output.splitlines() if line.strip()]
    said = f": {' | '.join(lines[-3:])[-500:]}" if lines else ""
    match state:
        case "TIMEOUT":
            return _time_limit(job, record)
        case "CANCELLED":
            return Failure(
                message=f"{name} was cancelled outside Oarlock, as by scancel", fatal=True
            )
        case "DEADLINE":
            return Failure(message=f"{name} could not meet its --deadline", fatal=True)
        case "OUT_OF_MEMORY":
            return Failure(message=f"{name} ran out of memory; ask for more in resources.memory")
        case "PREEMPTED":
            return Failure(message=f"{name} was preempted", budget=disruption)
        case "NODE_FAIL" | "BOOT_FAIL":
            return Failure(message=f"{_lost(record)} ({name})", budget=disruption)
        case "PENDING" | "REQUEUED" | "REQUEUE_HOLD" | "SPECIAL_EXIT":
            return Failure(message=f"{name} was requeued by Slurm", budget=disruption)
    if record.claimed:
        said = said or "; its agent was killed, or its first node failed"
        return Failure(message=f"{name} ended without a verdict{said}", budget=disruption)
    if state == "FORGOTTEN" and not said:
        message = f"{name} left the queue without starting; it was probably cancelled"
        return Failure(message=message, fatal=True)
    # The fault may be one node's, so it is worth another try.
    hint = "; it printed nothing, so check that compute nodes see the runtime's folder"
    return Failure(message=f"{name} could not start{said or hint}", budget=disruption)


def _lost(record: Record) -> str:
    """The node is the one that Slurm named, or else the first, if that fell silent."""
    nodes = {name: one.get("node") for name, one in record.state.get("replicas", {}).items()}
    named = re.search(r"Node failure on ([\w.-]+)", record.output)
    node = named[1] if named else None if record.output else next(iter(nodes.values()), None)
    replica = next((name for name in nodes if node and nodes[name] == node), None)
    return f"{replica} was lost: node {node} failed" if replica else "one of its nodes failed"


def _time_limit(job: Job, record: Record) -> Failure:
    name = f"Slurm job {record.slurm_id}"
    # Pauses before restarts use up an allocation's time, but not the job's.
    starts = [
        one["started"] for one in record.state.get("replicas", {}).values() if "started" in one
    ]
    ran = (record.ended_at or record.state.get("time", 0)) - min(starts) if starts else 0
    if record.continues or (job.time_left or 0) - ran > _WORTH_AN_ALLOCATION:
        message = f"{name} reached its time limit; the job goes on in a further allocation"
        return Failure(message=message, requeue=True)
    if job.spec.timeout:
        return _timed_out(job)
    fix = "with a timeout, a job gets that long, in several allocations if need be"
    return Failure(message=f"{name} reached its time limit; {fix}", fatal=True)


def _timed_out(job: Job) -> Failure:
    limit = job.spec.model_dump(mode="json", include={"timeout"})["timeout"]
    return Failure(message=f"timed out: it ran for its timeout of {limit}", fatal=True)
