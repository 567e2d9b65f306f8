"""Why a Workload's pods wait, in Kueue's own words. Pure."""

from oarlock import Manifest

NO_WORKLOAD = (
    "Kueue has not made the gang's Workload yet; if that lasts, its controller is not running, "
    "or the job names a WorkloadPriorityClass that does not exist"
)


def why_waiting(workload: Manifest) -> str:
    """Empty once it is admitted, as the pods then have their own reasons."""
    name, spec = workload["metadata"]["name"], workload.get("spec", {})
    status = workload.get("status", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}

    def holds(kind: str) -> bool:
        return bool(conditions.get(kind, {}).get("status") == "True")

    def because(kind: str) -> str:
        message = conditions.get(kind, {}).get("message")
        return f": {message}" if message else ""

    if holds("Finished"):
        return f"Kueue has ended Workload {name}{because('Finished')}"
    if spec.get("active") is False:
        return f"Kueue holds the gang, as Workload {name} is deactivated"
    if not holds("QuotaReserved"):
        queue = spec.get("queueName")
        return f"Kueue has not admitted the gang to LocalQueue {queue}{because('QuotaReserved')}"
    if holds("Admitted"):
        return ""
    checks = [
        f"admission check {check['name']} is {check['state']}"
        + (f" ({check['message']})" if check.get("message") else "")
        for check in status.get("admissionChecks", ())
        if check["state"] != "Ready"
    ]
    waiting = "Kueue has reserved the gang's quota, but not admitted it"
    return f"{waiting}: {', '.join(checks)}" if checks else f"{waiting}{because('Admitted')}"
