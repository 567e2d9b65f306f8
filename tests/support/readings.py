"""All that a home shows of its jobs, for comparing one release's view with another's."""

import json


def read_home(oarlock):
    jobs = {}
    for job in oarlock.json("list", "--all"):
        attempts = range(1, job["attempt"] + 1) if job["runtime"] == "local" else ()
        jobs[job["name"]] = {
            "status": job,
            "events": oarlock.json("events", job["id"]),
            "logs": [oarlock.log(job["id"], attempt=number) for number in attempts],
        }
    readings = {
        "jobs": jobs,
        "queues": oarlock.json("queue", "list"),
        "decisions": oarlock.json("history", "--all"),
    }
    return json.loads(json.dumps(readings).replace(str(oarlock.home), "HOME"))
