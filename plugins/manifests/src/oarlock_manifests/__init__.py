"""Kubeflow, Volcano and Paddle manifests for Oarlock. The converters load on first use."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import click

from oarlock import JobInterface, JobReader, Source, hookimpl
from oarlock_manifests._hand_off import PaddleHandOff, PyTorchHandOff
from oarlock_manifests._sbatch import SbatchReader

__all__: list[str] = []

OARLOCK_API = 1


class ManifestReader(JobReader):
    name = "manifests"
    providers: ClassVar[Mapping[str, str]] = {
        framework: f"oarlock-{framework} (under {folder}/ in Oarlock's source)"
        for framework, folder in (
            ("pytorch", "plugins"),
            ("paddle", "plugins"),
            ("tensorflow", "examples/plugins"),
            ("xgboost", "examples/plugins"),
        )
    }

    def read(
        self, source: Source, warn: Callable[[str], None]
    ) -> Sequence[Mapping[str, Any]] | None:
        if "kind" not in source.text and "apiVersion" not in source.text:
            return None
        from oarlock_manifests._documents import convert

        return convert(source, warn)


@click.command(epilog="\b\nExamples:\n  oarlock convert pytorchjob.yaml > job.toml")
@click.argument("file", type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def convert(file: str, as_json: bool) -> None:
    """Print a Kubeflow, Volcano or Paddle manifest as a job file.

    FILE may be - for standard input. Whatever is left out is named in a warning.
    """
    from oarlock_manifests._convert import print_jobs

    print_jobs(file, as_json=as_json)


@hookimpl
def oarlock_readers() -> list[type[JobReader]]:
    return [SbatchReader, ManifestReader]


@hookimpl
def oarlock_commands() -> list[click.Command]:
    return [convert]


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [PyTorchHandOff, PaddleHandOff]
