"""The fixtures of the runtime suite, and how its checks start, watch and end jobs."""

import contextlib
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pytest

from oarlock._contracts.runtime import RuntimeClient, RuntimeContext
from oarlock._model.attempt import Job
from oarlock._model.errors import UnavailableError
from oarlock._model.job import ReplicaState
from oarlock._model.log import LogRequest
from oarlock._model.options import parse_options
from oarlock._model.pod import Pod
from oarlock._model.spec import JobSpec
from oarlock.testing._suite import Conformance, attempt_of, eventually, must_not_raise

PORTS = {"worker": ["a", "b"]}
SCRIPT = 'echo "$GREETING"; echo second >&2; [ -z "$CODE" ] && exec sleep 600; exit "$CODE"'


class RuntimeHarness(Conformance):
    patience: ClassVar[float] = 60.0

    @pytest.fixture
    def job_keys(self) -> Mapping[str, Any]:
        """Job-file keys that the runtime needs, such as `image`."""
        return {}

    def perform(self, runtime: RuntimeClient, job: Job, output: str, code: int | None) -> None:
        """Do for each replica what its script would: print, then exit unless `code` is None.

        Overriding it skips the checks that need a real process, such as those of snapshots.
        """

    @pytest.fixture
    def connect(self, context: RuntimeContext) -> Iterator[Callable[[], RuntimeClient]]:
        """A fixture: a function that makes a new instance of the plugin."""
        with contextlib.ExitStack() as clients:
            yield lambda: clients.enter_context(
                contextlib.closing(self.plugin(context, self.parsed_options()))
            )

    @pytest.fixture
    def runtime(self, connect: Callable[[], RuntimeClient]) -> RuntimeClient:
        """A fixture: an instance of the plugin."""
        return connect()

    @pytest.fixture
    def jobs(
        self, runtime: RuntimeClient, job_keys: Mapping[str, Any], tmp_path: Path
    ) -> Iterator[Sequence[Job]]:
        """A fixture: attempts of two jobs, which are cleaned up after the test."""
        keys = {"roles": {"worker": {"command": SCRIPT, "replicas": 2}}, **job_keys}
        spec, env = parse_options(JobSpec, keys), runtime.capture_environment()
        # A lost replica's processes are found by its job's id, so parallel tests need their own.
        ids = [f"suite-{n}-{zlib.crc32(bytes(tmp_path)) >> 8:x}" for n in "ab"]
        jobs = [replace(attempt_of(spec, tmp_path, one), shell_env=env) for one in ids]
        with contextlib.ExitStack() as teardown:  # each step runs, whichever fails
            for job in (replace(job, launched=True) for job in jobs):
                teardown.callback(self._clean_up, "release", runtime.release, job)
                teardown.callback(
                    self._clean_up, "stop_pods", partial(self._end, runtime, force=True), job
                )
            yield jobs

    @pytest.fixture
    def job(self, jobs: Sequence[Job]) -> Job:
        """A fixture: the first of `jobs`."""
        return jobs[0]

    def _clean_up(self, method: str, step: Callable[[Job], object], job: Job) -> None:
        deadline = time.monotonic() + self.patience
        with must_not_raise(f"{method} failed after the test, so {job.id} may be left behind"):
            while True:
                try:
                    step(job)
                    return
                except UnavailableError:
                    if time.monotonic() >= deadline:
                        raise
                time.sleep(0.1)

    def _pods(self, runtime: RuntimeClient, job: Job, *script: str, **fields: Any) -> list[Pod]:
        """One for each replica. `script` is a shell script, then its `$0`, `$1` and so on."""
        addresses = runtime.allot(job, PORTS)
        return [
            Pod(
                role=role,
                index=index,
                command=("/bin/sh", "-c", *script),
                image=job.spec.image,
                ports=addresses[f"{role}-{index}"].ports,
                **{"env": {}, **fields},
            )
            for role, index in job.members()
        ]

    def _until(
        self, runtime: RuntimeClient, job: Job, status: str, fix: str
    ) -> Sequence[ReplicaState]:
        def reached() -> Sequence[ReplicaState] | None:
            states = runtime.list_pods(job)
            wanted = [(status, status == "running")] * len(job.members())
            return states if [(state.status, state.live) for state in states] == wanted else None

        return eventually(reached, self.patience, fix)

    def _end(
        self,
        runtime: RuntimeClient,
        job: Job,
        *,
        force: bool = False,
        fix: str = "after stop_pods, list_pods must come to show none live",
    ) -> None:
        def gone() -> bool:
            runtime.stop_pods(job, force=force)
            return not any(state.live for state in runtime.list_pods(job))

        eventually(gone, self.patience, fix)

    def _log(
        self, runtime: RuntimeClient, job: Job, replica: str = "worker-1", **request: Any
    ) -> list[str]:
        page = runtime.read_log(job, LogRequest(replica=replica, **request))
        return page.data.decode().splitlines()
