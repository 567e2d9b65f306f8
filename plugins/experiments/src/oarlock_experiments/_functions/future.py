"""A future that stands for a job."""

import concurrent.futures
import logging
import threading
from typing import Literal, TypeVar

from oarlock import Client, JobStatus, NotFoundError, OarlockError
from oarlock_experiments._functions.outcomes import Outcome

_T = TypeVar("_T")
_NOT_STARTED = (JobStatus.QUEUED, JobStatus.PENDING, JobStatus.SUSPENDED)
log = logging.getLogger("oarlock.executor")


class JobFuture(concurrent.futures.Future[_T]):
    """The result of the job `job_id`.

    To its base class it is pending until it is done, since that cannot cancel a running call.
    """

    def __init__(self, client: Client, job_id: str) -> None:
        super().__init__()
        self.job_id = job_id
        self._client = client
        self._started = False
        self._deciding = threading.RLock()
        self._fate: Literal["cancelled", "finished"] | None = None

    def __repr__(self) -> str:
        state = self._fate or ("running" if self._started else "pending")
        return f"<JobFuture of {self.job_id}: {state}>"

    def running(self) -> bool:
        """Whether the job has started, and has not yet ended."""
        return self._started and not self.done()

    def cancel(self) -> bool:
        """Stop the job, even a running one. False if the call is over, or the request failed."""
        with self._deciding:
            if first := self._fate is None:
                try:
                    self._client.stop(self.job_id, wait=False)
                except NotFoundError:
                    pass
                except OarlockError as error:
                    log.warning("could not stop job %s: %s", self.job_id, error)
                    return False
                self._fate = "cancelled"
        if self._fate == "finished":
            return False
        try:
            return super().cancel()
        finally:
            if first:
                self.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`

    def _observe(self, status: JobStatus) -> None:
        if not (status.final or status == JobStatus.TERMINATING):
            self._started = status not in _NOT_STARTED

    def _finish(self, outcome: Outcome) -> None:
        with self._deciding:
            if self._fate:
                return
            self._fate = "finished"
        try:
            if outcome.error is None:
                self.set_result(outcome.value)
            else:
                self.set_exception(outcome.error)
        except BaseException:  # such as a callback's sys.exit(), which must not end the watcher
            log.exception("a callback of %r failed", self)
