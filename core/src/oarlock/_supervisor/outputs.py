"""A local job's `outputs`: from its working directory to its output folder, and back.

What was there before the job is noted, so that an earlier run's files do not pass for its own.
"""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from oarlock._files.as_account import run_as
from oarlock._files.copying import copy_into
from oarlock._model.attempt import Job
from oarlock._model.errors import OarlockError


class _Outputs(NamedTuple):
    names: tuple[str, ...]
    working_dir: Path
    output_folder: Path
    in_snapshot: bool


def working_dir(job: Job) -> Path:
    if job.snapshot:
        return job.work_folder / "code"
    return Path(job.spec.working_dir or ".").absolute()


def prepare(job: Job) -> None:
    """Before the first attempt. A job that resumes another's work gets that job's files back."""
    if (note := job.folder / "outputs-before.json").exists():
        return
    before = run_as(job.account, _restore, _outputs(job), bool(job.output_of))
    note.with_suffix(".partial").write_text(json.dumps(before))
    note.with_suffix(".partial").rename(note)


def keep(job: Job, *, failed: bool) -> list[str]:
    """Returns warnings. Files that the job did not change are kept only if it did not fail."""
    note = job.folder / "outputs-before.json"
    before = json.loads(note.read_bytes()) if note.exists() else {}
    return run_as(job.account, _keep, _outputs(job), before, failed)


def _outputs(job: Job) -> _Outputs:
    return _Outputs(job.spec.outputs, working_dir(job), job.output_folder, bool(job.snapshot))


def _restore(outputs: _Outputs, resumes: bool) -> dict[str, list[int]]:
    """Returns the size and time of each file that is then there."""
    names, folder, kept, in_snapshot = outputs
    before: dict[str, list[int]] = {}
    for name in names:
        if resumes and (kept / name).exists():
            if not in_snapshot:
                _require_unchanged(folder, kept, name)
            copy_into(kept / name, folder / name, link=False, skip=_is_same)
        before |= {str(path): _stamp(path) for path in _files(folder / name)}
    return before


def _keep(outputs: _Outputs, before: Mapping[str, list[int]], failed: bool) -> list[str]:
    warnings = []

    def is_old(path: Path) -> bool:
        return before.get(str(path)) == _stamp(path)

    def skip(path: Path, target: Path) -> bool:
        return is_old(path) and (failed or os.path.lexists(target))

    for name in outputs.names:
        source, target = outputs.working_dir / name, outputs.output_folder / name
        try:
            known = os.path.lexists(target)
            if source.is_dir() or source.is_file():
                # In a snapshot, no other job will write to these files.
                copy_into(source, target, link=outputs.in_snapshot, skip=skip)
                old = any(_files(source)) and all(map(is_old, _files(source)))
                warnings += [f"outputs: {name} is as it was before the job"] * (old and not known)
            elif not known:
                warnings.append(f"outputs: the job did not write {name}")
        except OSError as error:
            raise OarlockError(f"{error.strerror or error}; they are in {source}") from None
    return [] if failed else warnings


def _require_unchanged(folder: Path, kept: Path, name: str) -> None:
    """Another run in the same folder may have left its own checkpoint there."""
    newest = max((path.lstat().st_mtime_ns for path in _files(kept / name)), default=0)
    for path in _files(folder / name):
        copy = kept / path.relative_to(folder)
        if not _is_same(path, copy) and (os.path.lexists(copy) or _stamp(path)[1] > newest):
            raise OarlockError(
                f"{path} has changed since the job that it resumes; "
                f"move {name} aside, or rerun with --snapshot"
            )


def _files(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    for parent, _, names in os.walk(top):
        yield from (Path(parent, name) for name in names)


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _is_same(path: Path, other: Path) -> bool:
    return os.path.lexists(other) and _stamp(path) == _stamp(other)
