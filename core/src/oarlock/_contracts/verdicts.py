"""Decides which replica a failure is blamed on, and puts its cause into words."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Protocol

from oarlock._contracts.error_lines import describe_exit, last_lines, readable_lines
from oarlock._model.attempt import Failure, Job, RetryBudget
from oarlock._model.job import ReplicaState
from oarlock._model.log import LogPage, LogRequest

NO_INPUT = "a job has no standard input unless it is started with `oarlock run -i`"
INPUT_CUT_SHORT = (
    "`run -i` ended before its input did, or was cut off, so the job may have read only a part"
)
_TAIL_BYTES = 1 << 16
_ADVISED_LINES = 4
_MAX_PATH_LINE = 5000
_WANTED_INPUT = re.compile(r"BdbQuit|EOFError: EOF when reading a line|\(Pdb\)|ipdb>")
_MISSING = re.compile(
    r"(?i)no such file|not ?found|not exist|no module named|can(no|')t (open|find)"
)


class Framework(Protocol):
    """What is asked of a `ReplicatedJob`."""

    def get_log(self, job: Job, request: LogRequest) -> LogPage: ...
    def find_error(self, lines: Sequence[str]) -> str | None: ...
    def inner_exit_codes(self, lines: Sequence[str]) -> Collection[int]: ...
    def is_collateral(self, error: str) -> bool: ...
    def retry_budget(self, job: Job, failed: ReplicaState) -> RetryBudget | None: ...


def blame(
    handler: Framework,
    job: Job,
    failed: Sequence[ReplicaState],
    replicas: Sequence[ReplicaState],
) -> Failure:
    """The earliest failure that is not the consequence of another."""
    secondary = None
    for replica in sorted(failed, key=lambda r: (not r.disrupted, r.finished_at or 0)):
        if replica.disrupted:
            budget = RetryBudget("max_disruptions", job.spec.max_disruptions)
            return Failure(message=f"{replica.name} {replica.reason}", budget=budget)
        lines = _tail(handler, job, replica)
        # A process that was killed raised nothing; a traceback in its log was handled.
        killed = replica.exit_code == 128 + 9
        error = None if killed else handler.find_error(lines)
        codes = {replica.exit_code, *handler.inner_exit_codes(lines)}
        failure = Failure(
            message=f"{replica.name} {describe_exit(replica)}{_cause(job, error, lines)}",
            fatal=not codes.isdisjoint(job.spec.fatal_exit_codes),
            budget=handler.retry_budget(job, replica),
        )
        if killed or replica.reason or not handler.is_collateral(error or last_lines(lines)):
            return failure
        secondary = secondary or replace(failure, collateral=True)
    assert secondary is not None
    # The culprit may have closed its sockets and printed its error, but not yet exited.
    for replica in replicas:
        if replica.status in ("running", "terminated"):
            cause = handler.find_error(_tail(handler, job, replica))
            if cause and not handler.is_collateral(cause):
                message = f"{replica.name} raised {cause}{_advice(job, cause)}"
                return replace(secondary, message=message)
    return secondary


def _tail(handler: Framework, job: Job, replica: ReplicaState) -> list[str]:
    request = LogRequest(replica=replica.name, position="end", max_bytes=_TAIL_BYTES)
    return readable_lines(handler.get_log(job, request).data)


def _cause(job: Job, error: str | None, lines: Sequence[str]) -> str:
    """A program's last words need not be an error, so they are marked as only its output."""
    said = error or last_lines(lines)
    if error or (len(lines) == 1 and said.startswith(("oarlock: cannot ", "cannot run "))):
        return f": {said}{_advice(job, said)}"
    whole = " ".join(line[-_MAX_PATH_LINE:] for line in lines[-_ADVISED_LINES:])  # `said` is cut
    return f"; its last output was: {said}{_advice(job, whole)}" if said else ""


def _advice(job: Job, error: str) -> str:
    if _WANTED_INPUT.search(error) and not job.stdin:
        return f"; {NO_INPUT}"
    if job.snapshot and _MISSING.search(error):
        from oarlock._files.omissions import explain_omission

        original = None if job.account else job.spec.working_dir
        if why := explain_omission(error, job.snapshot, original):
            return f"; {why}"
    return ""
