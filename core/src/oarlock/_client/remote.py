"""The client's end of a server: what must be done where the user's files are."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from oarlock._client.backend import Backend
from oarlock._client.client import Client
from oarlock._client.local.backend import LocalBackend
from oarlock._host.submission.further_files import with_further_files
from oarlock._host.submission.job_files import JobLike, about_file, read_jobs, require_one
from oarlock._host.submission.storing import git_commit
from oarlock._model.errors import NotFoundError
from oarlock._model.queue import DEFAULT_QUEUE
from oarlock._model.spec import JobSpec
from oarlock._model.sweep import SweepInfo
from oarlock._plugins.registry import Registry


@dataclass(frozen=True, kw_only=True)
class JobBundle:
    """A job on its way to a server. `source` names its file in messages, and is never opened."""

    spec: JobSpec | Mapping[str, Any]
    source: str = ""
    snapshot: Path | None = None
    git_commit: str | None = None


class RemoteClient(Client):
    """The base of a `Remote`'s client. Override `open_backend`, or else each verb."""

    _without_backend = True

    def open_backend(self, warn: Callable[[str], None]) -> Backend:
        """The backend that talks to the server. Called once, by the constructor, so it does no I/O.

        Args:
            warn: Shows a warning to the user.
        """
        return super()._open_backend()

    def sweep(self, name: str) -> SweepInfo:
        if self._without_backend:
            raise NotFoundError("this kind of server has no sweeps")
        return super().sweep(name)

    def sweeps(self, *, limit: int | None = 100) -> list[SweepInfo]:
        return [] if self._without_backend else super().sweeps(limit=limit)

    def read(
        self,
        jobs: Iterable[JobLike],
        overrides: Mapping[str, Any],
        only_one: bool | Literal["or related"] = False,
    ) -> list[JobBundle]:
        """Read job files with this machine's readers, apply `overrides`, and check `only_one`."""
        warn, files = cache(self._connection.warn), with_further_files(jobs, lambda: self._registry)

        def bundle(spec: JobSpec, _warn: object, source: str) -> JobBundle:
            folder = os.path.abspath(spec.working_dir or ".")
            return JobBundle(spec=spec.model_copy(update={"working_dir": folder}), source=source)

        registry, count = self._registry, self._count_gpus
        read = [
            b for job in files for b in read_jobs(registry, job, overrides, warn, bundle, count)
        ]
        if only_one:
            specs = [one.spec for one in read if isinstance(one.spec, JobSpec)]
            require_one(specs, files[0], or_related=only_one == "or related")
        return read

    def pack(self, bundle: JobBundle, archive: Path, limit: int) -> JobBundle:
        """Freeze the working directory of a job from `read`, in at most `limit` bytes."""
        from oarlock._files.snapshot import pack

        assert isinstance(bundle.spec, JobSpec)
        folder = bundle.spec.working_dir or "."
        with about_file(bundle.source, self._connection.warn) as warn:
            home, further = self._connection.home.root, bundle.spec.snapshot_files
            for warning in pack(
                Path(folder),
                archive,
                limit,
                home,
                leaves_machine=True,
                further=further,
                outputs=bundle.spec.outputs,
            ):
                warn(warning)
        return replace(bundle, snapshot=archive, git_commit=git_commit(folder))

    @cached_property
    def _registry(self) -> Registry:
        return self._connection.load_plugins()

    def _open_backend(self) -> Backend:
        backend = self.open_backend(self._connection.warn)
        self._without_backend = isinstance(backend, LocalBackend)
        return backend

    def _count_gpus(self, spec: JobSpec) -> int:
        runtimes = (q.runtime for q in self.queues.list() if q.name == spec.queue != DEFAULT_QUEUE)
        nodes = self.nodes(spec.runtime or next(runtimes, None)).nodes
        return max((node.total.gpu for node in nodes), default=0)

    def _kept(self, *job_ids: str) -> AbstractContextManager[None]:
        return nullcontext()  # a `Hosting` is slow to expire jobs instead
