"""Turns stored jobs into requests to run them again."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from oarlock._contracts.sweeper import Sweeper
from oarlock._host.admission import dependencies
from oarlock._host.host import Host
from oarlock._host.store.record import After, JobRecord
from oarlock._host.store.sweeps import SweepRecord
from oarlock._host.submission.checks import Origin, new_id
from oarlock._host.submission.job_files import count_gpus, runtime_of
from oarlock._host.submission.lint import check_sizes
from oarlock._host.submission.overrides import check_overrides, override
from oarlock._host.submission.requests import Request
from oarlock._host.submission.sweeps import load_sweeper, new_batch
from oarlock._model.errors import InputError, OarlockError
from oarlock._model.options import Integer, Options, parse_options
from oarlock._model.spec import STDIN, JobSpec


class Reruns:
    """On a server, `remote` stands for the submitter's shell and any new snapshot."""

    def __init__(
        self,
        host: Host,
        overrides: Mapping[str, Any],
        warn: Callable[[str], None],
        *,
        resume: bool,
        remote: Origin | None = None,
    ) -> None:
        check_overrides(overrides)
        self._host, self._overrides, self._warn = host, overrides, warn
        self._resume, self._remote = resume, remote
        self._batches = defaultdict[str, str](new_batch)
        self._renamed: dict[str, str] = {}
        self._edited = cache(partial(_edited_since, host))
        self._judge = cache(partial(dependencies.judge, host.store))

    def requests(self, words: Sequence[str]) -> list[Request]:
        jobs = {job.id: job for job in map(self._host.store.find, words)}
        return [self._request(job, jobs) for job in jobs.values()]

    def _request(self, earlier: JobRecord, together: Collection[str]) -> Request:
        if earlier.needs_newer:
            raise InputError(f"{earlier.id} {earlier.needs_newer}")
        check_earlier(self._host, earlier, resume=self._resume)
        spec, origin = self._with_code(earlier, self._spec(earlier, together))
        fields: dict[str, Any] = {"user": earlier.user} if self._remote else {}
        if self._resume:
            if spec.sweep is not None and not earlier.point:
                raise InputError("does not go with a new sweep", field="--resume")
            fields["output_of"] = earlier.output_of or earlier.id
            if _kept_nothing(self._host, earlier):
                self._warn(
                    "--resume: the output folder is empty, so there may be nothing to resume from; "
                    "save checkpoints in $OARLOCK_OUTPUT_DIR, or name them with --output"
                )
        sweep = self._sweep(earlier, spec)
        if sweep and earlier.point:
            # The sweeper sets its label again, and fills in what the overrides have added.
            label = ("sweep", earlier.spec.name.rpartition("-")[0])
            labels = dict(item for item in spec.labels.items() if item != label)
            name = f"{sweep.name}-{earlier.point.index}"
            spec = spec.model_copy(update={"sweep": None, "name": name, "labels": labels})
            spec = _refilled(load_sweeper(self._host), spec, earlier)
            fields["point"] = replace(earlier.point, sweep=sweep.id)
            fields["batch"] = self._batches[earlier.batch]
        return Request(
            spec=spec, warn=self._warn, origin=origin, earlier=earlier, sweep=sweep, fields=fields
        )

    def _spec(self, earlier: JobRecord, together: Collection[str]) -> JobSpec:
        host, overrides = self._host, self._overrides
        after = [] if overrides.keys() & {"after", "after_any"} else earlier.after
        words = [(self._word(one, earlier, together), one.any_verdict) for one in after]
        keys = {
            "after": tuple(word for word, any_verdict in words if not any_verdict),
            "after_any": tuple(word for word, any_verdict in words if any_verdict),
            "annotations": {k: v for k, v in earlier.spec.annotations.items() if k != STDIN},
            "suspend": False,
        }
        spec = earlier.spec.model_copy(update=keys)
        spec = override(host, spec, overrides, self._warn, partial(count_gpus, host))
        check_sizes(spec)
        return spec

    def _word(self, after: After, earlier: JobRecord, together: Collection[str]) -> str:
        """The same dependency, unless it is rerun too or was no success. Then its newest."""
        store = self._host.store
        if not (store.status(after.id) or store.sweeps.get(after.id)):
            message = f"{earlier.id} came after {after.id}, which is gone; name another"
            raise InputError(message, field="--after")
        failed = self._judge((replace(after, met=False),))[1]
        return after.name if after.id in together or failed else after.id

    def _with_code(self, earlier: JobRecord, spec: JobSpec) -> tuple[JobSpec, Origin | None]:
        host, remote, folder = self._host, self._remote, earlier.spec.working_dir
        if account := earlier.binding.account:
            if not remote:  # it would get this shell's rights and variables
                raise InputError(f"{earlier.id} ran as {account}; rerun it through the server")
            if earlier.user != host.actor:  # and not with the administrator's rights
                remote = replace(remote, account=account)
        elif remote and earlier.user != host.actor and _would_be_roots(earlier, remote):
            self._warn(f"{earlier.id} had no Unix account, so its rerun runs as root")
        uploaded = Path(folder or "").parts[-2:] == (earlier.id, "code")
        own = bool(folder and not uploaded and not Path(folder).is_relative_to(host.home.root))
        if earlier.spec.snapshot and "snapshot" not in self._overrides:
            if not (archive := host.snapshot(earlier)).exists():
                raise OarlockError(f"the snapshot of {earlier.id} is gone; --snapshot takes one")
            if own and not remote and self._edited(folder or "", earlier.submitted_at):
                self._warn(
                    f"{folder} has changed, and the rerun uses the earlier snapshot; "
                    "--snapshot takes a new one"
                )
            here = Origin(
                snapshot=None,
                git_commit=None,
                capture=lambda runtime: runtime.capture_environment(),
                remote=False,
                working_dir=folder if own and os.path.isdir(folder or "") else None,
            )
            return spec, replace(remote or here, snapshot=archive, git_commit=earlier.git_commit)
        if remote and own and not remote.snapshot:
            raise InputError(f"{earlier.id} ran in a folder of the server; add --snapshot")
        keys: dict[str, Any] = {} if own else {"working_dir": None}
        was_in_place = not host.plugins.bound_runtime(earlier.runtime, earlier.binding).ships_code
        moved = runtime_of(host, spec) != earlier.runtime
        swept = spec.sweep is not None and not earlier.point
        if (moved or swept) and was_in_place and "snapshot" not in self._overrides:
            keys["snapshot"] = None  # the default of the new runtime, or of a sweep
        return spec.model_copy(update=keys), remote

    def _sweep(self, earlier: JobRecord, spec: JobSpec) -> SweepRecord | None:
        """What the rerun of a point adds to its sweep; or, under a new name, to a new one."""
        sweep = self._host.store.sweeps.get(earlier.point.sweep) if earlier.point else None
        if sweep is None:
            return None
        table = dict(spec.sweep or {})
        limit = table.pop("max_parallel", None)
        if table:
            message = f"the points of {sweep.name} have their values already; submit a new sweep"
            raise InputError(message, field="--grid")
        limit = parse_options(_Limit, {"max_parallel": limit}).max_parallel or sweep.max_parallel
        sweep = replace(sweep, size=0, max_parallel=limit)
        if self._overrides.get("name") is None:
            return sweep
        sweep_id = self._renamed.setdefault(sweep.id, new_id(spec.name))
        now = self._host.clock()
        return replace(sweep, id=sweep_id, name=spec.name, size=1, submitted_at=now)


def _edited_since(host: Host, folder: str, since: float) -> bool:
    from oarlock._files.ignoring import wanted_paths

    with contextlib.suppress(OSError, OarlockError):  # the snapshot is all that a rerun needs
        paths = wanted_paths(Path(folder).resolve(), host.home.root.resolve())
        return any(path.is_file() and path.stat().st_mtime > since for path in paths)
    return False


def _kept_nothing(host: Host, earlier: JobRecord) -> bool:
    """A job that ran in place may have its checkpoints in its working directory."""
    folder = host.output_folder(earlier)
    here = host.output_location(earlier) == str(folder) and not earlier.binding.account
    return bool(here and earlier.attempt and earlier.spec.snapshot and not any(folder.glob("*")))


def _would_be_roots(earlier: JobRecord, remote: Origin) -> bool:
    return earlier.binding.runtime_type == "local" and not (remote.account or os.geteuid())


def _refilled(sweeper: Sweeper, spec: JobSpec, earlier: JobRecord) -> JobSpec:
    """A value that has braces is not filled in again, as the old job's text may hold it."""
    values = earlier.point.parameters if earlier.point else {}
    return sweeper.fill(spec, {} if any("{" in value for value in values.values()) else values)


class _Limit(Options):
    max_parallel: Annotated[Integer, Field(ge=1)] | None


def check_earlier(host: Host, earlier: JobRecord, *, resume: bool) -> None:
    """Called again as the rerun is stored."""
    if earlier.point and earlier.point.replaced:
        raise InputError(f"{earlier.id} has been rerun already; name {earlier.spec.name} instead")
    sharing = host.store.sharing_output(earlier) if resume else []
    for job in [earlier, *sharing] if resume or earlier.point else ():
        if not job.status.final:
            what = "has its output folder, and " * (job is not earlier)
            raise InputError(f"{job.id} {what}is still {job.status}; stop it or wait for it first")
