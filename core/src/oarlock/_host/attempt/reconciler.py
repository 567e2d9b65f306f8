"""Moves one job towards its stored intent: observe, decide, commit, act."""

import contextlib
import errno
import logging
from collections.abc import Callable

from oarlock._contracts.job import JobInterface
from oarlock._host import lifecycle
from oarlock._host.admission.shortfall import Shortfalls
from oarlock._host.attempt.gang_defaults import GangDefaults
from oarlock._host.attempt.removal import remove_job, remove_unchanged_code
from oarlock._host.commit import commit
from oarlock._host.host import Host
from oarlock._host.inputs import attempt_to_launch, missing_input
from oarlock._host.store.record import JobRecord, replace
from oarlock._host.store.store import StaleError
from oarlock._host.usage import record_usage
from oarlock._model.attempt import AttemptStatus, Failure
from oarlock._model.errors import OarlockError, UnavailableError, describe
from oarlock._model.job import JobStatus

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 1.0
_MAX_RETRY = 15.0
# The machine is short of something, which is no fault of the job's.
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Reconciler:
    """`watch` is given each handler before it is used, and `changed` each runtime whose
    admission may now decide differently."""

    def __init__(
        self, host: Host, watch: Callable[[JobInterface], None], changed: Callable[[str], None]
    ) -> None:
        self._host = host
        self._watch = watch
        self._changed = changed
        self._defaults = GangDefaults(host)
        self._unseen = set(host.store.active_ids(queued=False))
        self._note_unseen()

    def reconcile(self, job_id: str) -> float | None:
        """Act until the job is at rest. Returns the seconds after which to look again.

        An exception means that a plugin or the store failed, and the job says so.
        """
        try:
            return self._reconcile(job_id)
        finally:
            if job_id in self._unseen:
                self._unseen.discard(job_id)
                if not self._unseen:
                    self._note_unseen()

    def _note_unseen(self) -> None:
        fact = self._host.store.facts.catching_up
        with contextlib.suppress(OarlockError):  # a full disk must not stop the controller
            if self._unseen:
                fact.set(True)
            else:
                fact.forget()

    def _reconcile(self, job_id: str) -> float | None:
        job = self._host.store.get(job_id)
        while job:
            try:
                after, seen = self._step(job)
            except StaleError:
                job = self._host.store.get(job_id)
                continue
            except Exception as error:
                self.report(job_id, describe(error))
                raise
            if after is None:
                break
            # A job that comes after this one may be handed over once this one is launched.
            launched = after.launched and not job.launched and after.status == JobStatus.PENDING
            if launched or (after.status, after.holding) != (job.status, job.holding):
                self._changed(job.runtime)
            if after.point and after.status.final and job.open:
                remove_unchanged_code(self._host, after)
            if _stage(after) == _stage(job):
                return self._pause(after, seen)
            job = after
        return None

    def report(self, job_id: str, problem: str) -> None:
        with self._host.store.transaction():
            if job := self._host.store.get(job_id):
                new = replace(job, problem=problem)
                # A plugin that hangs has the job's worker, so nobody else would grant this.
                if job.request == "abandon":
                    new = lifecycle.advance(new, self._host.clock())
                commit(self._host, job, new)

    def _now(self) -> float:
        """If the clock was stepped, the job has changed, and a decision from before is stale."""
        self._host.clock_steps.follow()
        return self._host.clock()

    def _pause(self, job: JobRecord, seen: AttemptStatus | None) -> float | None:
        deadline = lifecycle.next_deadline(job, seen)
        pause = None if deadline is None else max(0.01, deadline - self._host.clock())
        if job.open and (job.ending or not job.launched):
            # The longer it has taken, the less often it is worth asking.
            since = (job.ending_at if job.ending else job.waiting_since) or 0.0
            retry = min(max((self._host.clock() - since) / 10, _RETRY_SECONDS), _MAX_RETRY)
            return min(pause or retry, retry)
        return pause

    def _step(self, job: JobRecord) -> tuple[JobRecord | None, AttemptStatus | None]:
        host = self._host
        if job.needs_newer and not (job.state_known and _asked_to_end(job)):
            return None, None
        if job.status.final and job.deleting:
            remove_job(host, job, keep_output=job.deleting == "keep-output")
            return None, None
        advanced = job if self._catching_up(job) else lifecycle.advance(job, self._now())
        paused = job.status == JobStatus.RESTARTING and not job.open
        if job.spec.preload and paused and advanced is not job and not advanced.open:
            # What was kept for the next attempt is not needed after all.
            with contextlib.suppress(OarlockError):
                host.plugins.handler(job).runtime.release(host.attempt(job))
        if advanced is not job or not job.open:
            return commit(host, job, self._with_shortfall(job, advanced)), None
        handler = host.plugins.handler(job)
        self._watch(handler)
        if job.ending:
            return self._wind_down(job, handler)
        new, obstacle = (job, "") if job.launched else self._launch(job, handler)
        if new.ending or new.binding != job.binding:
            return commit(host, job, new), None
        if new.relabel and new.launched:
            handler.update(host.attempt(new))
            new = replace(new, relabel=False)
        if new.launched and new.blocked:  # its runtime holds it, and we judge its dependencies
            return commit(host, job, new), None
        seen = handler.get_status(host.attempt(new))
        if obstacle and seen.phase == "pending":
            seen = replace(seen, reason=obstacle)
        cause = ""
        if lifecycle.is_stalled(new, seen, now := self._now()):
            cause = self._inspect("explain_stall", new, handler, seen)
            # That took a while, in which the job may have printed or ended.
            seen = handler.get_status(host.attempt(new))
            now = self._now()
        elif seen.phase == "running" and new.status == JobStatus.RUNNING:
            remark = self._inspect("remark", new, handler, seen)
            seen = replace(seen, reason="; ".join(filter(None, [seen.reason, remark])))
        return commit(host, job, lifecycle.observe(new, seen, now, cause)), seen

    def _inspect(
        self, method: str, job: JobRecord, handler: JobInterface, seen: AttemptStatus
    ) -> str:
        try:
            ask = getattr(self._host.plugins.inspector, method, None)
            return str(ask(handler.runtime, self._host.attempt(job), seen.replicas)) if ask else ""
        except Exception:
            _log.debug("%s: the inspector failed", job.id, exc_info=True)
            return ""

    def _catching_up(self, job: JobRecord) -> bool:
        """Whether a request to stop must wait for attempts that ran while nobody looked.

        They are stopped at once, but each is still recorded, and the last may have succeeded.
        """
        asked = job.request in ("stop", "kill", "suspend") and (job.restarting or not job.ending)
        if not (asked and job.open and job.binding.runtime_restarts):
            return False
        attempt = replace(self._host.attempt(job), restarting=False)
        handler = self._host.plugins.handler(job)
        if behind := handler.runtime.has_restarted(attempt):
            handler.stop(attempt, force=job.request == "kill")
        return behind

    def _launch(self, job: JobRecord, handler: JobInterface) -> tuple[JobRecord, str]:
        """Have the framework create the pods. Returns the job as it then is, and why it waits."""
        host = self._host
        try:
            if job.point:  # a sweep makes no folders for the points that wait
                host.home.job_folder(job.id).mkdir(parents=True, exist_ok=True)
            handler.submit(attempt_to_launch(host, job, host.store.environment(job)))
            given = handler.runtime.launch_warnings(host.attempt(job))
            warnings = (*given, *missing_input(host, job))
        except UnavailableError as error:
            return self._defaults.fall_back(job, handler.gang) or job, str(error)
        except (Exception, SystemExit) as error:
            if isinstance(error, OSError) and error.errno in _SHORTAGES:
                return job, f"cannot start yet: {error}"
            failure = Failure(message=f"could not start: {describe(error)}", fatal=True)
            return lifecycle.fail(job, failure, host.clock()), ""
        return replace(job, launched=True, warnings=warnings), ""

    def _wind_down(self, job: JobRecord, handler: JobInterface) -> tuple[JobRecord, AttemptStatus]:
        host = self._host
        attempt = host.attempt(job)
        moved = job.ending and job.ending.then in (JobStatus.QUEUED, JobStatus.SCALING)
        # Admission may decide otherwise about the next attempt, so that one is not stopped.
        spared = moved and handler.runtime.has_restarted(attempt)
        if not (spared and lifecycle.is_interrupted(job, handler.get_status(attempt))):
            handler.stop(attempt, force=job.request == "kill")
        seen = handler.get_status(attempt)
        # Asked again, since a runtime may restart until the moment that the stop reaches it.
        if lifecycle.is_interrupted(job, seen) and handler.runtime.has_restarted(attempt):
            return commit(host, job, lifecycle.follow_restart(job, seen, host.clock())), seen
        if seen.live:
            return commit(host, job, lifecycle.observe(job, seen, host.clock())), seen
        job = commit(host, job, lifecycle.reconsider(job, seen, host.clock()))
        try:
            warnings, lost = handler.runtime.keep_outputs(attempt), ""
        except UnavailableError:
            raise
        except OarlockError as error:
            warnings, lost = (), f"its outputs were not kept: {error}"
        handler.delete(attempt)
        record_usage(attempt)
        closed = lifecycle.close_attempt(job, seen, host.clock())
        closed = lifecycle.note_outputs(closed, warnings, lost)
        return commit(host, job, closed, seen.replicas), seen

    def _with_shortfall(self, old: JobRecord, new: JobRecord) -> JobRecord:
        """A job that timed out in its queue keeps a note of what it lacked."""
        if old.status != JobStatus.QUEUED or new.status != JobStatus.FAILED or old.wait.note:
            return new
        return replace(new, reason=f"{new.reason}; {Shortfalls(self._host).explain(old)}")


def _asked_to_end(job: JobRecord) -> bool:
    return bool(
        job.request or job.deleting or (job.ending and job.ending.then == JobStatus.SUSPENDED)
    )


def _stage(job: JobRecord) -> tuple[object, ...]:
    """When this changes, there is more to do at once."""
    return job.attempt, job.open, job.ending, job.request, job.status.final
