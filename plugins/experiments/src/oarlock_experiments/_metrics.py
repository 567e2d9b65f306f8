"""A job's metrics: the numbers in its `metrics.json`. Every command imports this."""

import io
import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from oarlock import Client, JobInfo, NotFoundError, OarlockError, Options, Text, Verb, VerbContext

FILE = "metrics.json"
MAX_BYTES = 1 << 20
MAX_JOBS = 100
_DECIMAL = r"-?[0-9]+\.[0-9]+([eE][-+]?[0-9]+)?|-?[0-9]+[eE][-+][0-9]+"
Numbers = dict[str, float | None]


def parse(data: bytes) -> Numbers:
    """Inner tables' keys are joined with dots. NaN and infinity, which JSON lacks, become None."""
    if len(data) > MAX_BYTES:
        raise OarlockError(f"{FILE} is larger than the limit of 1 MiB")
    try:
        found = json.loads(data)
        if not isinstance(found, dict):
            raise OarlockError(f'{FILE} must be an object, such as {{"loss": 0.5}}')
        return dict(_numbers(found, ""))
    except (ValueError, RecursionError, OverflowError) as error:
        raise OarlockError(f"{FILE} is not valid JSON: {error}") from None


def _numbers(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, float | None]]:
    for key, value in table.items():
        if isinstance(value, str) and re.fullmatch(_DECIMAL, value):  # as `default=str` writes it
            value = float(value)
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}.")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield f"{prefix}{key}", value if math.isfinite(value) else None


class _Arguments(Options):
    jobs: Annotated[list[Text], Field(max_length=MAX_JOBS)]


class Metrics(Verb):
    """By job: its `metrics`, or else a `problem`. Like logs, they are for every token."""

    name = "metrics"
    arguments_model = _Arguments
    access = "read"

    def run(self, context: VerbContext, arguments: _Arguments) -> object:
        found: dict[str, object] = {}
        for job in arguments.jobs:
            try:
                found[job] = {"metrics": _read(context.client, context.client.status(job))}
            except NotFoundError:
                found[job] = {"metrics": {}}
            except OarlockError as error:
                found[job] = {"metrics": {}, "problem": str(error)}
        return found


def _read(client: Client, job: JobInfo) -> Numbers:
    import tarfile

    if not job.output_dir:
        return {}
    packed = bytearray()
    for chunk in client.read_files(job.id, FILE):
        packed += chunk
        if len(packed) > 2 * MAX_BYTES:
            return parse(bytes(packed))
    try:
        with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
            member = tar.next()
            file = tar.extractfile(member) if member and member.isreg() else None
            return parse(file.read()) if file else {}
    except tarfile.TarError:
        raise OarlockError(f"{FILE} was cut short on its way; try again") from None
