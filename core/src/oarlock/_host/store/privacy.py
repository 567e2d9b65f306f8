"""Which jobs are private: those of a private queue, and those that one left behind when it went."""

import json
from collections.abc import Collection

from oarlock._host.store.facts import Fact
from oarlock._host.store.store import Store
from oarlock._host.store.sweeps import SWEEP

# Each private queue, and when the last of its private jobs was submitted; NULL for all of them.
_PRIVATE = """SELECT runtime || '/' || name, NULL FROM queues
    WHERE json_extract(record, '$.private')
    UNION ALL SELECT substr(key, 9), 0 + value FROM meta WHERE key GLOB 'private:*'"""
_JOBS = """SELECT jobs.id, runtime, queue,
    json_extract(record, '$.user', '$.submitted_at', '$.resumed', '$.output_of')
    FROM json_each(?) CROSS JOIN jobs ON jobs.id = value"""
_POINTS = f"""SELECT runtime, queue, min(json_extract(record, '$.submitted_at'))
    FROM jobs INDEXED BY jobs_by_sweep WHERE {SWEEP} = ? GROUP BY 1, 2"""


def keep_private(store: Store, runtime: str, queue: str, now: float) -> None:
    """A private queue goes. Its jobs stay private, even if another queue takes its name."""
    sql = """SELECT max(json_extract(record, '$.submitted_at')) FROM jobs
        WHERE runtime = ? AND queue = ?"""
    last = store.query(sql, runtime, queue)[0][0]
    Fact[float](store, "private:").set(max(now, last or now), f"{runtime}/{queue}")


def hidden(
    store: Store, ids: Collection[str], user: str, queues: Collection[str]
) -> dict[str, str]:
    """As `Hosting.hidden` describes.

    A sweep is private if any of its points is, and so is a job that has a private one's output.
    """
    # A queue that has gone has no members: a token with its name may be for a later queue.
    rows = store.query(_PRIVATE)
    private = [(key, last) for key, last in rows if last or key.partition("/")[2] not in queues]
    if not private:
        return {}

    def is_private(runtime: str, queue: str, submitted_at: float) -> bool:
        key = f"{runtime}/{queue}"
        return any(key == name and (last is None or submitted_at <= last) for name, last in private)

    places: dict[str, list[tuple[str, str, float]]] = {}
    gone = {*ids}
    for job_id, runtime, queue, keys in store.query(_JOBS, json.dumps([*gone])):
        gone.remove(job_id)
        owner, submitted_at, *shares_output = json.loads(keys)
        if not (user and owner == user):
            job = store.get(job_id, peek=True) if any(shares_output) else None
            sharing = store.sharing_output(job) if job else []
            places[job_id] = [(runtime, queue, submitted_at)]
            places[job_id] += [(one.runtime, one.queue, one.submitted_at) for one in sharing]
    for sweep in filter(None, map(store.sweeps.get, [*gone])):
        gone.remove(sweep.id)
        if not (user and sweep.user == user):
            places[sweep.id] = [(sweep.runtime, sweep.queue, sweep.submitted_at)]
            places[sweep.id] += store.query(_POINTS, sweep.id)
    found = {key: row[1] for key, rows in places.items() for row in rows if is_private(*row)}
    return found | dict.fromkeys(gone, "")
