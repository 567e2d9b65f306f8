"""Reads Slurm's batch scripts. Every job file is shown to this, so the rest loads on first use."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from oarlock import InputError, JobReader, Source

_DIRECTIVE = re.compile(r"(?m)^(#SBATCH[\s-]|#SLURM[ \t]+-)")
_FIRST_COMMAND = re.compile(r"(?m)^[ \t]*+[^#\n]")
_INDENTED = re.compile(r"(?m)^[ \t]++#SBATCH\s")
_JOB_KEY = re.compile(r"""(?m)^[ \t\["'{-]*+(roles|kind|jobs)["']?[ \t]*[.:=\]]""")


class SbatchReader(JobReader):
    name = "sbatch"
    providers: ClassVar[Mapping[str, str]] = {
        "sbatch": "oarlock-sbatch (under plugins/ in Oarlock's source)"
    }

    def read(
        self, source: Source, warn: Callable[[str], None]
    ) -> Sequence[Mapping[str, Any]] | None:
        jobs = convert_script(source, warn)
        # sbatch starts a script where it was submitted, and not where it is kept.
        return jobs and [job | {"working_dir": os.getcwd()} for job in jobs]


def convert_script(source: Source, warn: Callable[[str], None]) -> list[dict[str, Any]] | None:
    """The job in the job file's keys, or None if the file is not a batch script."""
    if not _is_batch_script(source):
        return None
    from oarlock_manifests._sbatch._job import job_of

    return [job_of(source, warn)]


def _is_batch_script(source: Source) -> bool:
    text = source.text
    if "#SBATCH" not in text and "#SLURM" not in text:
        return False
    header = command.start() if (command := _FIRST_COMMAND.search(text)) else len(text)
    if not (_DIRECTIVE.search(text) or _INDENTED.search(text, 0, header)):
        return False
    if not _JOB_KEY.search(text):
        return True
    # A job file may quote a script, as a converted one does, or have directives as comments.
    try:
        return not all(isinstance(document, dict) for document in source.documents())
    except InputError:
        return text.startswith("#!")
