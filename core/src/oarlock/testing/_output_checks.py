"""The runtime suite's checks of outputs, inputs and dependencies."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from oarlock._contracts.runtime import RuntimeClient
from oarlock._files.snapshot import pack_nothing
from oarlock._files.streams import unpack_files
from oarlock._model.attempt import Job
from oarlock._model.errors import NotFoundError, OarlockError
from oarlock._model.job import JobStatus
from oarlock.testing._restart_checks import RestartChecks
from oarlock.testing._suite import eventually, must_not_raise, require


@dataclass(kw_only=True)
class _Dependency:
    """`path` has the output of one that ran elsewhere."""

    id: str
    path: Path
    live: Sequence[Job] = ()
    is_sweep: bool = False
    any_verdict: bool = False

    @property
    def met(self) -> bool:
        return not self.live

    def jobs(self) -> Sequence[tuple[Job, JobStatus]]:
        return [(job, JobStatus.RUNNING) for job in self.live]

    def folder(self) -> Path:
        return self.path

    def fetch(self) -> Path:
        return self.path


class OutputChecks(RestartChecks):
    def _run_to_its_end(self, runtime: RuntimeClient, job: Job, *script: str) -> Job:
        job = self._launch(runtime, job, self._pods(runtime, job, *script))

        def ended() -> bool:
            return all(s.status in ("succeeded", "failed") for s in runtime.list_pods(job))

        eventually(ended, self.patience, "replicas must run and end")
        self._end(runtime, job)
        return job

    def test_outputs_are_kept_after_a_failure(
        self, runtime: RuntimeClient, job: Job, tmp_path: Path
    ) -> None:
        self._needs(runtime, "outputs")
        pack_nothing(archive := job.folder / "snapshot.tar.gz")
        spec = job.spec.model_copy(update={"snapshot": True, "outputs": ("out",)})
        job = replace(job, spec=spec, snapshot=archive, sizes={"worker": 1})
        job = replace(job, output_dir=runtime.output_dir(job))
        script = 'mkdir out && echo model > out/model && echo own > "$0/own"; exit 3'
        job = self._run_to_its_end(runtime, job, script, job.output_dir or "")
        for step in (runtime.keep_outputs, runtime.release, runtime.keep_outputs):
            self._clean_up(step.__name__, step, job)
        with must_not_raise("it claims outputs, so read_files must give a finished job's folder"):
            unpack_files(runtime.read_files(job, "."), copy := tmp_path / "copy")
        found = {str(p.relative_to(copy)): p.read_text() for p in copy.rglob("*") if p.is_file()}
        expected = {"out/model": "model\n", "own": "own\n"}
        require(found == expected, f"the output folder should hold {expected}, not {found}")
        with contextlib.suppress(NotFoundError):
            next(iter(runtime.read_files(job, "absent")), None)
            require(False, "read_files must raise NotFoundError for a path that does not exist")

    def test_a_full_path_is_never_the_hosts(
        self, runtime: RuntimeClient, job: Job, tmp_path: Path
    ) -> None:
        self._needs(runtime, "isolation")
        (path := tmp_path / "private").write_text("the host's own")
        job = self._run_to_its_end(runtime, replace(job, output_dir=runtime.output_dir(job)), ":")
        with contextlib.suppress(OarlockError):
            read = b"".join(runtime.read_files(job, str(path)))
            require(b"host's own" not in read, "it claims isolation, but read a file of the host")

    def test_the_input_is_there_at_the_start(
        self, runtime: RuntimeClient, job: Job, tmp_path: Path
    ) -> None:
        self._needs(runtime)
        (folder := tmp_path / "input").mkdir()
        (folder / "data").write_text("prepared\n")
        spec = job.spec.model_copy(update={"after": ("prepare",)})
        job = replace(job, spec=spec, dependencies=[_Dependency(id="prepare-x", path=folder)])
        job = replace(job, output_dir=runtime.output_dir(job))
        if (input_dir := runtime.input_dir(job)) is None:
            pytest.skip("it gives jobs no input")
        job = self._launch(runtime, job, self._pods(runtime, job, 'cat "$0/data"', input_dir))
        fix = "before a replica starts, input_dir must hold what the first dependency's fetch gives"
        self._expect(runtime, replace(job, dependencies=()), "worker-1", ["prepared"], fix)

    def test_it_holds_a_job_for_its_dependency(
        self, runtime: RuntimeClient, jobs: Sequence[Job], tmp_path: Path
    ) -> None:
        self._needs(runtime, "dependencies")
        first, second = (replace(job, output_dir=runtime.output_dir(job)) for job in jobs)
        script = 'sleep 3; echo late > "$0/data"'
        first = self._launch(
            runtime, first, self._pods(runtime, first, script, first.output_dir or "")
        )
        second = replace(
            second, dependencies=[_Dependency(id=first.id, path=tmp_path, live=[first])]
        )
        pods = self._pods(runtime, second, 'cat "$0/data"', runtime.input_dir(second) or "")
        second = replace(self._launch(runtime, second, pods), dependencies=())
        fix = "it claims dependencies, so a job must start once those have succeeded, and no sooner"
        self._expect(runtime, second, "worker-1", ["late"], fix)
