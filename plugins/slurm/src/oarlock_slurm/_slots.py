"""Keeps a sweep to `max_parallel`. Slurm runs one job of a name at a time, if asked to.

So the points share that many names. Any choice keeps to the limit, even one made after a restart
of the controller; an even one also uses all of it.
"""

import threading
from collections import Counter, defaultdict

from oarlock import Job


class Slots:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken = defaultdict[str, dict[str, int]](dict)

    def take(self, job: Job) -> str | None:
        """The name that the fewest of the sweep's live points have. None if there is no limit."""
        if not (job.point and (count := job.max_parallel)):
            return None
        with self._lock:
            taken = self._taken[job.point.sweep]
            taken.pop(job.id, None)
            used, first = Counter(taken.values()), job.point.index
            slots = ((first + n) % count for n in range(min(count, len(used) + 1)))
            taken[job.id] = min(slots, key=lambda slot: used[slot])
            return f"{job.point.sweep}.slot{taken[job.id]}"

    def free(self, job: Job) -> None:
        if job.point:
            with self._lock:
                self._taken[job.point.sweep].pop(job.id, None)
                if not self._taken[job.point.sweep]:
                    del self._taken[job.point.sweep]
