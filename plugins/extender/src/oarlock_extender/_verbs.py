"""The nine verbs, by their names in Volcano and in `Policy`."""

from oarlock import Policy

METHODS = {
    "onSessionOpen": "on_session_open",
    "onSessionClose": "on_session_close",
    "jobEnqueueable": "job_enqueueable",
    "queueOverused": "queue_overused",
    "predicate": "predicate",
    "prioritize": "prioritize",
    "jobReady": "job_ready",
    "preemptable": "preemptable",
    "reclaimable": "reclaimable",
}

# Additions to the protocol, for when Oarlock is at both ends. Volcano ignores them.
# A caller's name is a path, with one part for each client that the question has passed through.
CALLER_HEADER = "oarlock-caller"
REASON_HEADER = "oarlock-reason"

GPU_RESOURCE = "nvidia.com/gpu"
USER_KEY = "oarlock/user"

# Volcano's codes for a refused node: evictions might help, or would not.
UNSCHEDULABLE, UNRESOLVABLE = 2, 3


def overridden(policy: Policy) -> list[str]:
    return [
        verb
        for verb, method in METHODS.items()
        if getattr(type(policy), method) is not getattr(Policy, method)
    ]
