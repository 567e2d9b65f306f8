"""A local job's `outputs`: from its working directory to its output folder, and back."""

import os
from pathlib import Path

from oarlock._files.copying import copy_into
from oarlock._model.attempt import Job
from oarlock._model.errors import OarlockError


def working_dir(job: Job) -> Path:
    return job.folder / "code" if job.snapshot else Path(job.spec.working_dir or ".").absolute()


def keep(job: Job) -> list[str]:
    """Returns the names that the job did not write."""
    missing = []
    for name in job.spec.outputs:
        source = working_dir(job) / name
        try:
            if source.is_dir() or source.is_file():
                # In a snapshot, no other job will write to these files.
                copy_into(source, job.output_folder / name, link=job.snapshot is not None)
            elif not os.path.lexists(job.output_folder / name):
                missing.append(name)
        except OSError as error:
            raise OarlockError(f"{error.strerror or error}; they are in {source}") from None
    return missing


def restore(job: Job, folder: Path) -> None:
    """For a job that resumes another's work in a new copy of its snapshot."""
    for name in job.spec.outputs:
        if (job.output_folder / name).exists():
            copy_into(job.output_folder / name, folder / name, link=False)
