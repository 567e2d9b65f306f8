"""Stores calls as the points of one sweep."""

import contextlib
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from oarlock import Client, JobInfo, JobStatus, NotFoundError, OarlockError
from oarlock_experiments._functions import imports
from oarlock_experiments._functions.keywords import job_keys, role_overrides
from oarlock_experiments._functions.payload import SCRIPT, Payload, remove_abandoned
from oarlock_experiments._table import MAX_POINTS

# The sweep's parameter. A user's own variables are unlikely to have it in braces.
_CALL = "oarlock_call"
_RANK_VARIABLES = {"pytorch": "RANK", "paddle": "PADDLE_TRAINER_ID"}
# Each job unpacks its whole snapshot, so that should not hold too much of others' arguments.
_MAX_SHARED_BYTES = 1 << 20


class Submitter:
    """Checks the keywords as it is constructed. Only one thread may use it at a time."""

    def __init__(self, client: Client, keywords: Mapping[str, Any]) -> None:
        self._client, self._keywords = client, keywords
        self._keys, self._overrides = job_keys(keywords), role_overrides(keywords)
        trial = {**self._keys, "roles": {"worker": {"command": ["python", SCRIPT]}}}
        [spec] = client.validate(trial, **self._overrides)
        self.in_place = not (spec.snapshot or keywords.get("snapshot"))
        self.payload_limit = math.inf if self.in_place else _MAX_SHARED_BYTES
        python = keywords.get("python", "python" if spec.snapshot else sys.executable)
        self._python = [python] if isinstance(python, str) else [*python]
        processes = spec.roles["worker"].processes
        rank = _RANK_VARIABLES.get(spec.framework, "RANK" if processes > 1 else "OARLOCK_INDEX")
        self._gang = {"rank": rank, "processes": processes}
        self.sweep, self._size = "", 0

    def store(self, payload: Payload, function: Callable[..., Any]) -> list[JobInfo]:
        """A job for each of its calls. They are then in `sweep`."""
        if self._size + len(payload.offsets) > MAX_POINTS:
            self.sweep, self._size = "", 0
        job = {"name": _name_of(function), **self._job(payload)}
        try:
            jobs = self._client.submit_all([job], **self._overrides)
        except NotFoundError:
            if not self.sweep:
                raise
            self.sweep, self._size = "", 0  # its jobs have all been deleted
            return self.store(payload, function)
        except KeyboardInterrupt:
            self._stop_unreported(payload)
            raise
        if self.in_place:
            if not self.sweep:
                remove_abandoned(self._client, jobs[0])
            payload.note_jobs(jobs)
        else:
            payload.remove()
        assert jobs[0].point
        self.sweep, self._size = jobs[0].point.sweep, self._size + len(jobs)
        return jobs

    def _job(self, payload: Payload) -> dict[str, Any]:
        # The payload needs a snapshot, so to leave the user's files out is to freeze no files.
        bare = not self.in_place and self._keywords.get("snapshot") is False
        folder = Path(self._keys.get("working_dir", ".")).expanduser()
        if self.in_place:
            found = imports.in_place(same_python=self._python == [sys.executable])
        else:
            found = imports.shipped(None if bare else folder, f"{payload.folder.name}/modules")
        settings = {"front": found.front, "back": found.back, "first": self._size, **self._gang}
        files = payload.finish(settings) | found.files
        if bare:
            (folder := payload.folder / "empty").mkdir(exist_ok=True)
        script = f"{payload.folder if self.in_place else payload.folder.name}/{SCRIPT}"
        sweep = {
            "grid": {_CALL: f"{self._size}..{self._size + len(payload.offsets) - 1}"},
            "max_parallel": self._keywords.get("max_parallel"),
            "extends": self.sweep,
        }
        return {
            **self._keys,
            "working_dir": str(folder),
            "snapshot": not self.in_place,
            "snapshot_files": {} if self.in_place else files,
            "sweep": {key: value for key, value in sweep.items() if value},
            "roles": {"worker": {"command": [*self._python, script, f"{{{_CALL}}}"]}},
        }

    def _stop_unreported(self, payload: Payload) -> None:
        """Ctrl-C may come just after they were stored."""
        live = [status for status in JobStatus if not status.final]
        with contextlib.suppress(OarlockError):
            for job in self._client.list(statuses=live, limit=len(payload.offsets) + 100):
                if payload.folder.name in str(job.commands):
                    self._client.stop(job.id, wait=False)


def _name_of(function: Any) -> str:
    name = getattr(getattr(function, "func", function), "__name__", None)
    return name[:60] if isinstance(name, str) and name.isidentifier() else "function"
