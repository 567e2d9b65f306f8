"""Kubernetes manifests and Slurm scripts for Oarlock. The converters load on first use."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import click

from oarlock import JobInterface, JobReader, ReaderContext, Source, hookimpl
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
            ("mpi", "plugins"),
            ("ray", "plugins"),
            ("sbatch", "plugins"),
            ("tensorflow", "examples/plugins"),
            ("xgboost", "examples/plugins"),
        )
    }

    def read(
        self, source: Source, warn: Callable[[str], None]
    ) -> Sequence[Mapping[str, Any]] | None:
        return self.read_with(source, warn, ReaderContext())

    def read_with(
        self, source: Source, warn: Callable[[str], None], context: ReaderContext
    ) -> Sequence[Mapping[str, Any]] | None:
        if "kind" not in source.text and "apiVersion" not in source.text:
            return None
        from oarlock_manifests._documents import convert

        return convert(source, warn, context)

    @classmethod
    def is_further_file(cls, source: Source) -> bool:
        if "TrainingRuntime" not in source.text and "RayCluster" not in source.text:
            return False
        from oarlock_manifests._documents import holds_only_runtimes

        return holds_only_runtimes(source)


@click.command(
    epilog="\b\nExamples:\n  oarlock convert pytorchjob.yaml > job.toml\n"
    "  oarlock convert trainjob.yaml runtime.yaml\n  oarlock convert train.sbatch"
)
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def convert(files: Sequence[str], as_json: bool) -> None:
    """Print a Kubernetes manifest or a Slurm script as a job file.

    FILE may be - for standard input. Further files hold a TrainJob's runtime or a RayJob's cluster.
    Whatever is left out is named in a warning.
    """
    from oarlock_manifests._convert import print_jobs

    print_jobs(files, as_json=as_json)


@hookimpl
def oarlock_readers() -> list[type[JobReader]]:
    return [SbatchReader, ManifestReader]


@hookimpl
def oarlock_commands() -> list[click.Command]:
    return [convert]


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [PyTorchHandOff, PaddleHandOff]
